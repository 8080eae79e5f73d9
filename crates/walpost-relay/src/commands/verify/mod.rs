//! Compares the retained rows with what Kafka has. If asked to, it sends what is missing, and closes the
//! gaps that this mends.

mod comparison;
mod tally;

use std::time::{Duration, Instant};

pub use comparison::Findings;
use comparison::{Comparison, Expected};
use foldhash::HashSet;
use serde::Serialize;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use walpost_core::{
    Error, Lsn, Result, Snapshot,
    decoder::{Change, Decoder},
    formats::{
        log,
        state::{Gap, OutboxState, State},
    },
    row::Row,
};
use walpost_kafka::{Cluster, Refusals, checkpoints, letters, receipts};
use walpost_postgres::{Connection, Leader, Primary, catalog, scan, slot};
use walpost_runtime::retrying;

use super::selection::Selection;
use crate::{
    Relay,
    cleanup::Cleaner,
    outbox::BoundOutbox,
    pipeline::{Late, Pipeline, Publisher, Sent, send_scan},
    servers::Servers,
};

/// How long a repair waits for the transactions that lie in a gap to end.
const OPEN_TRANSACTIONS: Duration = Duration::from_secs(10);

#[derive(Debug, Default, Serialize)]
pub struct Audit {
    pub outboxes: Vec<Findings>,
    pub repaired: u64,
    pub closed_gaps: Vec<Gap>,
    pub open_gaps: Vec<Gap>,
    pub passed: bool,
}

impl Relay {
    /// `None` means that `stop` came first.
    pub async fn verify(
        &self,
        selection: &Selection,
        repair: bool,
        stop: &CancellationToken,
    ) -> Result<Option<Audit>> {
        let (mut repaired, mut refusals) = (0, Refusals::default());
        let attempt = async || self.audit(selection, repair.then_some(&mut refusals), &mut repaired).await;
        stop.run_until_cancelled(retrying(stop, attempt)).await.unwrap_or(Ok(None))
    }

    async fn audit(
        &self,
        selection: &Selection,
        repair: Option<&mut Refusals>,
        repaired: &mut u64,
    ) -> Result<Audit> {
        let (Servers { primary, mut connection, cluster, .. }, outboxes) = Servers::beside(self).await?;
        let picked = selection.pick(&outboxes)?;
        let mut gaps =
            checkpoints::peek(&cluster).await?.state().map(|state| state.gaps.clone()).unwrap_or_default();
        gaps.retain(|gap| {
            selection.outbox.is_none() || picked.iter().any(|outbox| outbox.id == gap.outbox_id)
        });
        // Fencing comes first, so that what an earlier repair sent is settled before it is read.
        let mut publisher = None;
        if let Some(refusals) = repair {
            if let Some(age) = self.longest_delete_after() {
                receipts::ensure_topic(&cluster, age).await?;
            }
            publisher =
                Some(Publisher::beside(&cluster, Pipeline::late(self, Late::Repair, None), refusals).await?);
            await_transactions_in(&gaps, &mut connection).await?;
        }
        connection.query(scan::BEGIN).await?;
        let snapshot = catalog::current_snapshot(&mut connection).await?;
        let (has_run, in_slot) = await_relay(&primary, &cluster, &outboxes).await?;
        let set_aside = letters::set_aside(&cluster).await?;

        let (mut audit, mut cleaner) = (Audit::default(), Cleaner::new(&primary, &outboxes));
        for outbox in picked {
            let expected = Expected {
                in_slot: in_slot.get(outbox.place),
                set_aside: &set_aside,
                pipeline: Pipeline::new(self),
            };
            let mut comparison = Comparison::new(outbox, expected)?;
            let scan = if outbox.has_order() && !outbox.key.is_empty() {
                outbox.ordered_scan("verify")?
            } else {
                outbox.scan("verify")?.in_writing_order()
            };
            let mut scan = selection.narrow(outbox, scan)?;
            scan.lock(&mut connection).await?;
            // Before walpost has run, this is a rehearsal against a poller's topics.
            if let Some(pending) = outbox.config.pending.as_deref().filter(|_| !has_run) {
                comparison.findings.pending =
                    scan.clone().matching(Some(pending)).count(&mut connection).await?;
                scan = scan.matching(Some(&format!("({pending}\n) IS NOT TRUE")));
            }
            comparison.expect(&scan, &mut connection).await?;
            let mut comparison = comparison.read_topics(&cluster).await?;
            match &mut publisher {
                _ if comparison.tally.all_present() => {}
                None => comparison.name_findings(&scan, &mut connection).await?,
                Some(publisher) => {
                    let committed = async |sent: Sent| {
                        *repaired += sent.events;
                        cleaner.clean(sent.rows).await.map(drop)
                    };
                    let wanted = |mapper: &mut _, row: &Row| comparison.is_missing(mapper, row);
                    send_scan("repair", (outbox, &scan), &mut connection, publisher, wanted, committed)
                        .await?;
                }
            }
            let found = comparison.findings;
            if publisher.is_some() && !selection.narrows() && found.unknown + found.unsendable == 0 {
                let is_mended = |gap: &mut Gap| gap.outbox_id == outbox.id && has_ended(gap, &snapshot);
                audit.closed_gaps.extend(gaps.extract_if(.., is_mended));
            }
            audit.outboxes.push(found);
        }
        if let Some(publisher) = &mut publisher {
            publisher
                .sink
                .commit(audit.closed_gaps.iter().map(|gap| log::close_gap(gap.id)).collect())
                .await?;
        }
        let repairs = publisher.is_some();
        let is_whole = |found: &Findings| {
            found.unsendable + found.doubled + found.different == 0 && (found.missing == 0 || repairs)
        };
        let leaves_gap = repairs && !selection.narrows() && !gaps.is_empty();
        audit.passed = audit.outboxes.iter().all(is_whole) && !leaves_gap;
        Ok(Audit { repaired: *repaired, open_gaps: gaps, ..audit })
    }
}

/// Whether every transaction that lies in the gap had ended by `snapshot`. Ids that this server has yet
/// to reach are of the one that it was restored from.
fn has_ended(gap: &Gap, snapshot: &Snapshot) -> bool {
    let until = gap.until.snapshot.xmin();
    snapshot.xmin() >= until || snapshot.xmax() < until
}

async fn await_transactions_in(gaps: &[Gap], connection: &mut Connection) -> Result<()> {
    let start = Instant::now();
    loop {
        let now = catalog::current_snapshot(connection).await?;
        if gaps.iter().all(|gap| has_ended(gap, &now)) || start.elapsed() > OPEN_TRANSACTIONS {
            return Ok(());
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// Waits for a running relay to pass all that is committed now. Says whether a relay has ever run and,
/// with none running, which rows of each outbox wait in the slot.
async fn await_relay(
    primary: &Primary,
    cluster: &Cluster,
    outboxes: &[BoundOutbox],
) -> Result<(bool, Vec<HashSet<u128>>)> {
    let mut connection = primary.connect().await?;
    let (horizon, slot_name) = (catalog::horizon(&mut connection).await?, &primary.postgres.slot);
    let start = Instant::now();
    loop {
        let running = Leader::holder(&mut connection, slot_name).await?.is_some();
        let state = checkpoints::peek(cluster).await?.stored.and_then(Result::ok);
        let backfilling = state.as_ref().is_some_and(|state| {
            state.checkpoint.starting || state.outboxes.iter().any(OutboxState::needs_scan)
        });
        match state {
            Some(state)
                if running
                    && !backfilling
                    && state.first_held().is_none()
                    && state.checkpoint.idle >= horizon =>
            {
                return Ok((true, Vec::new()));
            }
            _ if running && start.elapsed() > Duration::from_secs(30) => {
                return Err(Error::transient("the relay has yet to catch up"));
            }
            _ if running => sleep(Duration::from_millis(100)).await,
            _ if backfilling => {
                return Err(
                    Error::config("a backfill is not finished").help("let `walpost run` finish it first")
                );
            }
            Some(state) if slot::is_readable(&mut connection, slot_name).await? => {
                let waiting = rows_in_slot(primary, outboxes, &state, horizon).await;
                return Ok((true, waiting.map_err(|error| error.context("cannot read the slot"))?));
            }
            state => return Ok((state.is_some(), Vec::new())),
        }
    }
}

/// For each outbox, the identities of the rows whose events the slot holds below `until`, unsent.
async fn rows_in_slot(
    primary: &Primary,
    outboxes: &[BoundOutbox],
    state: &State,
    until: Lsn,
) -> Result<Vec<HashSet<u128>>> {
    let sent = |outbox: &BoundOutbox| {
        let stored = state.outboxes.iter().find(|stored| stored.id == outbox.id);
        stored.map(|stored| state.position_of(stored)).unwrap_or_default()
    };
    let sent: Vec<_> = outboxes.iter().map(sent).collect();
    let mut decoder = Decoder::new(outboxes.iter().map(BoundOutbox::binding).collect());
    let mut found = vec![HashSet::default(); outboxes.len()];
    let each = |data: &[u8]| {
        if let Change::Event(event) = decoder.decode(data)?
            && event.commit.position() > sent[event.outbox]
        {
            found[event.outbox].insert(event.mapper.identity(&event.row));
        }
        Ok(())
    };
    slot::peek(primary, until, each).await.map(|()| found)
}
