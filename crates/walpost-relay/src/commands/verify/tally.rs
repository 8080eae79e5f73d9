//! Matches rows with records in 16 bytes a row.

use std::hash::{BuildHasher, Hash};

use walpost_core::{Record, mapping::Unrepeatable};
use walpost_kafka::reader::{self, BorrowedMessage, Message};

use crate::pipeline::{LATE, Late};

const DIFFERENT: u32 = 1;
const REPLAYED: u32 = 2;
const FLAGS: u32 = DIFFERENT | REPLAYED;

pub struct Tally {
    entries: Vec<Entry>,
    unrepeatable: Unrepeatable,
}

#[derive(Clone, Copy)]
struct Entry {
    /// Which event it is: its topic and its id header or, without one, its key and value.
    identity: u64,
    /// A hash of all that it holds, with [`FLAGS`] in the lowest bits.
    content: u32,
    /// The rows like this, less the records found for them.
    owed: i32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Present,
    Absent,
    Doubled,
    Different,
}

impl Entry {
    fn key(&self) -> (u64, u32) {
        (self.identity, self.content & !FLAGS)
    }
}

impl Tally {
    pub fn new(unrepeatable: Unrepeatable) -> Self {
        Self { entries: Vec::new(), unrepeatable }
    }

    pub fn expect(&mut self, record: &Record) {
        self.entries.push(self.of_record(record));
    }

    /// Call it after the last [`Self::expect`].
    pub fn close(&mut self) {
        self.entries.sort_unstable_by_key(Entry::key);
        self.entries.dedup_by(|later, first| (later.key() == first.key()).then(|| first.owed += 1).is_some());
    }

    pub fn found(&mut self, message: &BorrowedMessage) {
        let seen = self.entry(message.topic(), message.key(), message.payload(), reader::headers(message));
        let (at, differs) = match self.entries.binary_search_by_key(&seen.key(), Entry::key) {
            Ok(at) => (Some(at), false),
            Err(next) => {
                let same =
                    |at: &usize| self.entries.get(*at).is_some_and(|entry| entry.identity == seen.identity);
                ([next, next.wrapping_sub(1)].into_iter().find(same), true)
            }
        };
        let Some(entry) = at.map(|at| &mut self.entries[at]) else { return };
        if reader::header(message, LATE) == Some(Late::Replay.name().as_bytes()) {
            // A replay is a second copy on purpose.
            entry.content |= if differs { 0 } else { REPLAYED };
        } else {
            entry.owed -= 1;
            entry.content |= if differs { DIFFERENT } else { 0 };
        }
    }

    pub fn all_present(&self) -> bool {
        self.entries.iter().all(|entry| entry.owed == 0 && entry.content & DIFFERENT == 0)
    }

    /// Judges a row that was expected. Of rows that are alike, as many are absent as are owed.
    pub fn judge(&mut self, record: &Record) -> Standing {
        let Ok(at) = self.entries.binary_search_by_key(&self.of_record(record).key(), Entry::key) else {
            return Standing::Present;
        };
        let entry = &mut self.entries[at];
        let standing = match entry.owed {
            ..=-1 => Standing::Doubled,
            1.. if entry.content & REPLAYED == 0 => Standing::Absent,
            _ if entry.content & DIFFERENT != 0 => Standing::Different,
            _ => Standing::Present,
        };
        entry.owed = (entry.owed - 1).max(0);
        standing
    }

    fn of_record(&self, record: &Record) -> Entry {
        self.entry(&record.topic, record.key.get(), record.value.get(), record.headers.iter())
    }

    fn entry<'a>(
        &self,
        topic: &str,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl Iterator<Item = (&'a str, Option<&'a [u8]>)>,
    ) -> Entry {
        let unrepeatable = &self.unrepeatable;
        let mut content = hash((key.filter(|_| !unrepeatable.key), value.filter(|_| !unrepeatable.value)));
        let (body, mut id) = (content, None);
        for (name, value) in headers
            .filter(|(name, _)| *name != LATE && unrepeatable.headers.iter().all(|skipped| skipped != name))
        {
            // A sum, since the order of headers means nothing.
            content = content.wrapping_add(hash((name, value)));
            id = id.or(value.filter(|_| matches!(name, "id" | "ce_id")));
        }
        let identity = id.map_or_else(|| hash((topic, body)), |id| hash((topic, id)));
        Entry { identity, content: content as u32 & !FLAGS, owed: 1 }
    }
}

fn hash(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}
