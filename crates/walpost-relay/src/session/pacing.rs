//! Decides when the open batch is sealed: at once when the stream is caught up, and by age when it
//! is behind. There is no knob to turn.

use std::time::Duration;

use tokio::time::Instant;
use walpost_kafka::Delivery;

/// Bounds a batch while there is a backlog, and the duplicates after a crash at least once.
const BATCH_AGE: Duration = Duration::from_millis(200);
/// Exactly once, nothing is sent during a commit. Where commits are slow, as over many partitions
/// or a long link, a batch stays open for four times as long as the last one took, up to this.
const LONGEST_BATCH_AGE: Duration = Duration::from_secs(2);
/// A PostgreSQL transaction is split only past one of these, well inside Kafka's transaction timeout.
const SPLIT_AGE: Duration = Duration::from_secs(5);
const SPLIT_BYTES: usize = 64 << 20;
/// Without events, a checkpoint is still stored about once for each look at the server. That moves
/// the slot past others' WAL, and shows a clone that this relay is at work.
const QUIET: Duration = Duration::from_millis(500);

pub struct Pacing {
    /// Events become visible only when their batch commits.
    commits_deliver: bool,
    /// When the open batch got its first event.
    opened: Option<Instant>,
    sealed: Instant,
    batch_age: Duration,
    /// The bytes that had been sent when the current transaction, or its current part, began.
    part_start: usize,
    behind: bool,
    heartbeat: bool,
    closing: bool,
}

impl Pacing {
    pub fn new(delivery: Delivery, bytes: usize) -> Self {
        let commits_deliver = delivery == Delivery::ExactlyOnce;
        Self {
            commits_deliver,
            opened: None,
            sealed: Instant::now(),
            batch_age: BATCH_AGE,
            part_start: bytes,
            behind: false,
            heartbeat: false,
            closing: false,
        }
    }

    pub fn note_chunk(&mut self, behind: bool) {
        self.behind = behind;
    }

    pub fn note_event(&mut self) {
        self.opened.get_or_insert_with(Instant::now);
    }

    pub fn note_commit(&mut self, bytes: usize) {
        self.part_start = bytes;
    }

    pub fn note_seal(&mut self, bytes: usize) {
        (self.opened, self.sealed, self.part_start, self.heartbeat) = (None, Instant::now(), bytes, false);
    }

    pub fn note_stored(&mut self) {
        if self.commits_deliver {
            self.batch_age = (self.sealed.elapsed() * 4).clamp(BATCH_AGE, LONGEST_BATCH_AGE);
        }
    }

    pub fn heartbeat(&mut self) {
        self.heartbeat |= self.sealed.elapsed() >= QUIET;
    }

    /// The session is to end with the next batch.
    pub fn close(&mut self) {
        self.closing = true;
    }

    pub fn is_closing(&self) -> bool {
        self.closing
    }

    /// When the open batch falls due by age.
    pub fn seal_at(&self, in_transaction: bool) -> Option<Instant> {
        Some(self.opened? + if in_transaction && self.commits_deliver { SPLIT_AGE } else { self.batch_age })
    }

    pub fn is_due(&self, in_transaction: bool, dry: bool, bytes: usize) -> bool {
        match self.seal_at(in_transaction) {
            None => self.heartbeat || self.closing,
            Some(at) if at <= Instant::now() => true,
            Some(_) if in_transaction => bytes - self.part_start >= SPLIT_BYTES,
            Some(_) => self.closing || self.commits_deliver && dry && !self.behind,
        }
    }
}
