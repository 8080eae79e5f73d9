//! Scans the rows of the outboxes that do not stream yet, from one snapshot and beside the stream. The
//! engine decides what becomes of each row.

mod updated;

use std::{rc::Rc, time::Duration};

use foldhash::HashSet;
use tokio::{
    sync::{Notify, mpsc},
    time::timeout,
};
use updated::Updated;
use walpost_core::{
    Error, Lsn, Result, Snapshot,
    formats::state::{BackfillProgress, Phase},
    outbox::Backfill,
};
use walpost_kafka::Cluster;
use walpost_postgres::{
    Connection, Primary, catalog,
    scan::{RowBatch, Scan},
    slot::{self, SnapshotReader},
};

use crate::{
    outbox::BoundOutbox,
    pipeline::{Pipeline, Progress},
};

/// Keeps the server from ending the snapshot's transaction as abandoned.
const PING_EVERY: Duration = Duration::from_secs(60);

pub enum Scanned {
    /// The snapshot shows the commits below this LSN.
    Snapshot(Lsn, Snapshot),
    Rows(ScannedRows),
    /// This outbox has no more rows.
    End(usize),
}

pub struct ScannedRows {
    pub outbox: usize,
    pub batch: RowBatch,
    /// The cells that the scan is ordered by; none for rows that lie before the cursor.
    pub order: Vec<usize>,
    pub sent_before: SentBefore,
}

/// The rows that an earlier session has sent, and may not have cleaned up.
#[derive(Clone)]
pub enum SentBefore {
    All,
    /// By their identities.
    Only(Rc<HashSet<u128>>),
}

impl SentBefore {
    pub fn has(&self, identity: impl FnOnce() -> u128) -> bool {
        match self {
            Self::All => true,
            Self::Only(rows) => !rows.is_empty() && rows.contains(&identity()),
        }
    }
}

/// `phases` has each outbox that needs a scan, by its place. The scans begin at `go`.
pub async fn run(
    (primary, cluster): (&Primary, &Cluster),
    (outboxes, mut pipeline): (&[BoundOutbox], Pipeline),
    phases: Vec<(usize, Phase)>,
    snapshot: Option<SnapshotReader>,
    go: &Notify,
    scanned: mpsc::Sender<Scanned>,
) -> Result<()> {
    if phases.is_empty() {
        return Ok(());
    }
    let SnapshotReader { lsn, mut connection } = match snapshot {
        Some(snapshot) => snapshot,
        None => slot::snapshot(primary).await?,
    };
    scanned.send(Scanned::Snapshot(lsn, catalog::current_snapshot(&mut connection).await?)).await.ok();
    while timeout(PING_EVERY, go.notified()).await.is_err() {
        connection.query("SELECT").await?;
    }
    for (at, phase) in phases {
        let mut job = Job { outbox: &outboxes[at], at, connection: &mut connection, scanned: &scanned };
        match phase {
            Phase::Backfilling(progress) => job.backfill(&progress, &mut pipeline, cluster).await?,
            _ => job.pass_on(&undecided_scan(job.outbox)?, &[], SentBefore::Only(Rc::default())).await?,
        }
        scanned.send(Scanned::End(at)).await.ok();
    }
    Ok(())
}

struct Job<'a> {
    outbox: &'a BoundOutbox,
    at: usize,
    connection: &'a mut Connection,
    scanned: &'a mpsc::Sender<Scanned>,
}

impl Job<'_> {
    async fn backfill(
        &mut self,
        progress: &BackfillProgress,
        pipeline: &mut Pipeline,
        cluster: &Cluster,
    ) -> Result<()> {
        let scan = scan(self.outbox, progress)?;
        self.outbox.warn_unless_ordered();
        scan.lock(self.connection).await?;
        let updated =
            Updated::find((self.outbox, &scan), progress, pipeline, self.connection, cluster).await?;
        let (is_updated, dealt_with) = updated.map(|updated| (updated.condition, updated.dealt_with)).unzip();
        let dealt_with = SentBefore::Only(Rc::new(dealt_with.unwrap_or_default()));
        if let Some(sent) = &progress.sent {
            let passed = scan.clone().through(sent);
            // The last batches before a crash may be in Kafka with their rows untouched.
            if self.outbox.config.cleans_at_once() {
                let is_unchanged = is_updated.as_ref().map(|condition| format!("NOT ({condition})"));
                let uncleaned =
                    passed.clone().after(progress.cleaned.as_ref()).matching(is_unchanged.as_deref());
                self.pass_on(&uncleaned, &[], SentBefore::All).await?;
            }
            if is_updated.is_some() {
                self.pass_on(&passed.matching(is_updated.as_deref()), &[], dealt_with.clone()).await?;
            }
        }
        self.pass_on(&scan.clone().after(progress.sent.as_ref()), scan.order(), dealt_with).await
    }

    async fn pass_on(&mut self, scan: &Scan<'_>, order: &[usize], sent_before: SentBefore) -> Result<()> {
        scan.lock(self.connection).await?;
        let mut progress =
            Progress::new(format!("backfill of {}", self.outbox.name), scan, self.connection).await?;
        let mut rows = scan.rows(self.connection).await?;
        loop {
            let (batch, more) = rows.batch().await?;
            progress.add(batch.rows().len() as u64);
            let rows = ScannedRows {
                outbox: self.at,
                batch,
                order: order.to_vec(),
                sent_before: sent_before.clone(),
            };
            self.scanned.send(Scanned::Rows(rows)).await.ok();
            if !more {
                return Ok(());
            }
        }
    }
}

/// The rows that must all be in the slot if no backfill is chosen.
pub fn undecided_scan(outbox: &BoundOutbox) -> Result<Scan<'_>> {
    outbox.scan("a first start without --backfill none")
}

/// The rows that an outbox's backfill sends, or why it cannot.
pub fn scan<'a>(outbox: &'a BoundOutbox, progress: &BackfillProgress) -> Result<Scan<'a>> {
    let scan = outbox.ordered_scan("a backfill")?;
    if progress.sent.is_some() && progress.order != outbox.names(scan.order()) {
        let order = progress.order.join(", ");
        return Err(Error::config(format!(
            "the backfill of {} began in another order: {order}",
            outbox.name
        ))
        .help("put order_by and primary_key back until it is done"));
    }
    match (progress.rows, &outbox.config.pending) {
        (Backfill::Pending, None) => Err(outbox.config.lacks_pending()),
        (Backfill::Pending, pending) => Ok(scan.matching(pending.as_deref())),
        _ => Ok(scan),
    }
}
