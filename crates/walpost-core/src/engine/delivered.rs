//! Finds the last moment whose transactions were all delivered. A gap would begin there.

use std::collections::VecDeque;

use jiff::Timestamp;

use crate::{Lsn, Moment, formats::checkpoint::Checkpoint, guards::Observed};

const MOST_LOOKS: usize = 256;
/// More than commit between a look and the end of a clean stop.
const MOST_TRANSACTIONS: usize = 1024;

#[derive(Default)]
pub(super) struct Delivered {
    /// The looks without an alarm that the stream has yet to pass, oldest first.
    looks: VecDeque<Moment>,
    /// The flushed WAL's end at one such look, and its time.
    flushed: Option<(Lsn, Timestamp)>,
    /// The last transactions that were read.
    xids: VecDeque<u32>,
}

impl Delivered {
    pub fn looked(&mut self, seen: &Observed) {
        // A long backlog thins them out, so that they take no more room.
        if self.looks.len() >= MOST_LOOKS {
            self.looks = self.looks.drain(..).step_by(2).collect();
        }
        self.looks.push_back(seen.moment.clone());
        self.flushed.get_or_insert((seen.wal_end, seen.moment.time));
    }

    pub fn read(&mut self, xid: u32) {
        if self.xids.len() >= MOST_TRANSACTIONS {
            self.xids.pop_front();
        }
        self.xids.push_back(xid);
    }

    /// Moves on a checkpoint that is stored with all events below `through`.
    pub fn advance(&mut self, checkpoint: &mut Checkpoint, through: Lsn) {
        while let Some(passed) = self.looks.pop_front_if(|look| look.lsn <= through) {
            checkpoint.whole = Some(passed.shortened());
        }
        let passed = self.flushed.take_if(|(wal_end, _)| *wal_end <= through).map(|(_, time)| time);
        let last_event = checkpoint.sent.map(|sent| sent.transaction.committed_at());
        checkpoint.delivered_until = checkpoint.delivered_until.max(passed).max(last_event);
    }

    /// Adds the transactions that were read since that moment. A look must have covered them.
    pub fn make_exact(&self, checkpoint: &mut Checkpoint, through: Lsn) {
        checkpoint.whole = checkpoint.whole.take().map(|whole| Moment {
            lsn: whole.lsn.max(through),
            snapshot: whole.snapshot.including(self.xids.iter().copied()),
            ..whole
        });
    }
}
