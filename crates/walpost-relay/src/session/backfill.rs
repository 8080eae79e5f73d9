//! Sends the rows that were there before an outbox's `since`, ahead of anything from the stream.
//!
//! A crash loses the snapshot that `since` came from. Any later one will do, less the rows that the
//! slot holds from `since` on. `xmin` could not tell those apart, because of subtransactions.

use foldhash::HashSet;
use tracing::info;
use walpost_core::{
    Error, Result,
    checkpoint::{BackfillProgress, Checkpoint, OutboxState},
    outbox::Backfill,
};
use walpost_kafka::Cluster;
use walpost_postgres::{
    Connection, Primary,
    cleanup::{self, DeliveredRows},
    scan::Scan,
    slot::Snapshot,
};

use super::{End, Orders, Session, janitor};
use crate::{
    decoder::rows_in_slot,
    post::Post,
    pour::Pour,
    prepared::Prepared,
    seat::{Desk, Seat},
};

/// Returns how the session ends, or `None` if it goes on to the stream.
pub(super) async fn run(
    session: &mut Session<'_>,
    snapshot: Option<Snapshot>,
    orders: &Orders,
) -> Result<Option<End>> {
    let Session { seat: Seat { leader, desk }, post, checkpoint, outboxes } = session;
    checkpoint.outboxes.iter_mut().for_each(OutboxState::skip_unwanted_backfill);
    if checkpoint.outboxes.iter().all(|state| state.progress.is_none()) {
        return Ok(None);
    }
    let mut snapshot = match snapshot {
        Some(snapshot) => snapshot,
        None => leader.snapshot().await?,
    };
    leader
        .holding(async {
            let streamed = left_to_the_stream(&desk.primary, outboxes, checkpoint, &snapshot).await?;
            for (at, (prepared, streamed)) in outboxes.iter().zip(&streamed).enumerate() {
                let job = Job { desk, prepared, streamed, at };
                if let Some(end) = job.run(post, checkpoint, &mut snapshot.connection, orders).await? {
                    return Ok(Some(end));
                }
            }
            Ok(None)
        })
        .await
}

struct Job<'a> {
    desk: &'a Desk,
    prepared: &'a Prepared,
    /// The rows in the snapshot that the stream will bring.
    streamed: &'a HashSet<u128>,
    /// Indexes the checkpoint's outboxes.
    at: usize,
}

impl Job<'_> {
    async fn run(
        &self,
        post: &mut Post<'_>,
        checkpoint: &mut Checkpoint,
        snapshot: &mut Connection,
        orders: &Orders,
    ) -> Result<Option<End>> {
        let (prepared, state) = (self.prepared, &checkpoint.outboxes[self.at]);
        let Some(mut progress) = state.progress.clone() else { return Ok(None) };
        let scan = scan(prepared, state)?;
        progress.order = prepared.names(scan.order());
        prepared.warn_unless_ordered();
        let mut cleaner = match prepared.cleanup.as_ref().filter(|_| prepared.cleans_at_once()) {
            Some(cleanup) => Some((cleanup, cleanup::connect(&self.desk.primary).await?)),
            None => None,
        };
        if let Some((cleanup, connection)) = &mut cleaner {
            cleanup
                .run(
                    connection,
                    self.sent_but_not_cleaned(&scan, &progress, snapshot, &self.desk.cluster).await?,
                )
                .await?;
        }

        let rest = scan.after(progress.sent.as_ref());
        let mut pour =
            Pour::start("backfill", prepared, &rest, snapshot).await?.collecting_keys(cleaner.is_some());
        let mut sent = 0;
        loop {
            let batch = pour
                .next(post, |mapper, row| {
                    self.streamed.is_empty() || !self.streamed.contains(&mapper.identity(row))
                })
                .await?;
            progress.cleaned = progress.sent.clone();
            progress.sent = batch.cursor.or(progress.sent);
            checkpoint.outboxes[self.at].progress = Some(progress.clone());
            post.courier.commit(walpost_kafka::checkpoints::records(Some(checkpoint))).await?;
            orders.meters.stored(std::mem::take(&mut post.counts), batch.stopped.is_none(), None);
            if let Some((cleanup, connection)) = &mut cleaner {
                orders.meters.cleaned.inc_by(cleanup.run(connection, batch.keys).await?);
            }
            sent += batch.sent;
            if batch.stopped.is_some() || post.skipped.is_some() || orders.stop.is_cancelled() {
                return Ok(Some(End::of(post, batch.stopped)));
            }
            if batch.last {
                checkpoint.outboxes[self.at].progress = None;
                post.courier.commit(walpost_kafka::checkpoints::records(Some(checkpoint))).await?;
                info!("the backfill of {} is done, with {sent} events since this start", prepared.name);
                return Ok(None);
            }
        }
    }

    /// The last batch before a crash may be in Kafka with its rows untouched.
    async fn sent_but_not_cleaned(
        &self,
        scan: &Scan<'_>,
        progress: &BackfillProgress,
        snapshot: &mut Connection,
        cluster: &Cluster,
    ) -> Result<DeliveredRows> {
        let mut keys = DeliveredRows::default();
        let Some(sent) = &progress.sent else { return Ok(keys) };
        let (mapper, set_aside) = (self.prepared.mapper(), janitor::SetAside::read(cluster).await?);
        let mut rows = scan.clone().after(progress.cleaned.as_ref()).through(sent).rows(snapshot).await?;
        while rows.advance().await? {
            let row = rows.row();
            if !self.streamed.contains(&mapper.identity(&row)) && set_aside.was_delivered(&mapper, &row) {
                keys.push(&mapper, &row);
            }
        }
        Ok(keys)
    }
}

/// The rows that an outbox's backfill sends, or why it cannot.
pub(super) fn scan<'a>(prepared: &'a Prepared, state: &OutboxState) -> Result<Scan<'a>> {
    let scan = prepared.ordered_scan("a backfill")?;
    if let Some(progress) = state.progress.as_ref().filter(|progress| progress.sent.is_some())
        && progress.order != prepared.names(scan.order())
    {
        return Err(Error::config(format!(
            "the backfill of {} began in another order: {}",
            prepared.name,
            progress.order.join(", ")
        ))
        .help("put order_by and primary_key back until it is done"));
    }
    match (state.backfill, &prepared.outbox.pending) {
        (Some(Backfill::Pending), None) => Err(prepared.outbox.lacks_pending()),
        (Some(Backfill::Pending), pending) => Ok(scan.matching(pending.as_deref())),
        _ => Ok(scan),
    }
}

async fn left_to_the_stream(
    primary: &Primary,
    outboxes: &[Prepared],
    checkpoint: &Checkpoint,
    snapshot: &Snapshot,
) -> Result<Vec<HashSet<u128>>> {
    let since =
        |state: &OutboxState| state.since.filter(|since| state.progress.is_some() && *since < snapshot.lsn);
    let since: Vec<_> = checkpoint.outboxes.iter().map(since).collect();
    if since.iter().all(Option::is_none) {
        return Ok(vec![HashSet::default(); outboxes.len()]);
    }
    rows_in_slot(primary, outboxes, snapshot.lsn, |outbox, commit| {
        since[outbox].is_some_and(|since| commit.transaction.commit_lsn >= since)
    })
    .await
}

/// An outbox with no backfill choice may begin only if it has no rows from before its `since`.
pub(super) async fn refuse_undecided(
    primary: &Primary,
    outboxes: &[Prepared],
    checkpoint: &mut Checkpoint,
    snapshot: &mut Snapshot,
) -> Result<()> {
    let undecided = |state: &OutboxState| state.backfill.is_none() && state.progress.is_some();
    if checkpoint.outboxes.iter().any(undecided) {
        let streamed = left_to_the_stream(primary, outboxes, checkpoint, snapshot).await?;
        for ((state, prepared), streamed) in checkpoint.outboxes.iter_mut().zip(outboxes).zip(&streamed) {
            if undecided(state) {
                require_empty(prepared, &mut snapshot.connection, streamed).await?;
                state.progress = None;
            }
        }
    }
    Ok(())
}

pub(super) async fn require_empty(
    prepared: &Prepared,
    connection: &mut Connection,
    streamed: &HashSet<u128>,
) -> Result<()> {
    let scan = prepared.scan("a first start without --backfill none")?;
    let mut count = 0;
    if streamed.is_empty() {
        count = scan.count(connection).await?;
    } else {
        let (mapper, mut rows) = (prepared.mapper(), scan.rows(connection).await?);
        while rows.advance().await? {
            count += u64::from(!streamed.contains(&mapper.identity(&rows.row())));
        }
    }
    if count == 0 {
        return Ok(());
    }
    Err(Error::config(format!("table {} already holds {count} row{}", prepared.name, if count == 1 { "" } else { "s" }))
        .detail("they are older than the slot, and walpost cannot know whether they were sent")
        .help("choose: --backfill all sends them, --backfill none leaves them, and --backfill pending sends those that match `pending`"))
}
