//! The state as records of the compacted checkpoint topic.
//!
//! Each commit ends with a `checkpoint` record. The rest of the state is in entries with keys of their
//! own, which are written when they change. The checkpoint says how many entries there are, so a reader
//! goes backwards until it has them all. To keep that way short, the entries are written again in turn.
//!
//! Only the leader writes those. Anyone closes a gap, with a record `closed:ID` after the gap's entry.
//! So a gap's entry is never written twice.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{checkpoint::Checkpoint, checkpoint_v1::CheckpointV1, state::State};
use crate::Moment;

pub const VERSION: u32 = 2;
pub const CHECKPOINT_KEY: &str = "checkpoint";
/// Each entry is written again within so many commits, unless there are more entries than that.
const REWRITE_WITHIN: usize = 256;

/// A record's key, and its value or a tombstone.
pub type StateRecord = (String, Option<Vec<u8>>);

/// What Kafka holds for a relay.
pub type Stored = Option<Result<State, Unreadable>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// A later release wrote it.
    Version(u32),
    Damaged,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Serialize, Deserialize)]
struct Head<C> {
    /// Counts the commits.
    sequence: usize,
    entries: usize,
    #[serde(flatten)]
    checkpoint: C,
}

#[derive(Serialize, Deserialize)]
struct PassedOver {
    from: Option<Moment>,
}

#[derive(Serialize, Deserialize)]
struct Nothing {}

fn encode(content: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { version: VERSION, content }).expect("the state has only string keys")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Unreadable> {
    serde_json::from_slice(bytes).or(Err(Unreadable::Damaged))
}

fn entries(state: &State) -> BTreeMap<String, Vec<u8>> {
    let publication = state.publication.iter().map(|publication| ("publication".into(), encode(publication)));
    let outboxes = state.outboxes.iter().map(|outbox| (format!("outbox:{}", outbox.id), encode(outbox)));
    let passed_over = state
        .passed_over
        .iter()
        .map(|(foreign, from)| (format!("passed-over:{foreign}"), encode(PassedOver { from: from.clone() })));
    let gaps = state.gaps.iter().map(|gap| (format!("gap:{}", gap.id), encode(gap)));
    publication.chain(outboxes).chain(passed_over).chain(gaps).collect()
}

/// The record that closes a gap.
pub fn close_gap(id: u32) -> StateRecord {
    (format!("closed:{id}"), Some(encode(Nothing {})))
}

/// Whether a record with this key opens or closes a gap.
pub fn is_about_gaps(key: &str) -> bool {
    key.starts_with("gap:") || key.starts_with("closed:")
}

/// Knows what the topic holds, so as to write only what has changed.
#[derive(Clone, Debug, Default)]
pub struct StateWriter {
    sequence: usize,
    entries: BTreeMap<String, Vec<u8>>,
}

impl StateWriter {
    /// Whether the topic holds nothing in this format.
    pub fn is_new(&self) -> bool {
        self.sequence == 0
    }

    /// Whether more than the checkpoint differs from what the topic holds.
    pub fn has_changes(&self, state: &State) -> bool {
        self.entries != entries(state)
    }

    /// The records that store all of `state`.
    pub fn write(&mut self, state: &State) -> Vec<StateRecord> {
        let before = std::mem::replace(&mut self.entries, entries(state));
        let removed =
            before.keys().filter(|key| !self.entries.contains_key(*key)).map(|key| (key.clone(), None));
        let changed = self.entries.iter().filter(|(key, value)| before.get(*key) != Some(value));
        let mut records: Vec<_> =
            removed.chain(changed.map(|(key, value)| (key.clone(), Some(value.clone())))).collect();
        records.extend(self.write_checkpoint(&state.checkpoint));
        records
    }

    /// The records that store a state of which only the checkpoint has changed.
    pub fn write_checkpoint(&mut self, checkpoint: &Checkpoint) -> Vec<StateRecord> {
        self.sequence += 1;
        let head = Head { sequence: self.sequence, entries: self.entries.len(), checkpoint };
        self.entry_to_rewrite().into_iter().chain([(CHECKPOINT_KEY.into(), Some(encode(head)))]).collect()
    }

    /// The records after which the relay has no state.
    pub fn erase(self) -> Vec<StateRecord> {
        self.entries.into_keys().chain([CHECKPOINT_KEY.into()]).map(|key| (key, None)).collect()
    }

    fn entry_to_rewrite(&self) -> Option<StateRecord> {
        let every = REWRITE_WITHIN.checked_div(self.entries.len())?.max(1);
        if !self.sequence.is_multiple_of(every) {
            return None;
        }
        let (key, value) = self.entries.iter().nth(self.sequence / every % self.entries.len())?;
        (!key.starts_with("gap:")).then(|| (key.clone(), Some(value.clone())))
    }
}

/// Puts the state together from the topic's records, newest first.
#[derive(Debug, Default)]
pub struct StateReader {
    /// `None` until the last checkpoint record is reached.
    stored: Option<Stored>,
    missing_entries: usize,
    keys: BTreeSet<String>,
    /// Its entries are those that the state leaves out: the gaps that were closed.
    writer: StateWriter,
}

impl StateReader {
    pub fn is_done(&self) -> bool {
        self.stored.is_some() && self.missing_entries == 0
    }

    pub fn read(&mut self, key: &str, value: Option<&[u8]>) {
        // An entry after the last checkpoint belongs to a commit that is not all there yet.
        let counts = self.stored.is_some() || key == CHECKPOINT_KEY || key.starts_with("closed:");
        if self.is_done() || !counts || !self.keys.insert(key.into()) {
            return;
        }
        if key == CHECKPOINT_KEY {
            self.stored = Some(value.map(|value| self.read_checkpoint(value)));
        } else if let Some(value) = value
            && let Err(why) = self.read_entry(key, value)
        {
            self.stored = Some(Some(Err(why)));
            self.missing_entries = 0;
        }
    }

    /// The state, and the writer that goes on from it.
    pub fn finish(mut self) -> (Stored, StateWriter) {
        match self.stored.flatten() {
            Some(Ok(mut state)) if self.missing_entries == 0 => {
                state.outboxes.sort_by(|a, b| a.id.cmp(&b.id));
                state.gaps.sort_by_key(|gap| gap.id);
                // Version 1 has no sequence, and none of its entries are in the topic yet.
                if !self.writer.is_new() {
                    self.writer.entries.extend(entries(&state));
                }
                (Some(Ok(state)), self.writer)
            }
            Some(Ok(_)) => (Some(Err(Unreadable::Damaged)), StateWriter::default()),
            other => (other, StateWriter::default()),
        }
    }

    fn read_checkpoint(&mut self, value: &[u8]) -> Result<State, Unreadable> {
        match decode::<Versioned<Nothing>>(value)?.version {
            0 => Err(Unreadable::Damaged),
            1 => decode::<CheckpointV1>(value).map(State::from),
            VERSION => {
                let head: Head<Checkpoint> = decode(value)?;
                self.writer.sequence = head.sequence;
                self.missing_entries = head.entries;
                Ok(State::new(head.checkpoint))
            }
            later => Err(Unreadable::Version(later)),
        }
    }

    fn read_entry(&mut self, key: &str, value: &[u8]) -> Result<(), Unreadable> {
        let Some(Some(Ok(state))) = &mut self.stored else { return Ok(()) };
        match key.split_once(':').unwrap_or((key, "")) {
            ("publication", _) => state.publication = Some(decode(value)?),
            ("outbox", _) => state.outboxes.push(decode(value)?),
            ("passed-over", foreign) => {
                let foreign = foreign.parse().or(Err(Unreadable::Damaged))?;
                state.passed_over.insert(foreign, decode::<PassedOver>(value)?.from);
            }
            ("gap", id) if self.keys.contains(&format!("closed:{id}")) => {
                self.writer.entries.insert(key.into(), Vec::new());
            }
            ("gap", _) => state.gaps.push(decode(value)?),
            _ => return Ok(()),
        }
        self.missing_entries -= 1;
        Ok(())
    }
}
