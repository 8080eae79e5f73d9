//! Follows the batches for the metrics. It decides nothing.

use jiff::Timestamp;
use walpost_core::Commit;

use crate::metrics::{Counts, Metrics};

#[derive(Default)]
pub struct Timing {
    /// The oldest event that is not yet known to be delivered, in the open and the sealed batch.
    open: Option<Commit>,
    sealed: Option<Commit>,
    /// These are the sealed batch's.
    counts: Counts,
    progress: bool,
    delivered_until: Option<Timestamp>,
}

impl Timing {
    pub fn sent(&mut self, event: Commit) {
        self.open.get_or_insert(event);
    }

    pub fn seal(&mut self, counts: Counts, progress: bool, delivered_until: Option<Timestamp>) {
        *self = Self { open: None, sealed: self.open, counts, progress, delivered_until };
    }

    pub fn stored(&mut self, metrics: &Metrics) {
        metrics.stored(std::mem::take(&mut self.counts), self.progress, self.delivered_until);
        observe(metrics, self.sealed.take());
    }

    /// At least once, events are delivered before their batch is stored.
    pub fn delivered(&mut self, metrics: &Metrics) {
        observe(metrics, self.sealed.take().or(self.open.take()));
    }
}

fn observe(metrics: &Metrics, event: Option<Commit>) {
    if let Some(event) = event {
        metrics.acknowledged(event.transaction.committed_at());
    }
}
