//! Follows the stream's batches for the metrics and for `walpost status`. It decides nothing.

use jiff::Timestamp;
use walpost_core::{Commit, Lsn, checkpoint::Checkpoint, guards::Observed};

use crate::meters::{Counts, Meters};

#[derive(Default)]
pub struct Timing {
    /// The oldest event that is not yet known to be delivered, in the open and the sealed batch.
    open: Option<Commit>,
    sealed: Option<Commit>,
    counts: Counts,
    advanced: bool,
    /// The WAL's end at a look that the checkpoint has yet to pass, and the time of that look.
    look: Option<(Lsn, Timestamp)>,
}

impl Timing {
    pub fn sent(&mut self, event: Commit) {
        self.open.get_or_insert(event);
    }

    pub fn looked(&mut self, seen: &Observed) {
        self.look.get_or_insert((seen.wal_end, seen.now));
    }

    pub fn seal(&mut self, counts: Counts, advanced: bool, checkpoint: &mut Checkpoint) {
        (self.sealed, self.counts, self.advanced) = (self.open.take(), counts, advanced);
        let passed = self.look.take_if(|(wal_end, _)| *wal_end <= checkpoint.idle).map(|(_, time)| time);
        let last_event = checkpoint.sent.map(|sent| sent.transaction.committed_at());
        checkpoint.delivered_until = checkpoint.delivered_until.max(passed).max(last_event);
    }

    pub fn stored(&mut self, meters: &Meters, checkpoint: &Checkpoint) {
        meters.stored(std::mem::take(&mut self.counts), self.advanced, checkpoint.delivered_until);
        observe(meters, self.sealed.take());
    }

    /// At least once, events are delivered before their batch is stored.
    pub fn delivered(&mut self, meters: &Meters) {
        observe(meters, self.sealed.take().or(self.open.take()));
    }
}

fn observe(meters: &Meters, event: Option<Commit>) {
    event.into_iter().for_each(|event| meters.acknowledged(event.transaction.committed_at()));
}
