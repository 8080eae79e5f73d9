//! Cleans up by receipts: the rows that were left before, and those that `delete_after` finds old enough.
//! It holds no WAL. Going over a receipt twice, as after a crash, does no harm.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::{sync::Mutex, time::sleep};
use walpost_core::{
    Result,
    formats::{receipt::Receipt, state::State},
};
use walpost_kafka::{Cluster, receipts};

use super::{Cleaned, Cleaner, RowsToClean, Step, Steps};
use crate::outbox::BoundOutbox;

/// The pause before rows are tried again doubles between these.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Each try writes the receipts of the rows that are left again, so many of them lengthen the pause.
const PAUSE_PER_ROW: Duration = Duration::from_millis(10);
/// With no row left, only a job beside the relay can bring one unseen.
const IDLE_PAUSE: Duration = Duration::from_secs(10);

pub struct Sweep<'a> {
    cleaner: &'a Mutex<Cleaner<'a>>,
    cluster: &'a Cluster,
    outboxes: &'a [BoundOutbox],
    steps: Steps,
    /// For each outbox, its first receipt that is not dealt with, and whether it has had a gap.
    offsets: Vec<i64>,
    had_gap: Vec<bool>,
    retry_from: i64,
}

impl<'a> Sweep<'a> {
    pub fn new(
        cleaner: &'a Mutex<Cleaner<'a>>,
        cluster: &'a Cluster,
        outboxes: &'a [BoundOutbox],
        state: &State,
        steps: Steps,
    ) -> Self {
        let (offsets, had_gap) = state.outboxes.iter().map(|outbox| (outbox.swept, outbox.had_gap)).unzip();
        Self { cleaner, cluster, outboxes, steps, offsets, had_gap, retry_from: state.checkpoint.retry_from }
    }

    pub async fn run(mut self) -> Result<()> {
        if self.outboxes.iter().all(|outbox| outbox.cleanup.is_none()) {
            self.steps.send((Step::Round(0), Cleaned::default())).ok();
            return Ok(());
        }
        let ages = self.outboxes.iter().filter_map(|outbox| outbox.config.delete_after());
        let sweep_pause = ages.min().map_or(IDLE_PAUSE, |age| (age / 10).clamp(SHORTEST_PAUSE, IDLE_PAUSE));
        let (mut backoff, mut retry_pause) = (Duration::ZERO, Duration::ZERO);
        let (mut retried, mut swept) = (Instant::now(), None::<Instant>);
        loop {
            let has_rows_left = self.cleaner.lock().await.left > 0;
            if retried.elapsed() >= if has_rows_left || swept.is_none() { retry_pause } else { IDLE_PAUSE } {
                let written = self.retry().await?;
                let has_rows_left = self.cleaner.lock().await.left > 0;
                backoff = if has_rows_left {
                    (backoff * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
                } else {
                    Duration::ZERO
                };
                retry_pause = backoff.max(PAUSE_PER_ROW.mul_f64(written as f64));
                retried = Instant::now();
            }
            if swept.is_none_or(|at| at.elapsed() >= sweep_pause) {
                self.delete_aged().await?;
                swept = Some(Instant::now());
            }
            self.steps.send((Step::Round(self.cleaner.lock().await.left), Cleaned::default())).ok();
            sleep(SHORTEST_PAUSE).await;
        }
    }

    /// Tries once more each row that is left. Returns for how many it has had receipts written again.
    async fn retry(&mut self) -> Result<u64> {
        let counted = self.cleaner.lock().await.left;
        let mut offsets = receipts::unread(self.cluster, self.retry_from).await?;
        let (mut written, mut is_blocked, mut found) = (0, false, false);
        while !offsets.is_empty() {
            let due = receipts::retries(self.cluster, offsets.clone()).await?;
            offsets.start = due.next;
            found |= !due.receipts.is_empty();
            let mut rows = RowsToClean::default();
            for (outbox_id, receipt) in &due.receipts {
                let is_its = |outbox: &&BoundOutbox| {
                    outbox.id == *outbox_id
                        && outbox.table.as_ref().map(|table| table.oid) == receipt.table
                        && (receipt.aged || outbox.config.cleans_at_once())
                };
                self.outboxes
                    .iter()
                    .filter(is_its)
                    .for_each(|outbox| self.add(&mut rows, outbox.place, receipt));
            }
            let cleaned = self.cleaner.lock().await.clean(rows).await?;
            // Under a lock on the table nothing was tried, so the receipts can stay where they are.
            is_blocked |= cleaned.is_blocked;
            if !is_blocked {
                written += cleaned.rows_left();
                self.retry_from = due.next;
                self.steps.send((Step::Retried(due.next), cleaned)).ok();
            }
        }
        // Otherwise their receipts are not stored yet.
        if found {
            self.cleaner.lock().await.left -= counted;
        }
        Ok(written)
    }

    async fn delete_aged(&mut self) -> Result<()> {
        for outbox in self.outboxes {
            let (at, Some(age)) = (outbox.place, outbox.config.delete_after()) else { continue };
            let cutoff = Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN).as_millisecond();
            let mut more = true;
            while more {
                let offsets = receipts::unread(self.cluster, self.offsets[at]).await?;
                let due = receipts::aged(self.cluster, &outbox.id, offsets, cutoff).await?;
                let mut rows = RowsToClean::default();
                due.receipts.iter().for_each(|(_, receipt)| self.add(&mut rows, at, receipt));
                let cleaned = self.cleaner.lock().await.clean(rows).await?;
                self.offsets[at] = due.next;
                self.steps.send((Step::Swept { outbox: at, offset: due.next }, cleaned)).ok();
                more = due.more;
            }
        }
        Ok(())
    }

    /// A gap can hide the reuse of a key, so after one a key alone is no evidence.
    fn add(&self, rows: &mut RowsToClean, outbox: usize, receipt: &Receipt) {
        if receipt.has_hashes() || !self.had_gap[outbox] {
            rows.add_receipt(outbox, receipt);
        }
    }
}
