//! Places in PostgreSQL's history.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// A byte offset in the write-ahead log, written as PostgreSQL writes it: `16/B374D848`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Lsn(pub u64);

impl Lsn {
    /// The bytes of WAL from `earlier` to here.
    pub fn since(self, earlier: Lsn) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let half = |hex| u32::from_str_radix(hex, 16).ok().map(u64::from);
        let lsn = text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
        lsn.map(Lsn).ok_or("not an LSN")
    }
}

impl TryFrom<String> for Lsn {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> String {
        lsn.to_string()
    }
}

/// An event's place in commit order.
///
/// A row's own LSN cannot serve: it goes backwards between interleaved transactions, and the rows
/// of a COPY share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub commit_lsn: Lsn,
    /// Counts the transaction's inserts and transactional messages from 1, before any filter of ours.
    pub ordinal: u64,
}

impl Position {
    /// Lies after all commits below `lsn`, and before all others.
    pub fn before(lsn: Lsn) -> Self {
        Self { commit_lsn: lsn, ordinal: 0 }
    }
}

/// Fixed width, so that positions sort as text.
impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016X}-{:010}", self.commit_lsn.0, self.ordinal)
    }
}

/// A committed transaction, as its Begin message announces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transaction {
    pub commit_lsn: Lsn,
    pub xid: u32,
    /// Microseconds since 1970.
    pub commit_time: i64,
}

impl Transaction {
    pub fn committed_at(&self) -> jiff::Timestamp {
        jiff::Timestamp::from_microsecond(self.commit_time).unwrap_or_default()
    }
}

/// The transaction that wrote an event, and the event's place in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    #[serde(flatten)]
    pub transaction: Transaction,
    pub ordinal: u64,
}

impl Commit {
    pub fn position(&self) -> Position {
        Position { commit_lsn: self.transaction.commit_lsn, ordinal: self.ordinal }
    }

    /// A mark that lies after all commits below `lsn`, and names no transaction.
    pub fn before(lsn: Lsn) -> Self {
        Self { transaction: Transaction { commit_lsn: lsn, xid: 0, commit_time: 0 }, ordinal: 0 }
    }
}
