//! The reasons to stop, each with what may be missing and how to go on.

use std::fmt;

use super::Observed;
use crate::{
    Error, Lsn, Transaction,
    checkpoint::{History, Unreadable},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Alarm {
    UnreadableCheckpoint(Unreadable),
    CheckpointGone,
    OtherSource { ours: Box<History>, theirs: Box<History> },
    Forked { timeline: u32, fork: Option<Lsn> },
    Restored { wal_end: Lsn, reached: Lsn },
    OtherHistory { sent: Transaction },
    SlotGone,
    SlotInvalidated,
    SlotAhead { confirmed: Lsn, idle: Lsn },
    PublicationGone { publication: String },
    PublicationWasMissing { publication: String },
    PublicationAltered { publication: String },
    InsertsUnpublished { publication: String },
    TableGone { outbox: String },
    TableReplaced { outbox: String },
    TableUnpublished { outbox: String },
    PartitionsUnpublished { outbox: String },
    Unlogged { tables: String },
    OutboxLeftOut { outbox: String },
}

impl Alarm {
    /// Whether events may be missing from Kafka when the relay goes on from the slot.
    pub fn leaves_gap(&self) -> bool {
        !matches!(self, Self::UnreadableCheckpoint(_) | Self::CheckpointGone)
    }

    /// Whether the checkpoint's LSNs mean nothing on this server.
    pub fn voids_positions(&self) -> bool {
        use Alarm::*;
        !self.leaves_gap()
            || matches!(self, OtherSource { .. } | Forked { .. } | Restored { .. } | OtherHistory { .. })
    }

    pub fn is_about_slot(&self) -> bool {
        matches!(self, Self::SlotGone | Self::SlotInvalidated | Self::SlotAhead { .. })
    }

    /// The error that stops a relay.
    pub fn stop(alarms: &[Alarm], seen: &Observed) -> Error {
        let first = &alarms[0];
        let mut error = Error::halt(first.to_string());
        error.details.extend(alarms[1..].iter().map(Alarm::to_string));
        error
            .detail(alarms.iter().find(|alarm| alarm.leaves_gap()).unwrap_or(first).consequence(seen))
            .help(first.remedy())
    }

    pub fn consequence(&self, seen: &Observed) -> String {
        match self {
            Self::UnreadableCheckpoint(_) | Self::CheckpointGone => {
                "the slot still holds all that it has not confirmed, but the last events sent may come twice, \
                 and earlier ones are missing here if they went to another Kafka cluster"
                    .into()
            }
            Self::OtherSource { .. } => "events that were never read from either database may be missing".into(),
            Self::Forked { .. } | Self::Restored { .. } | Self::OtherHistory { .. } => {
                "Kafka may hold events that this database has lost, and its own may be missing from Kafka".into()
            }
            Self::SlotAhead { confirmed, idle } => format!("events committed from {idle} to {confirmed} may be missing from Kafka"),
            // Nothing is confirmed past the damage, so the slot says where it begins at the earliest.
            _ => match seen.slot.as_ref().and_then(|slot| slot.confirmed) {
                Some(lsn) => format!("events committed after {lsn} may be missing from Kafka"),
                None => "events committed since the relay last ran may be missing from Kafka".into(),
            },
        }
    }

    fn remedy(&self) -> String {
        let accept =
            "run `walpost recover --accept-gap`, then `walpost verify --repair` to send what is missing";
        match self {
            Self::UnreadableCheckpoint(Unreadable::Version(_)) => {
                "run the release that wrote it, or a later one".into()
            }
            Self::UnreadableCheckpoint(_) => "run `walpost recover` to go on from the slot".into(),
            Self::CheckpointGone => {
                "check --kafka; if this is the right cluster, run `walpost recover` to go on from the slot"
                    .into()
            }
            Self::OutboxLeftOut { .. } => {
                "put it back into the config; to give it up, run `walpost recover --accept-gap`".into()
            }
            _ if self.voids_positions() => {
                "if this is a clone or another service, give its relay its own --name; \
                 if it replaces the old database, run `walpost recover`"
                    .into()
            }
            _ => accept.into(),
        }
    }
}

impl fmt::Display for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::UnreadableCheckpoint(Unreadable::Version(version)) => {
                write!(f, "the checkpoint has format version {version}, from a later release of walpost")
            }
            Self::UnreadableCheckpoint(Unreadable::Damaged) => {
                write!(f, "the last record of the checkpoint topic is not a readable checkpoint")
            }
            Self::CheckpointGone => write!(
                f,
                "this relay has run before, but Kafka has no checkpoint: its topic was deleted, or this is another cluster"
            ),
            Self::OtherSource { ours, theirs } => write!(
                f,
                "the checkpoint belongs to slot {} of database {} on system {}, and this is slot {} of database {} on system {}",
                ours.slot, ours.database, ours.system, theirs.slot, theirs.database, theirs.system
            ),
            Self::Forked { timeline, fork: Some(fork) } => {
                write!(
                    f,
                    "this server forked from timeline {timeline} at {fork}, before the last event that was sent"
                )
            }
            Self::Forked { timeline, fork: None } => {
                write!(f, "the checkpoint is on timeline {timeline}, which is not in this server's history")
            }
            Self::Restored { wal_end, reached } => write!(
                f,
                "the WAL ends at {wal_end}, before the checkpoint at {reached}: the database was restored or cloned"
            ),
            Self::OtherHistory { sent } => write!(
                f,
                "transaction {} at {}, which was sent last, is not in this WAL: the database was restored or cloned",
                sent.xid, sent.commit_lsn
            ),
            Self::SlotGone => {
                write!(f, "the replication slot is gone: it was dropped, or lost in a failover or restore")
            }
            Self::SlotInvalidated => {
                write!(f, "PostgreSQL has invalidated the replication slot; see max_slot_wal_keep_size")
            }
            Self::SlotAhead { confirmed, idle } => write!(
                f,
                "the slot is at {confirmed}, ahead of the checkpoint at {idle}: it was recreated, advanced or read by another client"
            ),
            Self::PublicationGone { publication } => {
                write!(f, "publication {publication} was dropped or replaced")
            }
            Self::PublicationWasMissing { publication } => write!(
                f,
                "publication {publication} did not exist for part of the WAL that the slot holds: it was dropped, or made after the slot"
            ),
            Self::PublicationAltered { publication } => write!(
                f,
                "publication {publication} was altered and looks as before, so it may have left out inserts for a while"
            ),
            Self::InsertsUnpublished { publication } => {
                write!(f, "publication {publication} no longer publishes inserts")
            }
            Self::TableGone { outbox } => write!(f, "table {outbox} was dropped or renamed"),
            Self::TableReplaced { outbox } => {
                write!(f, "table {outbox} was recreated, or swapped for another by a rename")
            }
            Self::TableUnpublished { outbox } => {
                write!(
                    f,
                    "table {outbox} was taken out of the publication, or its row filter or column list changed"
                )
            }
            Self::PartitionsUnpublished { outbox } => {
                write!(f, "the publication no longer has publish_via_partition_root, which {outbox} needs")
            }
            Self::Unlogged { tables } => write!(f, "{tables} is unlogged, so its rows never reach the WAL"),
            Self::OutboxLeftOut { outbox } => {
                write!(f, "outbox {outbox} is in the checkpoint but not in the config")
            }
        }
    }
}
