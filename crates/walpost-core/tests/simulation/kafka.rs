//! A model of Kafka, and of one session's writer to it.

use std::collections::{HashSet, VecDeque};

use walpost_core::{
    Error, Position, Result,
    engine::confirm::{Acknowledged, Batch, Batches, Committed},
    formats::log::{StateReader, StateRecord, StateWriter, Stored},
};

use crate::world::World;

pub const PARTITIONS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub row: usize,
    /// `None` if it comes from a scan.
    pub position: Option<Position>,
}

#[derive(Default)]
pub struct Kafka {
    /// The committed records of the checkpoint topic.
    pub checkpoints: Vec<StateRecord>,
    pub epoch: u32,
    uncommitted: Vec<Record>,
}

impl Kafka {
    /// Aborts the open transaction, and refuses all earlier writers from now on.
    pub fn fence(&mut self) {
        self.epoch += 1;
        self.uncommitted.clear();
    }

    /// Keeps each key's last record.
    pub fn compact(&mut self) {
        let mut keys = HashSet::new();
        self.checkpoints.reverse();
        self.checkpoints.retain(|(key, value)| keys.insert(key.clone()) && value.is_some());
        self.checkpoints.reverse();
    }

    pub fn read(&self) -> (Stored, StateWriter) {
        let mut reader = StateReader::default();
        for (key, value) in self.checkpoints.iter().rev() {
            reader.read(key, value.as_deref());
            if reader.is_done() {
                break;
            }
        }
        reader.finish()
    }
}

#[derive(Default)]
pub struct Sink {
    pub epoch: u32,
    pub stored: Option<Committed>,
    /// The rows that have a receipt for another try at their clean-up, in the open and the sealed batch.
    pub retries: Vec<usize>,
    sealed_retries: Vec<usize>,
    batches: Batches,
    in_flight: [VecDeque<(Record, Batch)>; PARTITIONS],
    /// The sealed batch's state, and whether more than its checkpoint has changed.
    state: (Vec<StateRecord>, bool),
    committing: Option<Acknowledged>,
}

impl Sink {
    pub fn new(epoch: u32) -> Self {
        Self { epoch, ..Self::default() }
    }

    pub fn send(&mut self, record: Record, world: &mut World) -> Result<()> {
        // One producer has one transaction at a time.
        while world.exactly_once && self.batches.is_sealed() {
            self.progress(world)?;
        }
        self.in_flight[record.row % PARTITIONS].push_back((record, self.batches.admit()));
        Ok(())
    }

    pub fn seal(&mut self, records: Vec<StateRecord>, entries_changed: bool) {
        self.state = (records, entries_changed);
        self.sealed_retries = std::mem::take(&mut self.retries);
        self.batches.seal();
    }

    /// A partition takes a record, or the commit makes a step.
    pub fn progress(&mut self, world: &mut World) -> Result<()> {
        if world.rng.u8(..3) > 0 {
            return self.acknowledge(world);
        }
        match self.committing.take() {
            Some(acknowledged) => {
                assert!(self.batches.acknowledged().is_none(), "a batch would be committed twice");
                self.commit(acknowledged, world)?;
            }
            None => self.committing = self.batches.acknowledged(),
        }
        Ok(())
    }

    fn acknowledge(&mut self, world: &mut World) -> Result<()> {
        let partition = world.rng.usize(..PARTITIONS);
        let Some((record, batch)) = self.in_flight[partition].pop_front() else { return Ok(()) };
        if world.exactly_once {
            self.require_unfenced(world)?;
            world.kafka.uncommitted.push(record);
        } else {
            if self.epoch != world.kafka.epoch {
                world.note("a zombie's record arrives");
            }
            world.deliver(record);
        }
        self.batches.acknowledge(batch, 1);
        Ok(())
    }

    fn commit(&mut self, acknowledged: Acknowledged, world: &mut World) -> Result<()> {
        self.require_unfenced(world)?;
        world.may_fail(100, "a commit's request is lost")?;
        for record in std::mem::take(&mut world.kafka.uncommitted) {
            world.deliver(record);
        }
        // A stored receipt is as good as the clean-up.
        self.sealed_retries.drain(..).for_each(|id| world.clean(id));
        let (records, entries_changed) = std::mem::take(&mut self.state);
        if entries_changed {
            world.store(records);
        } else {
            world.kafka.checkpoints.extend(records);
        }
        world.may_fail(100, "a commit's reply is lost")?;
        self.stored = Some(self.batches.stored(acknowledged));
        Ok(())
    }

    fn require_unfenced(&self, world: &mut World) -> Result<()> {
        if self.epoch == world.kafka.epoch {
            return Ok(());
        }
        world.note("a zombie is fenced");
        Err(Error::transient("fenced"))
    }
}
