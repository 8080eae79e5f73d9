//! Scans the rows of the outboxes that do not stream yet, from one snapshot and beside the stream. The
//! engine decides what becomes of each row.

use std::time::Duration;

use tokio::{
    sync::{Notify, mpsc},
    time::timeout,
};
use walpost_core::{
    Error, Lsn, Result,
    formats::state::{BackfillProgress, Phase},
    outbox::Backfill,
};
use walpost_postgres::{
    Connection, Primary,
    scan::{RowBatch, Scan},
    slot::{self, SnapshotReader},
};

use crate::{outbox::BoundOutbox, pipeline::Progress};

/// Keeps the server from ending the snapshot's transaction as abandoned.
const PING_EVERY: Duration = Duration::from_secs(60);

pub enum Scanned {
    /// The snapshot shows the commits below this LSN.
    Snapshot(Lsn),
    Rows(ScannedRows),
    /// This outbox has no more rows.
    End(usize),
}

pub struct ScannedRows {
    pub outbox: usize,
    pub batch: RowBatch,
    /// The cells that the scan is ordered by.
    pub order: Vec<usize>,
    /// An earlier session has sent them, and may not have cleaned them up.
    pub sent_before: bool,
}

/// `phases` has each outbox that needs a scan, by its place. The scans begin at `go`.
pub async fn run(
    primary: &Primary,
    outboxes: &[BoundOutbox],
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
    scanned.send(Scanned::Snapshot(lsn)).await.ok();
    while timeout(PING_EVERY, go.notified()).await.is_err() {
        connection.query("SELECT").await?;
    }
    for (at, phase) in phases {
        let mut job = Job { outbox: &outboxes[at], at, connection: &mut connection, scanned: &scanned };
        match phase {
            Phase::Backfilling(progress) => job.backfill(&progress).await?,
            _ => job.pass_on(&undecided_scan(job.outbox)?, false).await?,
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
    async fn backfill(&mut self, progress: &BackfillProgress) -> Result<()> {
        let scan = scan(self.outbox, progress)?;
        self.outbox.warn_unless_ordered();
        // The last batches before a crash may be in Kafka with their rows untouched.
        if let Some(sent) = progress.sent.as_ref().filter(|_| self.outbox.config.cleans_at_once()) {
            self.pass_on(&scan.clone().after(progress.cleaned.as_ref()).through(sent), true).await?;
        }
        self.pass_on(&scan.after(progress.sent.as_ref()), false).await
    }

    async fn pass_on(&mut self, scan: &Scan<'_>, sent_before: bool) -> Result<()> {
        scan.lock(self.connection).await?;
        let mut progress =
            Progress::new(format!("backfill of {}", self.outbox.name), scan, self.connection).await?;
        let mut rows = scan.rows(self.connection).await?;
        loop {
            let (batch, more) = rows.batch().await?;
            progress.add(batch.rows().len() as u64);
            let rows = ScannedRows { outbox: self.at, batch, order: scan.order().to_vec(), sent_before };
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
