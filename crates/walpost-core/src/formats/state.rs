//! All that a relay remembers: its checkpoint, its outboxes, what it has passed over, and its gaps.

use std::{collections::BTreeMap, fmt, str::FromStr, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use crate::{
    Commit, Lsn, Moment, Position,
    outbox::Backfill,
    publication::{Membership, Publication},
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct State {
    #[serde(flatten)]
    pub checkpoint: Checkpoint,
    pub publication: Option<Publication>,
    /// In a session, those of the config come first, in its order.
    pub outboxes: Vec<OutboxState>,
    /// What the stream brought for no outbox, each with a moment before the first such event.
    #[serde(skip)]
    pub passed_over: BTreeMap<Foreign, Option<Moment>>,
    /// The state comes from version 1, which did not note that.
    #[serde(skip)]
    pub lacks_passed_over: bool,
    /// Those that are open.
    #[serde(skip)]
    pub gaps: Vec<Gap>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutboxState {
    /// Its first name. It stays through renames, and dead letters and receipts go by it.
    pub id: String,
    /// What the config calls it: the table's name, or `message:PREFIX`.
    pub name: String,
    /// `None` for logical messages, and until the outbox has begun.
    pub membership: Option<Membership>,
    pub phase: Phase,
    /// The stream's events up to here are neither sent nor cleaned up. `None` until the outbox has begun.
    pub begins: Option<Position>,
    /// Set while events of this outbox wait in the slot, and the checkpoint moves on without them.
    pub held: Option<Held>,
    /// A hash of the settings that say which rows are events; `None` if they are not known.
    pub selection: Option<u64>,
    /// Rows with an earlier `xmin` may have been left out on purpose, or sent to another Kafka. `None`
    /// until a start has fixed it.
    pub owed_from: Option<u64>,
    /// A hash of the settings that make a row's record; `None` if they are not known.
    pub mapping: Option<u64>,
    /// Rows with an earlier `xmin` may have been sent with another mapping. `None` as above.
    pub mapped_from: Option<u64>,
    /// The column that clean-up marks.
    pub mark: Option<String>,
    /// Receipts without hashes no longer count, since a gap can hide the reuse of a key.
    pub had_gap: bool,
    /// `delete_after` has dealt with its receipts below this offset.
    pub swept: i64,
    /// A possible loss that a relay has seen. It halts each start until it is accepted as a gap.
    pub damage: Option<String>,
}

/// The stream owns all that the slot holds for an outbox, and a backfill owns the rest of its rows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// No backfill was chosen, so it may stream only if the slot holds all its rows.
    Undecided,
    Backfilling(BackfillProgress),
    Streaming,
    /// It is no longer in the config. Its gap reaches up to `since`.
    Left {
        since: Option<Moment>,
    },
}

/// The text of the columns that a scan is ordered by, in one row.
pub type Cursor = Vec<Option<String>>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackfillProgress {
    /// `All` or `Pending`.
    pub rows: Backfill,
    /// The names of the cursors' columns.
    pub order: Vec<String>,
    pub sent: Option<Cursor>,
    pub cleaned: Option<Cursor>,
    /// The `xmin` of its first snapshot. A row that was written since may have changed its place.
    pub began: Option<u64>,
}

/// An outbox's own position, behind the checkpoint's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    /// Its events after this one are not sent.
    pub after: Position,
    /// Stands in for the checkpoint's `whole`.
    pub whole: Option<Moment>,
}

/// A source of events that is no outbox.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Foreign {
    Table(u32),
    /// The prefix of logical messages, less any JSON object that follows it.
    Prefix(String),
    /// More prefixes than are remembered one by one.
    OtherPrefixes,
}

/// Events of one outbox that may be missing from Kafka: those of the transactions that `until` shows
/// and `from` does not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub id: u32,
    /// The outbox's name when the gap was accepted.
    pub outbox: String,
    pub outbox_id: String,
    /// The OID of the table that has its rows.
    pub table: Option<u32>,
    pub cause: String,
    pub accepted_at: Timestamp,
    /// `None` if any earlier event may be missing.
    pub from: Option<Moment>,
    pub until: Moment,
    /// Rows with an earlier `xmin` may have been sent before the gap, although they lie in it. `None`
    /// if any may have been.
    pub sent_below: Option<u64>,
    /// As in the checkpoint: transactions that are known to be among those.
    pub sent_runs: Vec<(u64, u64)>,
    /// The column that clean-up had been marking.
    pub mark: Option<String>,
}

impl State {
    pub fn new(checkpoint: Checkpoint) -> Self {
        Self {
            checkpoint,
            publication: None,
            outboxes: Vec::new(),
            passed_over: BTreeMap::new(),
            lacks_passed_over: false,
            gaps: Vec::new(),
        }
    }

    /// The position up to which the outbox's events were dealt with.
    pub fn position_of(&self, outbox: &OutboxState) -> Position {
        match &outbox.held {
            Some(held) => held.after,
            None => self.checkpoint.sent.as_ref().map(Commit::position).unwrap_or_default(),
        }
    }

    /// The last moment up to which the stream has delivered all of the outbox's events.
    pub fn whole_of<'a>(&'a self, outbox: &'a OutboxState) -> Option<&'a Moment> {
        match (&outbox.phase, &outbox.held) {
            (Phase::Left { since }, _) => since.as_ref(),
            (_, Some(held)) => held.whole.as_ref(),
            (_, None) => self.checkpoint.whole.as_ref(),
        }
    }

    /// Where the first transaction commits that has a held event.
    pub fn first_held(&self) -> Option<Lsn> {
        self.outboxes.iter().filter_map(|outbox| Some(outbox.held.as_ref()?.after.commit_lsn)).min()
    }

    pub fn has_gap(&self, outbox_id: &str) -> bool {
        self.gaps.iter().any(|gap| gap.outbox_id == outbox_id)
    }

    /// The tables that outboxes are known to be.
    pub fn tables(&self) -> Vec<u32> {
        self.outboxes.iter().filter_map(OutboxState::table).collect()
    }
}

impl OutboxState {
    pub fn new(id: String, name: String) -> Self {
        Self {
            id,
            name,
            membership: None,
            phase: Phase::Undecided,
            begins: None,
            held: None,
            selection: None,
            owed_from: Some(0),
            mapping: None,
            mapped_from: Some(0),
            mark: None,
            had_gap: false,
            swept: 0,
            damage: None,
        }
    }

    /// The OID of its table.
    pub fn table(&self) -> Option<u32> {
        self.membership.as_ref().map(|membership| membership.table)
    }

    pub fn has_left(&self) -> bool {
        matches!(self.phase, Phase::Left { .. })
    }

    /// Whether its old rows have yet to be looked at or sent.
    pub fn needs_scan(&self) -> bool {
        matches!(self.phase, Phase::Undecided | Phase::Backfilling(_))
    }

    /// Has an outbox that has left stream again. Its events up to `position` were passed over.
    pub fn bring_back(&mut self, position: Position) {
        self.phase = Phase::Streaming;
        self.begins = Some(position);
    }

    /// Leaves the rows that a backfill has sent and not cleaned up, once a scan can no longer tell them.
    pub fn forget_uncleaned(&mut self) {
        if let Phase::Backfilling(progress) = &mut self.phase {
            progress.cleaned.clone_from(&progress.sent);
        }
    }
}

impl Gap {
    /// Its bounds for people, in whole seconds that cover them.
    pub fn period(&self) -> String {
        let until = self.until.time + Duration::from_secs(1);
        match &self.from {
            Some(from) => format!("from {:.0} to {until:.0}", from.time),
            None => format!("up to {until:.0}"),
        }
    }
}

impl BackfillProgress {
    pub fn new(rows: Backfill) -> Self {
        Self { rows, order: Vec::new(), sent: None, cleaned: None, began: None }
    }
}

impl fmt::Display for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Table(oid) => write!(f, "table:{oid}"),
            Self::Prefix(prefix) => write!(f, "prefix:{prefix}"),
            Self::OtherPrefixes => f.write_str("other-prefixes"),
        }
    }
}

impl FromStr for Foreign {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            Some(("table", oid)) => oid.parse().map(Self::Table).map_err(|error| format!("{error}")),
            Some(("prefix", prefix)) => Ok(Self::Prefix(prefix.into())),
            None if text == "other-prefixes" => Ok(Self::OtherPrefixes),
            _ => Err("neither a table nor a prefix".into()),
        }
    }
}

crate::names::textual!(Foreign);
