//! Which rows are cleaned up, and how far the clean-up and the sweep of receipts have come.

use std::time::Instant;

use super::{Action, Duty, Engine};
use crate::{Mapper, row::Row};

/// A sweep that deletes nothing is stored only once it has passed so many receipts.
const IDLE_SWEEP: i64 = 10_000;

impl Engine {
    /// The open batch has one more row to clean up.
    pub fn will_clean(&mut self, now: Instant) {
        self.open_rows += 1;
        self.pacing.note_row(now);
    }

    pub(super) fn clean_if_delivered(&self, outbox: usize, mapper: &Mapper, row: &Row) -> Duty {
        let delivered = mapper.outbox.cleans_at_once()
            && mapper.passes(row) == Ok(true)
            && !self.setup.set_aside.holds(&self.state.outboxes[outbox].id, mapper, row);
        if delivered { Duty::Clean } else { Duty::Nothing }
    }

    /// The oldest `rows` that an [`Action::Clean`] asked for are cleaned up.
    pub fn cleaned(&mut self, rows: usize) {
        self.stored_rows -= rows;
        self.confirmer.cleaned(rows);
        let waiting = self.confirmer.batches_to_clean() + usize::from(self.confirmer.is_sealed());
        for outbox in self.backfills.cleaned(&mut self.state, waiting) {
            self.entries_changed = true;
            self.pacing.hurry();
            self.actions.push_back(Action::Scanned(outbox));
        }
    }

    /// As [`Self::cleaned`], but some of them could not be, and have a receipt in the open batch.
    pub fn postponed(&mut self, rows: usize) {
        self.stored_rows -= rows;
        self.confirmer.postponed(rows);
        self.pacing.hurry();
    }

    /// The rows of the receipts below `offset` were tried again. Those that are left have a new receipt
    /// in the open batch.
    pub fn retried(&mut self, offset: i64) {
        self.state.checkpoint.retry_from = offset;
    }

    /// So many delivered rows wait for another try. The topic for their receipts may be new.
    pub fn set_uncleaned(&mut self, rows: u64, made_topic: bool) {
        self.state.checkpoint.uncleaned = rows;
        self.state.checkpoint.made.receipt_topic |= made_topic;
    }

    /// `delete_after` has dealt with the outbox's receipts below `offset`, and deleted `rows` on the way.
    pub fn swept(&mut self, outbox: usize, offset: i64, rows: u64) {
        let stored = &mut self.state.outboxes[outbox].swept;
        if rows > 0 || offset < *stored || offset - *stored > IDLE_SWEEP {
            *stored = offset;
            self.entries_changed = true;
        }
    }

    /// The sweep has been through all receipts that are due.
    pub fn sweep_ended(&mut self) {
        self.swept = true;
    }
}
