//! A model of the task that takes a snapshot beside the stream, and scans the outboxes in it.

use std::collections::VecDeque;

use walpost_core::{
    Lsn, Snapshot,
    formats::state::{Cursor, Phase, State},
};

use crate::{
    postgres::{Postgres, TABLES},
    world::World,
};

/// The rows of each table that had committed below `lsn`.
pub struct TableSnapshot {
    lsn: Lsn,
    snapshot: Snapshot,
    rows: Vec<Vec<usize>>,
}

pub enum Scanned {
    Snapshot(Lsn, Snapshot),
    Row { outbox: usize, id: usize, sent_before: bool },
    End(usize),
}

pub struct Backfill {
    /// The engine has let the scans begin.
    pub may_begin: bool,
    /// Each outbox to scan, with its table and its phase. Empty once the snapshot is taken.
    jobs: Vec<(usize, usize, Phase)>,
    /// The slot's own, at a first start.
    first_snapshot: Option<TableSnapshot>,
    /// A new snapshot waits for these transactions, and then for so many steps.
    awaited: Vec<u64>,
    delay: u32,
    queue: VecDeque<Scanned>,
}

impl TableSnapshot {
    pub fn take(postgres: &mut Postgres) -> Self {
        Self {
            lsn: postgres.flush(),
            snapshot: postgres.places().1.snapshot,
            rows: (0..TABLES).map(|table| postgres.visible_rows(table)).collect(),
        }
    }
}

impl Backfill {
    pub fn new(state: &State, tables: &[usize], snapshot: Option<TableSnapshot>, world: &mut World) -> Self {
        let outboxes = state.outboxes.iter().zip(tables).enumerate();
        let scanned = outboxes.filter(|(_, (outbox, _))| outbox.needs_scan());
        Self {
            may_begin: false,
            jobs: scanned.map(|(at, (outbox, &table))| (at, table, outbox.phase.clone())).collect(),
            awaited: if snapshot.is_some() { Vec::new() } else { world.postgres.open_xids() },
            first_snapshot: snapshot,
            delay: if world.rng.u8(..4) == 0 { world.rng.u32(..40) } else { 0 },
            queue: VecDeque::new(),
        }
    }

    pub fn next(&mut self, world: &mut World) -> Option<Scanned> {
        if self.jobs.is_empty() {
            return self.queue.pop_front_if(|_| self.may_begin);
        }
        if world.postgres.open_xids().iter().any(|xid| self.awaited.contains(xid)) {
            world.note("a snapshot waits for a transaction");
            return None;
        }
        if self.delay > 0 {
            self.delay -= 1;
            return None;
        }
        let snapshot = self.first_snapshot.take().unwrap_or_else(|| TableSnapshot::take(&mut world.postgres));
        for (outbox, table, phase) in self.jobs.drain(..) {
            let (cleaned, sent) = match phase {
                Phase::Backfilling(progress) => (id_of(progress.cleaned), id_of(progress.sent)),
                _ => (None, None),
            };
            if sent.is_some() {
                world.note("a backfill is resumed");
            }
            let after = if world.sections[table].deletes { cleaned } else { sent };
            let rows = snapshot.rows[table].iter().filter(|&&id| Some(id) > after);
            self.queue.extend(rows.map(|&id| Scanned::Row { outbox, id, sent_before: Some(id) <= sent }));
            self.queue.push_back(Scanned::End(outbox));
        }
        Some(Scanned::Snapshot(snapshot.lsn, snapshot.snapshot.clone()))
    }
}

fn id_of(cursor: Option<Cursor>) -> Option<usize> {
    Some(cursor?[0].as_ref()?.parse().unwrap())
}
