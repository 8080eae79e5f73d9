//! Finds the last moment whose transactions were all delivered. A gap would begin there.

use std::collections::VecDeque;

use jiff::Timestamp;

use crate::{Lsn, Moment, Snapshot, formats::checkpoint::Checkpoint, guards::Observed};

const MOST_LOOKS: usize = 256;
/// More than commit between a look and the end of a clean stop.
const MOST_TRANSACTIONS: usize = 1024;
/// Keeps the checkpoint small.
const MOST_RUNS: usize = 8;

#[derive(Default)]
pub(super) struct Delivered {
    /// The looks without an alarm that the stream has yet to pass, oldest first.
    looks: VecDeque<Moment>,
    /// The flushed WAL's end at one such look, and its time.
    flushed: Option<(Lsn, Timestamp)>,
    /// The stream has passed one of this session's looks.
    has_passed_look: bool,
    /// The transaction that is being read, if it has had an event sent.
    sending: Option<u64>,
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

    /// An event of transaction `xid` is in the open batch.
    pub fn sent(&mut self, checkpoint: &mut Checkpoint, xid: u64) {
        checkpoint.sent_below = checkpoint.sent_below.max(xid + 1);
        self.sending = Some(xid);
    }

    /// The transaction has been read to its end.
    pub fn read(&mut self, checkpoint: &mut Checkpoint, xid: u32) {
        if let Some(sent) = self.sending.take() {
            let runs = &mut checkpoint.sent_runs;
            match runs.last_mut() {
                Some((_, last)) if *last + 1 == sent => *last = sent,
                _ => runs.push((sent, sent)),
            }
            runs.drain(..runs.len().saturating_sub(MOST_RUNS));
        }
        if self.xids.len() >= MOST_TRANSACTIONS {
            self.xids.pop_front();
        }
        self.xids.push_back(xid);
    }

    /// Moves on a checkpoint that is stored with all events below `through`.
    pub fn advance(&mut self, checkpoint: &mut Checkpoint, through: Lsn) {
        while let Some(passed) = self.looks.pop_front_if(|look| look.lsn <= through) {
            checkpoint.whole = Some(passed.shortened());
            self.has_passed_look = true;
        }
        let shown_below = checkpoint.whole.as_ref().map_or(0, |whole| whole.snapshot.xmin());
        checkpoint.sent_runs.retain(|(_, last)| *last >= shown_below);
        let passed = self.flushed.take_if(|(wal_end, _)| *wal_end <= through).map(|(_, time)| time);
        let last_event = checkpoint.sent.map(|sent| sent.transaction.committed_at());
        checkpoint.delivered_until = checkpoint.delivered_until.max(passed).max(last_event);
    }

    /// Adds the transactions that were read since that moment. A look must have covered them. A repair
    /// takes one that is left out for unsent, so it adds all or none.
    pub fn make_exact(&self, checkpoint: &mut Checkpoint, through: Lsn) {
        let Some(whole) = checkpoint.whole.as_mut().filter(|_| self.has_passed_look) else { return };
        let shows = |snapshot: &Snapshot, xid: u32| snapshot.shows(snapshot.widen(xid));
        let knows_all = self.xids.len() < MOST_TRANSACTIONS || shows(&whole.snapshot, self.xids[0]);
        let exact = whole.snapshot.clone().including(self.xids.iter().copied());
        if knows_all && self.xids.iter().all(|&xid| shows(&exact, xid)) {
            whole.lsn = whole.lsn.max(through);
            whole.snapshot = exact;
        }
    }
}
