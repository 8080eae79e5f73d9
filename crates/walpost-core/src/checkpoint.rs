//! The checkpoint: all that a relay remembers, as one JSON record in Kafka.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Commit, Lsn, SlotName,
    ledger::ReadThrough,
    outbox::Backfill,
    publication::{Membership, Publication},
};

pub const VERSION: u32 = 1;

/// A record of the checkpoint topic: its key, and its value or a tombstone.
pub type StateRecord = (String, Option<Vec<u8>>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    version: u32,
    pub history: History,
    /// The running server that the writer was connected to.
    pub server: Server,
    /// A first start is under way: the publication and the slot may not exist yet.
    pub starting: bool,
    /// The last event that Kafka has.
    pub sent: Option<Commit>,
    /// The highest LSN that may be confirmed.
    pub idle: Lsn,
    /// All that was committed before this time is in Kafka. It is for people, and decides nothing.
    pub delivered_until: Option<Timestamp>,
    /// The host and the process that wrote this, for people too.
    pub writer: String,
    pub publication: Option<Publication>,
    pub outboxes: Vec<OutboxState>,
    pub made: Made,
    /// A person has accepted that events from below this LSN may be missing.
    pub gap: Option<Lsn>,
}

/// LSNs can be compared only within one history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub system: String,
    pub timeline: u32,
    pub database: String,
    pub slot: SlotName,
}

impl History {
    /// Whether both are of one slot in one database, on whatever timeline.
    pub fn same_source(&self, other: &Self) -> bool {
        (&self.system, &self.database, &self.slot) == (&other.system, &other.database, &other.slot)
    }
}

/// Tells a server from its clone, which has the same history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Server {
    /// When the postmaster started.
    pub started: String,
    /// As `server_version_num`.
    pub version: u32,
}

impl Server {
    pub fn major(&self) -> u32 {
        self.version / 10_000
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutboxState {
    /// The table's name, or `message:PREFIX`.
    pub name: String,
    pub membership: Option<Membership>,
    /// The stream owns the commits from here on. `None` until the outbox has its first snapshot.
    pub since: Option<Lsn>,
    /// What to do with the rows from before `since`; `None` if the user has not said.
    pub backfill: Option<Backfill>,
    /// `None` once those rows are dealt with.
    pub progress: Option<BackfillProgress>,
    /// `delete_after` has dealt with its receipts below this offset.
    pub swept: i64,
}

impl OutboxState {
    /// Ends a backfill that is to send nothing.
    pub fn skip_unwanted_backfill(&mut self) {
        self.progress.take_if(|_| self.backfill == Some(Backfill::None));
    }
}

/// Cursors hold the text of the columns in `order`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackfillProgress {
    pub order: Vec<String>,
    pub sent: Option<Vec<Option<String>>>,
    pub cleaned: Option<Vec<Option<String>>>,
}

/// What walpost created, and so may remove.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Made {
    pub slot: bool,
    pub publication: bool,
    pub checkpoint_topic: bool,
    pub dead_letter_topic: bool,
    pub receipt_topic: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// A later release wrote it.
    Version(u32),
    Damaged,
}

impl Checkpoint {
    pub fn new(history: History, server: Server) -> Self {
        Self {
            version: VERSION,
            history,
            server,
            starting: false,
            sent: None,
            idle: Lsn::default(),
            delivered_until: None,
            writer: String::new(),
            publication: None,
            outboxes: Vec::new(),
            made: Made::default(),
            gap: None,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a checkpoint has only string keys")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        match serde_json::from_slice(bytes) {
            Ok(Versioned { version: VERSION }) => serde_json::from_slice(bytes).or(Err(Unreadable::Damaged)),
            Ok(Versioned { version }) if version > VERSION => Err(Unreadable::Version(version)),
            _ => Err(Unreadable::Damaged),
        }
    }

    /// Records the stream's progress. `idle` never goes back, though a crash can rewind the slot.
    pub fn advance(&mut self, sent: Option<Commit>, read: ReadThrough) {
        self.sent = sent;
        self.idle = self.idle.max(read.lsn());
    }

    pub fn outbox(&self, name: &str) -> Option<&OutboxState> {
        self.outboxes.iter().find(|outbox| outbox.name == name)
    }
}
