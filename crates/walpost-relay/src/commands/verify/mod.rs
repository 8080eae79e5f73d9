//! Compares the retained rows with what Kafka has. A repair sends what is proved unsent, and closes the
//! gaps that this mends. [`walpost_core::evidence`] has the rules of proof.

mod comparison;
mod receipts;
mod unsent;

use std::time::{Duration, Instant};

pub use comparison::Findings;
use comparison::{Comparison, with_notes};
use receipts::GapReceipts;
use serde::Serialize;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::warn;
use unsent::Settled;
use walpost_core::{
    Error, Result, Snapshot,
    evidence::Bounds,
    formats::{log, state::Gap},
    outbox::OnBadEvent,
    row::Row,
};
use walpost_kafka::{Refusals, checkpoints, letters};
use walpost_postgres::{Connection, catalog, marks, scan, table};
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
/// Bounds the memory. The topics are read once for each so many rows.
const ROWS_AT_ONCE: usize = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Verify,
    Repair { include_unknown: bool },
}

#[derive(Debug, Default, Serialize)]
pub struct Audit {
    pub outboxes: Vec<Findings>,
    pub repaired: u64,
    pub closed_gaps: Vec<Gap>,
    pub open_gaps: Vec<Gap>,
    /// The ids of those that no repair can close, since the config has no table with their rows.
    pub beyond_repair: Vec<u32>,
    /// The slot is lost, and that was not accepted yet.
    pub has_lost_slot: bool,
    /// An outbox has yet to start, and so cannot be repaired.
    pub is_rehearsal: bool,
    pub passed: bool,
}

/// One try at an audit, in one snapshot.
struct Job<'a> {
    relay: &'a Relay,
    selection: &'a Selection,
    servers: Servers,
    outboxes: &'a [BoundOutbox],
    snapshot: Snapshot,
    settled: Settled,
    gaps: Vec<Gap>,
    receipts: GapReceipts,
    /// It looks only at the rows that may lie in a gap.
    is_for_gaps: bool,
}

impl Relay {
    /// `None` means that `stop` came first.
    pub async fn verify(
        &self,
        selection: &Selection,
        mode: Mode,
        stop: &CancellationToken,
    ) -> Result<Option<Audit>> {
        let (mut repaired, mut refusals) = (0, Refusals::default());
        let attempt = async || self.audit(selection, mode, &mut refusals, &mut repaired).await;
        stop.run_until_cancelled(retrying(stop, attempt)).await.unwrap_or(Ok(None))
    }

    async fn audit(
        &self,
        selection: &Selection,
        mode: Mode,
        refusals: &mut Refusals,
        repaired: &mut u64,
    ) -> Result<Audit> {
        let (mut servers, outboxes) = Servers::beside(self).await?;
        let mut publisher = None;
        if mode != Mode::Verify {
            publisher = Some(self.begin_repair(&mut servers, selection, &outboxes, refusals).await?);
        }
        let mut job = Job::new(self, selection, mode, servers, &outboxes).await?;
        publisher.iter_mut().for_each(|publisher| publisher.follow_gaps(&job.gaps));
        let mut picked = selection.pick(&outboxes).or_else(|error| match selection.outbox {
            None if !job.gaps.is_empty() => Ok(Vec::new()),
            _ => Err(error),
        })?;
        let mut audit = Audit { has_lost_slot: job.settled.has_lost_slot, ..Audit::default() };
        audit.beyond_repair = job.beyond_repair(&picked).await?;
        picked.retain(|outbox| !job.is_for_gaps || job.gaps.iter().any(|gap| gap.outbox_id == outbox.id));

        for outbox in picked {
            if mode == (Mode::Repair { include_unknown: true }) {
                let unknown = job.compare(outbox, Mode::Verify, None, &mut 0).await?.findings.unknown;
                warn!(
                    "sending {unknown} unknown rows of {} too, which consumers may already have",
                    outbox.name
                );
            }
            let compared = job.compare(outbox, mode, publisher.as_mut(), repaired).await?;
            let is_mended = |gap: &&Gap| {
                gap.outbox_id == outbox.id
                    && !compared.unmended.contains(&gap.id)
                    && !audit.beyond_repair.contains(&gap.id)
            };
            let mended = job
                .gaps
                .iter()
                .filter(is_mended)
                .filter(|gap| mode != Mode::Verify && has_ended(gap, &job.snapshot));
            audit.closed_gaps.extend(mended.cloned());
            audit.is_rehearsal |= compared.is_rehearsal;
            audit.outboxes.push(compared.findings);
        }
        if let Some(publisher) = &mut publisher {
            publisher
                .sink
                .commit(audit.closed_gaps.iter().map(|gap| log::close_gap(gap.id)).collect())
                .await?;
        }

        audit.open_gaps = job.gaps;
        audit.open_gaps.retain(|gap| !audit.closed_gaps.contains(gap));
        let is_whole = |found: &Findings| {
            found.unsendable + found.doubled + found.different == 0
                && (found.missing == 0 || mode != Mode::Verify)
        };
        audit.passed = audit.open_gaps.is_empty()
            && !audit.has_lost_slot
            && (job.is_for_gaps || audit.outboxes.iter().all(is_whole));
        Ok(Audit { repaired: *repaired, ..audit })
    }

    /// Fences earlier repairs, so that what they sent is settled before it is read.
    async fn begin_repair<'r>(
        &self,
        servers: &mut Servers,
        selection: &Selection,
        outboxes: &[BoundOutbox],
        refusals: &'r mut Refusals,
    ) -> Result<Publisher<'r>> {
        let Servers { connection, cluster, .. } = servers;
        let latest = checkpoints::peek(cluster).await?;
        let has_begun = |outbox: &&BoundOutbox| {
            latest.state().is_some_and(|state| state.outboxes.iter().any(|stored| stored.id == outbox.id))
        };
        if let Some(outbox) =
            selection.pick(outboxes).unwrap_or_default().into_iter().find(|outbox| !has_begun(outbox))
        {
            return Err(Error::config(format!(
                "Kafka has no checkpoint of outbox {}, so there is nothing to repair",
                outbox.name
            ))
            .detail("a backfill would send its rows again")
            .help("start the relay; its backfill choice decides about the rows that are there"));
        }
        let gaps = latest.state().map_or(&[][..], |state| &state.gaps);
        if self.longest_delete_after().is_some() || !gaps.is_empty() {
            walpost_kafka::receipts::ensure_topic(cluster, self.longest_delete_after()).await?;
        }
        if self.outboxes.iter().any(|outbox| outbox.on_bad_event == OnBadEvent::DeadLetter) {
            letters::ensure_topic(cluster).await?;
        }
        let publisher =
            Publisher::beside(cluster, Pipeline::late(self, Late::Repair, None), refusals).await?;
        await_transactions_in(gaps, connection).await?;
        Ok(publisher)
    }
}

impl<'a> Job<'a> {
    async fn new(
        relay: &'a Relay,
        selection: &'a Selection,
        mode: Mode,
        mut servers: Servers,
        outboxes: &'a [BoundOutbox],
    ) -> Result<Self> {
        let Servers { primary, connection, cluster, .. } = &mut servers;
        let has_run = marks::read(connection, &cluster.kafka.name).await?.own().is_some();
        connection.query(scan::BEGIN).await?;
        let snapshot = catalog::current_snapshot(connection).await?;
        let settled = Settled::wait(primary, cluster, outboxes).await?;
        if has_run && settled.state.is_none() {
            return Err(Error::halt("this relay has run before, but Kafka has no readable checkpoint")
                .help("check --kafka; if this is the right cluster, run `walpost recover` first"));
        }
        let mut gaps = settled.state.as_ref().map(|state| state.gaps.clone()).unwrap_or_default();
        if selection.outbox.is_some() {
            let picked = selection.pick(outboxes)?;
            gaps.retain(|gap| picked.iter().any(|outbox| outbox.id == gap.outbox_id));
        }
        let receipts = GapReceipts::read(cluster, &gaps).await?;
        let is_for_gaps = mode != Mode::Verify && !gaps.is_empty();
        Ok(Self { relay, selection, servers, outboxes, snapshot, settled, gaps, receipts, is_for_gaps })
    }

    /// The gaps of messages, of removed outboxes, and of tables that were replaced and still exist.
    async fn beyond_repair(&mut self, picked: &[&BoundOutbox]) -> Result<Vec<u32>> {
        let tables = Vec::from_iter(self.gaps.iter().filter_map(|gap| gap.table));
        let existing = table::existing(&mut self.servers.connection, &tables).await?;
        let has_its_rows = |gap: &Gap, outbox: &BoundOutbox| {
            let elsewhere = gap.table.filter(|oid| existing.contains(oid) && !self.is_foreign(gap));
            outbox.id == gap.outbox_id
                && outbox.table.as_ref().is_some_and(|table| elsewhere.is_none_or(|oid| oid == table.oid))
        };
        let beyond = self.gaps.iter().filter(|gap| !picked.iter().any(|outbox| has_its_rows(gap, outbox)));
        Ok(beyond.map(|gap| gap.id).collect())
    }

    fn is_foreign(&self, gap: &Gap) -> bool {
        self.settled.state.as_ref().is_some_and(|state| gap.id <= state.checkpoint.last_foreign_gap)
    }

    /// With a `publisher`, it sends what `mode` asks for and adds that to `repaired`.
    async fn compare<'j>(
        &'j mut self,
        outbox: &'j BoundOutbox,
        mode: Mode,
        mut publisher: Option<&mut Publisher<'_>>,
        repaired: &mut u64,
    ) -> Result<Outcome> {
        if outbox.config.mapping.unrepeatable().topic {
            return Err(Error::config(format!(
                "the topic of {} depends on the commit, which its rows do not tell",
                outbox.name
            )));
        }
        let mut scan = match outbox.ordered_scan("verify") {
            Ok(ordered) if outbox.has_order() => ordered,
            _ => outbox.scan("verify")?.in_writing_order(),
        };
        scan.lock(&mut self.servers.connection).await?;
        let (bounds, is_rehearsal) = self.bounds(outbox, &scan).await?;
        let Servers { primary, connection, cluster, .. } = &mut self.servers;
        let mut comparison = Comparison {
            outbox,
            mode,
            bounds,
            unsent: &self.settled.unsent[outbox.place],
            receipts: &self.receipts,
            accepted_at: self.gaps.iter().find(|gap| gap.outbox_id == outbox.id).map(|gap| gap.accepted_at),
            is_rehearsal,
            pipeline: Pipeline::new(self.relay),
            findings: Findings { outbox: outbox.name.clone(), ..Findings::default() },
            unmended: Default::default(),
        };

        // A gap's rows that the selection leaves out must still be judged, to tell whether it is mended.
        let narrow = |scan| self.selection.narrow(outbox, scan);
        if self.is_for_gaps {
            scan = scan.matching(comparison.bounds.lowest().map(scan::written_since).as_deref());
        } else {
            scan = narrow(scan)?;
        }
        if let Some(pending) = outbox.config.pending.as_deref().filter(|_| is_rehearsal) {
            comparison.findings.pending = scan.clone().matching(Some(pending)).count(connection).await?;
            scan = scan.matching(Some(&format!("({pending}\n) IS NOT TRUE")));
        }
        let rows = scan.count(connection).await?;
        let scan = with_notes(outbox, scan, |scan| if self.is_for_gaps { narrow(scan) } else { Ok(scan) })?;

        let mut cleaner = Cleaner::new(primary, cluster, self.outboxes);
        for offset in (0..rows).step_by(ROWS_AT_ONCE) {
            let is_all = rows <= ROWS_AT_ONCE as u64;
            let scan = if is_all { scan.clone() } else { scan.clone().page(offset, ROWS_AT_ONCE) };
            let first_scan = if is_all { scan.clone().unordered() } else { scan.clone() };
            let Some(mut tallies) = comparison.tally(&first_scan, connection, cluster).await? else {
                continue;
            };
            let mut judge =
                |mapper: &mut _, row: &Row, notes: &Row| comparison.judge(&mut tallies, mapper, row, notes);
            if let Some(publisher) = &mut publisher {
                let committed = async |sent: Sent, publisher: &mut Publisher<'_>| {
                    *repaired += sent.events;
                    cleaner.clean_for(&mut publisher.sink, sent.rows).await
                };
                send_scan("repair", (outbox, &scan), connection, publisher, judge, committed).await?;
            } else {
                let (mut mapper, mut rows) = (outbox.mapper(), scan.rows(connection).await?);
                while rows.advance().await? {
                    judge(&mut mapper, &rows.row(), &rows.notes());
                }
            }
        }
        Ok(Outcome { findings: comparison.findings, unmended: comparison.unmended, is_rehearsal })
    }

    /// Also says whether the outbox has yet to start.
    async fn bounds(&mut self, outbox: &BoundOutbox, scan: &scan::Scan<'_>) -> Result<(Bounds, bool)> {
        let rewrites = scan.table().rewrites(&mut self.servers.connection).await?;
        let stored =
            self.settled.state.iter().flat_map(|state| &state.outboxes).find(|stored| stored.id == outbox.id);
        let mut bounds = Bounds::new(self.snapshot.clone(), &outbox.config, stored, rewrites);
        for gap in self.gaps.iter().filter(|gap| gap.outbox_id == outbox.id) {
            if self.is_foreign(gap) {
                bounds.add_foreign_gap(gap);
            } else {
                bounds.add_gap(gap, &outbox.config, self.receipts.whole.contains(&gap.id));
            }
        }
        Ok((bounds, stored.is_none()))
    }
}

/// What the comparison of one outbox has come to.
struct Outcome {
    findings: Findings,
    unmended: std::collections::BTreeSet<u32>,
    is_rehearsal: bool,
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
