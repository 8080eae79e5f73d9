//! Matches rows with their records or receipts, in 16 bytes a row.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use walpost_core::{Record, Result, evidence::Found, mapping::Unrepeatable};
use walpost_kafka::{
    Cluster,
    reader::{self, BorrowedMessage, Message, OffsetRange},
};

use crate::pipeline::{LATE, Late};

const ENTRIES_PER_BUCKET: usize = 8;
const DIFFERENT: u32 = 1;
const REPLAYED: u32 = 2;
const FLAGS: u32 = DIFFERENT | REPLAYED;

/// Hashes of one row or record.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Print {
    /// Which event it is.
    identity: u64,
    /// All that it holds.
    content: u32,
}

/// First it is told what to expect, then what was found, and then it is asked about each row.
#[derive(Default)]
pub struct Tally {
    entries: Vec<Entry>,
    /// Where each bucket begins in the sorted entries, and the last one ends. A search through all of
    /// them would miss the cache at each step.
    buckets: Vec<u32>,
}

struct Entry {
    identity: u64,
    /// With [`FLAGS`] in the lowest bits.
    content: u32,
    /// The rows like this, less the copies found for them.
    owed: i32,
}

impl Print {
    pub fn new(identity: impl Hash, content: impl Hash) -> Self {
        Self { identity: hash(identity), content: hash(content) as u32 & !FLAGS }
    }
}

impl Entry {
    fn print(&self) -> Print {
        Print { identity: self.identity, content: self.content & !FLAGS }
    }
}

impl Tally {
    pub fn expect(&mut self, Print { identity, content }: Print) {
        self.entries.push(Entry { identity, content, owed: 1 });
    }

    /// Call it after the last [`Self::expect`].
    pub fn close(&mut self) {
        self.entries.sort_unstable_by_key(Entry::print);
        self.entries
            .dedup_by(|later, first| (later.print() == first.print()).then(|| first.owed += 1).is_some());
        let count = self.entries.len() / ENTRIES_PER_BUCKET + 1;
        for (at, entry) in self.entries.iter().enumerate() {
            self.buckets.resize(bucket_of(entry.identity, count) + 1, at as u32);
        }
        self.buckets.resize(count + 1, self.entries.len() as u32);
    }

    /// `is_replay` says that it is a second copy on purpose.
    pub fn found(&mut self, print: Print, is_replay: bool) {
        let namesakes = self.with_identity(print.identity);
        match namesakes.binary_search_by_key(&print, Entry::print) {
            Ok(at) if is_replay => namesakes[at].content |= REPLAYED,
            Ok(at) => namesakes[at].owed -= 1,
            Err(_) if is_replay => {}
            Err(_) => namesakes.iter_mut().for_each(|entry| entry.content |= DIFFERENT),
        }
    }

    pub fn has_each_once(&self) -> bool {
        self.entries.iter().all(|entry| entry.owed == 0)
    }

    /// Ask once for each row that was expected. Of rows that are alike, as many lack a copy as are owed.
    pub fn take(&mut self, print: Print) -> Found {
        let namesakes = self.with_identity(print.identity);
        let Ok(at) = namesakes.binary_search_by_key(&print, Entry::print) else { return Found::Nothing };
        let entry = &mut namesakes[at];
        let found = match entry.owed {
            ..=-1 => Found::Doubled,
            0 => Found::Once,
            _ if entry.content & REPLAYED != 0 => Found::Once,
            _ if entry.content & DIFFERENT != 0 => Found::Different,
            _ => Found::Nothing,
        };
        entry.owed = (entry.owed - 1).max(0);
        found
    }

    fn with_identity(&mut self, identity: u64) -> &mut [Entry] {
        let at = bucket_of(identity, self.buckets.len() - 1);
        let bucket = &mut self.entries[self.buckets[at] as usize..self.buckets[at + 1] as usize];
        let start = bucket.partition_point(|entry| entry.identity < identity);
        let end = bucket.partition_point(|entry| entry.identity <= identity);
        &mut bucket[start..end]
    }
}

/// Keeps the order of the identities, which are evenly spread.
fn bucket_of(identity: u64, buckets: usize) -> usize {
    ((u128::from(identity) * buckets as u128) >> 64) as usize
}

/// A tally of records. An event is known by its topic and its id header or, without one, its key and value.
pub struct RecordTally {
    pub tally: Tally,
    unrepeatable: Unrepeatable,
    /// The expected records' topics, and whether each has never dropped a record.
    topics: HashMap<String, bool>,
}

impl RecordTally {
    pub fn new(unrepeatable: Unrepeatable) -> Self {
        Self { tally: Tally::default(), unrepeatable, topics: HashMap::default() }
    }

    pub fn expect(&mut self, record: &Record) {
        self.tally.expect(self.of_record(record));
        if !self.topics.contains_key(&record.topic) {
            self.topics.insert(record.topic.clone(), true);
        }
    }

    /// Call it after the last [`Self::expect`].
    pub async fn read_topics(mut self, cluster: &Cluster) -> Result<Self> {
        self.tally.close();
        for topic in Vec::from_iter(self.topics.keys().cloned()) {
            let Some(partitions) = cluster.partitions(&topic).await? else { continue };
            let mut ranges = Vec::new();
            for partition in 0..partitions {
                ranges.push(OffsetRange { partition, offsets: cluster.extent(&topic, partition).await? });
            }
            self = cluster.fold(&topic, ranges, self, Self::found).await?;
            // Asked afterwards, since records can expire while they are read. A key's partition is no
            // evidence, since the topic may have grown.
            let mut is_whole = cluster.rules(&topic).await?.is_some_and(|rules| !rules.compacted);
            for partition in 0..partitions {
                is_whole = is_whole && cluster.extent(&topic, partition).await?.start == 0;
            }
            self.topics.insert(topic, is_whole);
        }
        Ok(self)
    }

    /// As [`Tally::take`].
    pub fn take(&mut self, record: &Record) -> Found {
        self.tally.take(self.of_record(record))
    }

    pub fn is_whole(&self, topic: &str) -> bool {
        self.topics.get(topic) == Some(&true)
    }

    pub fn has_id(&self, record: &Record) -> bool {
        record.headers.iter().any(|(name, value)| self.is_compared(name) && is_id(name) && value.is_some())
    }

    fn found(&mut self, message: &BorrowedMessage) {
        let print = self.print(message.topic(), message.key(), message.payload(), reader::headers(message));
        self.tally.found(print, reader::header(message, LATE) == Some(Late::Replay.name().as_bytes()));
    }

    fn of_record(&self, record: &Record) -> Print {
        self.print(&record.topic, record.key.get(), record.value.get(), record.headers.iter())
    }

    fn is_compared(&self, header: &str) -> bool {
        header != LATE && self.unrepeatable.headers.iter().all(|skipped| skipped != header)
    }

    fn print<'a>(
        &self,
        topic: &str,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl Iterator<Item = (&'a str, Option<&'a [u8]>)>,
    ) -> Print {
        let body = hash((key.filter(|_| !self.unrepeatable.key), value.filter(|_| !self.unrepeatable.value)));
        let (mut content, mut id) = (body, None);
        for (name, value) in headers.filter(|(name, _)| self.is_compared(name)) {
            // A sum, since the order of headers means nothing.
            content = content.wrapping_add(hash((name, value)));
            id = id.or(value.filter(|_| is_id(name)));
        }
        match id {
            Some(id) => Print::new((topic, id), content),
            None => Print::new((topic, body), content),
        }
    }
}

fn is_id(header: &str) -> bool {
    matches!(header, "id" | "ce_id")
}

pub fn hash(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}
