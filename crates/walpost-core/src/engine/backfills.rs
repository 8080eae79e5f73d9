//! Follows the scans of the outboxes that do not stream yet.
//!
//! Their events are held in the slot meanwhile, so that old rows go first and other outboxes go on. A
//! scan reads one snapshot, and leaves out the rows whose events are held. `xmin` could not tell those
//! apart, because of subtransactions. A crash loses the snapshot, but any later one will do.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::{
    Field, Lsn,
    formats::state::{Cursor, Phase, State},
    row::Row,
};

/// What a scan has dealt with in one batch.
struct Step {
    outbox: usize,
    cursor: Option<Cursor>,
    last: bool,
}

#[derive(Default)]
pub(super) struct Backfills {
    /// For each outbox whose events are held in this session, the rows that they are of, each with the
    /// LSN of its first commit.
    held_rows: HashMap<usize, HashMap<u128, Lsn>>,
    /// The snapshot shows the commits below this LSN.
    snapshot: Option<Lsn>,
    scanning: bool,
    unfinished: usize,

    /// The outbox whose rows the open batch got last, and the cursor's values in the last of them.
    current: Option<usize>,
    cursor: Vec<Field>,
    open: Vec<Step>,
    /// One for each batch that is sealed and not yet cleaned up.
    batches: VecDeque<Vec<Step>>,
}

impl Backfills {
    pub fn new(state: &State) -> Self {
        let scanned = state.outboxes.iter().enumerate().filter(|(_, outbox)| outbox.needs_scan());
        let held_rows: HashMap<_, _> = scanned.map(|(at, _)| (at, HashMap::default())).collect();
        Self { unfinished: held_rows.len(), held_rows, ..Self::default() }
    }

    pub fn holds(&self, outbox: usize) -> bool {
        !self.held_rows.is_empty() && self.held_rows.contains_key(&outbox)
    }

    /// How many outboxes have their events held.
    pub fn holding(&self) -> usize {
        self.held_rows.len()
    }

    pub fn is_done(&self) -> bool {
        self.unfinished == 0
    }

    pub fn hold(&mut self, outbox: usize, commit_lsn: Lsn, identity: impl FnOnce() -> u128) {
        if self.snapshot.is_none_or(|snapshot| commit_lsn < snapshot)
            && let Some(rows) = self.held_rows.get_mut(&outbox)
        {
            rows.entry(identity()).or_insert(commit_lsn);
        }
    }

    pub fn snapshot_taken(&mut self, lsn: Lsn) {
        self.snapshot = Some(lsn);
    }

    /// Says once that the stream has shown all events that the snapshot has rows for.
    pub fn start_scan(&mut self, through: Lsn) -> bool {
        let starts = !self.scanning && self.snapshot.is_some_and(|snapshot| snapshot <= through);
        self.scanning |= starts;
        starts
    }

    /// Whether the stream will bring a row of the snapshot.
    pub fn is_in_slot(&self, outbox: usize, identity: impl FnOnce() -> u128) -> bool {
        let rows = self.held_rows.get(&outbox).filter(|rows| !rows.is_empty());
        rows.and_then(|rows| rows.get(&identity())).is_some_and(|first| Some(*first) < self.snapshot)
    }

    /// `order` indexes the row's cells.
    pub fn move_cursor(&mut self, outbox: usize, row: &Row, order: &[usize]) {
        self.current = Some(outbox);
        self.cursor.resize_with(order.len(), Field::default);
        for (value, &column) in self.cursor.iter_mut().zip(order) {
            match row.cell(column) {
                Some(cell) => value.set(cell),
                None => value.clear(),
            }
        }
    }

    pub fn scan_ended(&mut self, outbox: usize) {
        let cursor = self.take_cursor().map(|(_, cursor)| cursor);
        self.open.push(Step { outbox, cursor, last: true });
    }

    /// Notes the open batch's cursors as sent. Says whether there were any.
    pub fn seal(&mut self, state: &mut State) -> bool {
        let step =
            self.take_cursor().map(|(outbox, cursor)| Step { outbox, cursor: Some(cursor), last: false });
        let steps: Vec<_> = self.open.drain(..).chain(step).collect();
        for step in &steps {
            if let (Phase::Backfilling(progress), Some(cursor)) =
                (&mut state.outboxes[step.outbox].phase, &step.cursor)
            {
                progress.sent = Some(cursor.clone());
            }
        }
        let any = !steps.is_empty();
        self.batches.push_back(steps);
        any
    }

    /// Notes that all batches but the last `waiting` are cleaned up. Returns the outboxes whose scans
    /// that has finished.
    pub fn cleaned(&mut self, state: &mut State, waiting: usize) -> Vec<usize> {
        let mut finished = Vec::new();
        for Step { outbox, cursor, last } in self.batches.drain(..self.batches.len() - waiting).flatten() {
            let phase = &mut state.outboxes[outbox].phase;
            if last {
                *phase = Phase::Streaming;
                finished.push(outbox);
            } else if let Phase::Backfilling(progress) = phase {
                progress.cleaned = cursor;
            }
        }
        self.unfinished -= finished.len();
        // An outbox with held events must have the stream read again before it can take new ones.
        for outbox in finished.iter().filter(|&&outbox| state.outboxes[outbox].held.is_none()) {
            self.held_rows.remove(outbox);
        }
        finished
    }

    fn take_cursor(&mut self) -> Option<(usize, Cursor)> {
        let text = |value: &Field| value.get().map(|text| String::from_utf8_lossy(text).into_owned());
        Some((self.current.take()?, self.cursor.iter().map(text).collect()))
    }
}
