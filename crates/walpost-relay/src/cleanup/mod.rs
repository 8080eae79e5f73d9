//! Deletes or marks delivered rows beside the stream. The slot is confirmed only behind it, so after a
//! crash the stream brings those rows again. A row that cannot be cleaned up gets a receipt instead, by
//! which the [`sweep`] tries it again.

pub mod sweep;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Mutex, mpsc},
    time::sleep,
};
use tracing::warn;
use walpost_core::{
    Mapper, Result,
    formats::{
        receipt::{Receipt, Receipts},
        state::State,
    },
    row::Row,
};
use walpost_kafka::{Cluster, Sink, receipts};
use walpost_postgres::{
    Connection, Primary,
    cleanup::{self, DeliveredRows, Transactions},
};

use crate::outbox::BoundOutbox;

/// Lets the rows of many small commits gather into one statement.
const PAUSE: Duration = Duration::from_millis(50);
const ROWS_AT_ONCE: usize = 50_000;
/// Where every row fails, each batch would have a warning. Later tries name the rest.
const WARN_EVERY: Duration = Duration::from_secs(1);

/// The rows of one or more batches.
#[derive(Default)]
pub struct RowsToClean {
    /// By outbox.
    rows: BTreeMap<usize, DeliveredRows>,
    xids: Vec<u32>,
    /// One of those transactions may have an event that was set aside, or is not sent yet.
    pub has_unsent: bool,
    /// How many were added, also those that cannot be found by a key.
    count: usize,
}

impl RowsToClean {
    pub fn add(&mut self, outbox: usize, mapper: &Mapper, row: &Row) {
        self.rows.entry(outbox).or_default().push(mapper, row);
        self.xids.extend(
            row.commit.map(|commit| commit.transaction.xid).filter(|xid| self.xids.last() != Some(xid)),
        );
        self.count += 1;
    }

    fn add_receipt(&mut self, outbox: usize, receipt: &Receipt) {
        self.rows.entry(outbox).or_default().push_receipt(receipt);
    }

    fn append(&mut self, other: Self) {
        for (outbox, rows) in other.rows {
            self.rows.entry(outbox).or_default().append(rows);
        }
        self.xids.extend(other.xids);
        self.has_unsent |= other.has_unsent;
        self.count += other.count;
    }
}

/// What has become of some rows.
#[derive(Default)]
pub struct Cleaned {
    /// How many were looked for in their table, and are not left.
    pub done: u64,
    /// The receipts of those that are left, each with its outbox's id. They must be stored with the step.
    left: Vec<(String, Receipt)>,
    /// The receipt topic was created for them.
    pub made_topic: bool,
    /// A table took no statement at all.
    is_blocked: bool,
}

impl Cleaned {
    pub fn rows_left(&self) -> u64 {
        self.left.iter().map(|(_, receipt)| receipt.keys.len() as u64).sum()
    }

    pub fn store_in(&self, receipts: &mut Receipts) {
        self.left.iter().for_each(|(outbox_id, receipt)| receipts.add_retry(outbox_id, receipt));
    }
}

/// How far the clean-up of a session has come.
pub enum Step {
    /// So many more rows of the stored batches.
    Rows(usize),
    /// This outbox's receipts below `offset`.
    Swept { outbox: usize, offset: i64 },
    /// The rows to try again below this offset.
    Retried(i64),
    /// All that is due has been tried, and so many rows are left.
    Round(u64),
}

pub type Steps = mpsc::UnboundedSender<(Step, Cleaned)>;

/// It has one connection, so that at most one backend waits for a lock, and opens that once it needs it.
pub struct Cleaner<'a> {
    primary: &'a Primary,
    cluster: &'a Cluster,
    outboxes: &'a [BoundOutbox],
    last_unhashed: Option<u32>,
    connection: Option<Connection>,
    warned: Option<Instant>,
    /// The rows that were left since the sweep last took this count.
    left: u64,
}

impl<'a> Cleaner<'a> {
    pub fn new(primary: &'a Primary, cluster: &'a Cluster, outboxes: &'a [BoundOutbox]) -> Self {
        Self { primary, cluster, outboxes, last_unhashed: None, connection: None, warned: None, left: 0 }
    }

    /// For a session, which also cleans up by the receipts in `state`.
    pub fn with_state(self, state: &State) -> Self {
        Self { last_unhashed: state.checkpoint.last_unhashed, ..self }
    }

    /// For a job beside the relay, which leaves it to the relay to try again.
    pub async fn clean_for(&mut self, sink: &mut Sink<'_>, rows: RowsToClean) -> Result<()> {
        let cleaned = self.clean(rows).await?;
        if cleaned.left.is_empty() {
            return Ok(());
        }
        cleaned.store_in(&mut sink.receipts);
        sink.commit(Vec::new()).await
    }

    async fn clean(&mut self, rows: RowsToClean) -> Result<Cleaned> {
        let mut cleaned = Cleaned::default();
        let delivered = if rows.has_unsent { &[][..] } else { &rows.xids };
        let known = Transactions { delivered, last_unhashed: self.last_unhashed };
        for (outbox, rows) in rows.rows.into_iter().filter(|(_, rows)| rows.rows() > 0) {
            let BoundOutbox { id, config, table: Some(table), cleanup: Some(cleanup), .. } =
                &self.outboxes[outbox]
            else {
                continue;
            };
            let outcome = cleanup.run(self.connection().await?, rows, known).await?;
            cleaned.done += outcome.done;
            cleaned.is_blocked |= outcome.is_blocked;
            cleaned.left.extend(
                outcome
                    .left
                    .receipts(table.oid, !config.cleans_at_once())
                    .into_iter()
                    .map(|receipt| (id.clone(), receipt)),
            );
            if let Some(failure) =
                outcome.failure.filter(|_| self.warned.is_none_or(|at| at.elapsed() > WARN_EVERY))
            {
                warn!("{failure}");
                self.warned = Some(Instant::now());
            }
        }
        if !cleaned.left.is_empty() {
            cleaned.made_topic = receipts::ensure_topic(self.cluster, None).await?;
            self.left += cleaned.rows_left();
        }
        Ok(cleaned)
    }

    async fn connection(&mut self) -> Result<&mut Connection> {
        Ok(match &mut self.connection {
            Some(connection) => connection,
            none => none.insert(cleanup::connect(self.primary).await?),
        })
    }
}

/// Cleans up the rows of stored batches, in order.
pub async fn run(
    cleaner: &Mutex<Cleaner<'_>>,
    mut stored: mpsc::UnboundedReceiver<RowsToClean>,
    steps: Steps,
) -> Result<()> {
    while let Some(mut rows) = stored.recv().await {
        let mut cleaner = cleaner.lock().await;
        while rows.count < ROWS_AT_ONCE
            && let Ok(more) = stored.try_recv()
        {
            rows.append(more);
        }
        cleanup::wait_until_visible(cleaner.connection().await?, &rows.xids).await?;
        steps.send((Step::Rows(rows.count), cleaner.clean(rows).await?)).ok();
        drop(cleaner);
        if stored.is_empty() {
            sleep(PAUSE).await;
        }
    }
    Ok(())
}
