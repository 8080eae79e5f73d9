//! The mark: a line in a comment in PostgreSQL, by which a relay claims its slot.
//!
//! It is all that tells a first start from a lost checkpoint, and a standby from another service. Its
//! short form, version 1, only names the relay. The full form also copies the state that seldom
//! changes, so that the guards still work without the checkpoint.

use serde::{Deserialize, Serialize};

use super::{
    checkpoint::{Checkpoint, History, Made, Server},
    state::{Foreign, OutboxState, Phase, State},
};
use crate::{
    Position, RelayName,
    publication::{Membership, Publication},
};

pub const LEAD: &str = "walpost relay ";
const MIDDLE: &str = " keeps a checkpoint in Kafka";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    pub relay: RelayName,
    pub made: Made,
    /// Of two marks for one relay or one slot, the higher counts. A role cannot remove another's.
    pub serial: u64,
    /// `None` in version 1.
    pub summary: Option<Summary>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub history: History,
    /// Tells this database from a copy of it.
    pub database_oid: u32,
    pub publication: Option<Publication>,
    pub outboxes: Vec<MarkedOutbox>,
    pub passed_over: Vec<Foreign>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MarkedOutbox {
    pub id: String,
    pub name: String,
    pub membership: Option<Membership>,
    pub status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Undecided,
    /// Kafka lacks events that the slot does not hold, as in a backfill or with an open gap.
    Incomplete,
    Whole,
    Left,
}

#[derive(Serialize, Deserialize)]
struct Json<S> {
    version: u32,
    serial: u64,
    made: Made,
    #[serde(flatten)]
    summary: S,
}

impl Mark {
    pub fn new(relay: &RelayName, state: &State, database_oid: u32) -> Self {
        let marked = |outbox: &OutboxState| {
            let status = match outbox.phase {
                Phase::Left { .. } => Status::Left,
                _ if state.has_gap(&outbox.id) || outbox.damage.is_some() => Status::Incomplete,
                Phase::Backfilling(_) => Status::Incomplete,
                Phase::Undecided => Status::Undecided,
                Phase::Streaming => Status::Whole,
            };
            MarkedOutbox {
                id: outbox.id.clone(),
                name: outbox.name.clone(),
                membership: outbox.membership.clone(),
                status,
            }
        };
        let mut outboxes: Vec<_> = state.outboxes.iter().map(marked).collect();
        outboxes.sort_by(|a, b| a.id.cmp(&b.id));
        let summary = Summary {
            history: state.checkpoint.history.clone(),
            database_oid,
            publication: state.publication.clone(),
            outboxes,
            passed_over: state.passed_over.keys().cloned().collect(),
        };
        Self { relay: relay.clone(), made: state.checkpoint.made, serial: 0, summary: Some(summary) }
    }

    /// The mark of the same relay with a later state.
    pub fn updated(&self, state: &State) -> Self {
        Self::new(&self.relay, state, self.summary.as_ref().map_or(0, |summary| summary.database_oid))
    }

    /// `None` if the line is no mark.
    pub fn parse(line: &str) -> Option<Self> {
        let (relay, rest) = line.strip_prefix(LEAD)?.split_once(MIDDLE)?;
        let relay = relay.parse().ok()?;
        Some(match rest.strip_prefix(": ") {
            Some(json) => match serde_json::from_str::<Json<Summary>>(json) {
                Ok(json) => Self { relay, made: json.made, serial: json.serial, summary: Some(json.summary) },
                // Someone has edited it. It still says that the relay has run.
                Err(_) => Self { relay, made: Made::default(), serial: 0, summary: None },
            },
            None => {
                let made = Made {
                    slot: rest.contains("slot"),
                    publication: rest.contains("publication"),
                    ..Made::default()
                };
                Self { relay, made, serial: 0, summary: None }
            }
        })
    }

    pub fn line(&self) -> String {
        let json = Json { version: 2, serial: self.serial, made: self.made, summary: &self.summary };
        let json = serde_json::to_string(&json).expect("a mark has only string keys");
        format!("{LEAD}{}{MIDDLE}: {json}", self.relay)
    }

    pub fn short_line(&self) -> String {
        let made = match (self.made.publication, self.made.slot) {
            (true, true) => "; it made this publication and its slot",
            (true, false) => "; it made this publication",
            (false, true) => "; it made its slot",
            (false, false) => "",
        };
        format!("{LEAD}{}{MIDDLE}{made}", self.relay)
    }

    /// The comment without the relay's mark.
    pub fn removed_from(comment: &str, relay: &RelayName) -> String {
        let start = format!("{LEAD}{relay}{MIDDLE}");
        comment.lines().filter(|line| !line.starts_with(&start)).collect::<Vec<_>>().join("\n")
    }
}

impl Summary {
    /// What can be known of a lost state. It has no position.
    pub fn restore(&self, made: Made, server: Server) -> State {
        let restored = |marked: &MarkedOutbox| {
            let mut outbox = OutboxState::new(marked.id.clone(), marked.name.clone());
            outbox.membership.clone_from(&marked.membership);
            outbox.begins = Some(Position::default());
            outbox.owed_from = None;
            outbox.phase = match marked.status {
                Status::Undecided => Phase::Undecided,
                Status::Incomplete | Status::Whole => Phase::Streaming,
                Status::Left => Phase::Left { since: None },
            };
            let doubt = match marked.status {
                Status::Incomplete => Some("had an unfinished backfill or an open gap"),
                Status::Left => Some("was not in the config"),
                Status::Undecided | Status::Whole => None,
            };
            outbox.damage =
                doubt.map(|doubt| format!("the checkpoint was lost while {} {doubt}", marked.name));
            outbox
        };
        let mut state = State::new(Checkpoint { made, ..Checkpoint::new(self.history.clone(), server) });
        state.publication.clone_from(&self.publication);
        state.outboxes = self.outboxes.iter().map(restored).collect();
        state.passed_over = self.passed_over.iter().map(|foreign| (foreign.clone(), None)).collect();
        state
    }
}
