//! The checkpoint: the part of a relay's state that each commit stores. Its size does not depend on
//! the number of outboxes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Commit, Lsn, Moment, RelayName, SlotName};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub history: History,
    /// The running server that the writer was connected to.
    pub server: Server,
    /// A first start is under way: the publication and the slot may not exist yet.
    pub starting: bool,
    /// The last event that Kafka has.
    pub sent: Option<Commit>,
    /// How far the stream was read. The slot is never confirmed past it.
    pub idle: Lsn,
    /// The furthest that the slot has stood at a session's start. A crash can rewind the slot, and an
    /// event that then comes again from below here is cleaned up already, or was never sent.
    pub resumed_from: Lsn,
    /// No row that was sent has an `xmin` from here on, unless a savepoint gave it one.
    pub sent_below: u64,
    /// Some of the transactions that were sent in full since `whole`: the first and last id of each run.
    pub sent_runs: Vec<(u64, u64)>,
    /// The last moment whose transactions were all delivered, which is where a gap would begin.
    pub whole: Option<Moment>,
    /// All that was committed before this time is in Kafka. It is for people, and decides nothing.
    pub delivered_until: Option<Timestamp>,
    /// The host and the process that wrote this, for people too.
    pub writer: String,
    pub made: Made,
    /// The WAL below this LSN lies in a gap, and is skipped if PostgreSQL cannot decode it.
    pub undecodable_until: Option<Lsn>,
    /// The relay has moved from this slot, and has yet to drop it.
    pub former_slot: Option<SlotName>,
    /// The relay has had this name, and has yet to remove its mark.
    pub former_name: Option<RelayName>,
    /// The id of the last gap.
    pub last_gap: u32,
    /// The gaps up to this id have the bounds of another history.
    pub last_foreign_gap: u32,
    /// The offset of the first receipt that may name rows whose clean-up must be tried again.
    pub retry_from: i64,
    /// How many such rows there are. It is for people.
    pub uncleaned: u64,
    /// The last transaction that version 1 sent, and so wrote receipts without hashes for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_unhashed: Option<u32>,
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
    pub fn same_database(&self, other: &Self) -> bool {
        self.system == other.system && self.database == other.database
    }

    /// Whether both are of one slot in one database, on whatever timeline.
    pub fn same_source(&self, other: &Self) -> bool {
        self.same_database(other) && self.slot == other.slot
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

/// What walpost created, and so may remove.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Made {
    pub slot: bool,
    pub publication: bool,
    pub checkpoint_topic: bool,
    pub dead_letter_topic: bool,
    pub receipt_topic: bool,
}

impl Checkpoint {
    pub fn new(history: History, server: Server) -> Self {
        Self {
            history,
            server,
            starting: false,
            sent: None,
            idle: Lsn::default(),
            resumed_from: Lsn::default(),
            sent_below: 0,
            sent_runs: Vec::new(),
            whole: None,
            delivered_until: None,
            writer: String::new(),
            made: Made::default(),
            undecodable_until: None,
            former_slot: None,
            former_name: None,
            last_gap: 0,
            last_foreign_gap: 0,
            retry_from: 0,
            uncleaned: 0,
            last_unhashed: None,
        }
    }
}
