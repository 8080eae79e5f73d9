//! The invariants: what is owed, and the checks that it comes once and in order, or lies in a gap.
//!
//! Of the relay's state they trust only what a user sees of it: each outbox's phase, and the gaps.

use std::collections::{BTreeMap, HashSet};

use walpost_core::{
    Lsn, Position,
    formats::state::{Gap, Phase, State},
    outbox::Backfill,
};

use crate::{
    kafka::{PARTITIONS, Record},
    postgres::{Row, TABLES, table_named},
    world::World,
};

#[derive(Default)]
pub struct Promise {
    pub tables: [Owed; TABLES],
    /// A filter has left these rows out.
    pub left_out: HashSet<usize>,
    /// Something has happened since the last recovery that may raise an alarm.
    pub may_alarm: bool,
    pub closed_gaps: HashSet<u32>,
    delivered: HashSet<usize>,
}

/// What is owed to one table.
#[derive(Default)]
pub struct Owed {
    /// The id of the first row since it became an outbox. From there on all are owed, published or not.
    pub first_row: Option<usize>,
    /// The slot had lost the commits below this before the table became an outbox.
    pub slot_start: Lsn,
    /// The rows below this id may stay although they are delivered, as after a change of filter.
    pub uncleaned_below: usize,
    /// Whether the last start had a filter for it.
    pub was_filtered: bool,
    pub is_streaming: bool,
    /// What the relay calls it.
    pub name: String,
    /// All that were shown, closed or not.
    gaps: BTreeMap<u32, Gap>,
    /// For each partition. Scanned rows have no position, and so go first and by id.
    last: [Option<(Option<Position>, usize)>; PARTITIONS],
}

impl Promise {
    /// `next_row` is the id that the next row will get.
    pub fn stored(&mut self, state: &State, next_row: usize) {
        for outbox in state.outboxes.iter().filter(|_| !state.checkpoint.starting) {
            let owed = &mut self.tables[table_named(&outbox.name)];
            owed.name.clone_from(&outbox.name);
            owed.is_streaming = outbox.phase == Phase::Streaming;
            if outbox.phase != Phase::Undecided {
                owed.first_row.get_or_insert(next_row);
            }
        }
        for gap in &state.gaps {
            assert!(!self.closed_gaps.contains(&gap.id), "gap {} is open again", gap.id);
            self.tables[table_named(&gap.outbox)].gaps.insert(gap.id, gap.clone());
        }
        let accounted_for = state.gaps.len() + self.closed_gaps.len();
        assert_eq!(accounted_for, state.checkpoint.last_gap as usize, "a gap went missing");
    }

    /// The slot was made at `start`, or moved there by hand.
    pub fn slot_starts(&mut self, start: Lsn) {
        for owed in self.tables.iter_mut().filter(|owed| owed.first_row.is_none()) {
            owed.slot_start = owed.slot_start.max(start);
        }
    }

    fn is_in_gap(&self, row: &Row) -> bool {
        self.is_in_other_gap(row, 0)
    }

    fn is_in_other_gap(&self, row: &Row, id: u32) -> bool {
        self.tables[row.table].gaps.values().filter(|gap| gap.id != id).any(|gap| {
            gap.until.snapshot.shows(row.xid)
                && !gap.from.as_ref().is_some_and(|from| from.snapshot.shows(row.xid))
        })
    }
}

impl World {
    /// A consumer sees the record.
    pub fn deliver(&mut self, Record { row: id, position }: Record) {
        let row = &self.postgres.rows[id];
        self.trace(format_args!("row {id} of t{} is delivered from {position:?}", row.table));
        if !self.promise.delivered.insert(id) {
            assert!(!self.exactly_once, "an event came twice: {}", self.describe(id));
            return self.note("an event comes twice, at least once");
        }
        // At least once, what one session has given up can still come from another.
        let may_be_late =
            !self.exactly_once && (self.promise.left_out.contains(&id) || self.promise.is_in_gap(row));
        let last = &mut self.promise.tables[row.table].last[id % PARTITIONS];
        let is_late = *last > Some((position, id));
        *last = Some((position, id)).max(*last);
        assert!(!is_late || may_be_late, "an event came out of order: {}", self.describe(id));
        self.note(if position.is_some() { "an event is streamed" } else { "a row is backfilled" });
    }

    pub fn clean(&mut self, id: usize) {
        assert!(
            self.promise.delivered.contains(&id),
            "an undelivered row was cleaned: {}",
            self.describe(id)
        );
        self.postgres.rows[id].is_cleaned = true;
        self.note("a row is cleaned");
    }

    /// A repair sends the rows that a new gap's bounds prove unsent, without finding them in Kafka.
    pub fn require_unsent(&mut self, gap: &Gap, table: usize) {
        let (Some(from), Some(sent_below), true) = (&gap.from, gap.sent_below, self.exactly_once) else {
            return;
        };
        for id in 0..self.postgres.rows.len() {
            let Row { table: its_table, xid, .. } = self.postgres.rows[id];
            let is_in_run = gap.sent_runs.iter().any(|(first, last)| (*first..=*last).contains(&xid));
            if its_table == table && is_in_run && !self.promise.left_out.contains(&id) {
                let is_sent = self.promise.delivered.contains(&id) || !self.is_owed(id);
                assert!(
                    is_sent || self.promise.is_in_other_gap(&self.postgres.rows[id], gap.id),
                    "a gap calls an unsent row sent: {}",
                    self.describe(id)
                );
                self.note("a gap proves a row sent");
            }
            if its_table == table && xid >= sent_below && !from.snapshot.shows(xid) {
                assert!(
                    !self.promise.delivered.contains(&id),
                    "a gap calls a sent row unsent: {}",
                    self.describe(id)
                );
                self.note("a gap proves a row unsent");
            }
        }
    }

    /// Each event of `tables` that is owed and commits below `lsn` is delivered and cleaned up, or lies
    /// in a gap. Returns how many are missing in gaps.
    pub fn require_done_below(&self, lsn: Lsn, tables: &[usize]) -> usize {
        let mut missing = 0;
        for (id, row) in self.postgres.rows.iter().enumerate() {
            if !tables.contains(&row.table) || row.commit_lsn.is_none_or(|commit_lsn| commit_lsn >= lsn) {
                continue;
            }
            let (owed, section) = (&self.promise.tables[row.table], &self.sections[row.table]);
            if !self.is_owed(id) {
                continue;
            }
            if self.promise.delivered.contains(&id) {
                let may_stay = !section.deletes || id < owed.uncleaned_below || !owed.is_streaming;
                assert!(row.is_cleaned || may_stay, "a row was left uncleaned: {}", self.describe(id));
            } else if !self.promise.left_out.contains(&id) {
                assert!(self.promise.is_in_gap(row), "an event was lost: {}, at {lsn}", self.describe(id));
                missing += 1;
            }
        }
        missing
    }

    fn is_owed(&self, id: usize) -> bool {
        let row = &self.postgres.rows[id];
        let (owed, section) = (&self.promise.tables[row.table], &self.sections[row.table]);
        let by_stream = row.entry.is_some() && row.commit_lsn >= Some(owed.slot_start)
            || owed.first_row.is_some_and(|first| id >= first);
        let by_backfill = owed.is_streaming && section.backfill != Some(Backfill::None) && !row.is_transient;
        row.commit_lsn.is_some() && (by_stream || by_backfill)
    }

    fn describe(&self, id: usize) -> String {
        let Row { table, xid, commit_lsn, entry, .. } = &self.postgres.rows[id];
        format!("row {id} of t{table}, xid {xid}, commit {commit_lsn:?}, publication entry {entry:?}")
    }
}
