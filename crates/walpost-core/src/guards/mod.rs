//! Decides how a relay starts, by holding its checkpoint against what the server shows.

mod alarm;

pub use alarm::Alarm;
use serde::{Deserialize, Serialize};

use crate::{
    Lsn,
    checkpoint::{Checkpoint, History, Made, Server, Unreadable},
    publication::{Membership, Publication},
};

/// What the server shows.
#[derive(Clone, Debug)]
pub struct Observed {
    pub history: History,
    pub server: Server,
    pub wal_end: Lsn,
    /// By the server's clock.
    pub now: jiff::Timestamp,
    /// Each earlier timeline, and where this history left it.
    pub forks: Vec<(u32, Lsn)>,
    pub slot: Option<Slot>,
    pub publication: Option<Publication>,
    /// This relay's line in the publication's comment.
    pub mark: Option<Made>,
    /// The outboxes of the config.
    pub outboxes: Vec<ObservedOutbox>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slot {
    /// `None` while the slot is being created.
    pub confirmed: Option<Lsn>,
    pub restart: Option<Lsn>,
    pub invalidated: bool,
    pub active_pid: Option<i32>,
    pub plugin: Option<String>,
    pub database: Option<String>,
    pub failover: bool,
    /// The bytes of WAL that may still be written before the slot is invalidated.
    pub headroom: Option<i64>,
    pub catalog_xmin: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct ObservedOutbox {
    pub name: String,
    /// `None` for logical messages, and for a table that is missing.
    pub membership: Option<Membership>,
    pub partitioned: bool,
    /// The table or its partitions that write no WAL.
    pub unlogged: Vec<String>,
}

/// What Kafka holds.
pub type Stored = Option<Result<Checkpoint, Unreadable>>;

#[derive(Debug, PartialEq, Eq)]
pub enum Start {
    /// There is no checkpoint and no slot.
    First,
    /// There is no checkpoint, and the slot has confirmed this LSN.
    Adopt(Lsn),
    /// The checkpoint, brought onto the server's timeline.
    Resume(Box<Checkpoint>),
}

pub fn decide(stored: &Stored, seen: &Observed) -> Result<Start, Vec<Alarm>> {
    let checkpoint = match (stored, &seen.slot) {
        (Some(Ok(checkpoint)), _) => checkpoint,
        (Some(Err(why)), _) => return Err(vec![Alarm::UnreadableCheckpoint(why.clone())]),
        (None, _) if seen.mark.is_some() => return Err(vec![Alarm::CheckpointGone]),
        (None, None) => return Ok(Start::First),
        (None, Some(slot)) if slot.invalidated => return Err(vec![Alarm::SlotInvalidated]),
        (None, Some(slot)) => return Ok(Start::Adopt(slot.confirmed.unwrap_or_default())),
    };
    let mut resumed = follow_history(checkpoint, seen).map_err(|alarm| vec![alarm])?;
    if !checkpoint.starting {
        let alarms = running_alarms(&resumed, seen);
        if !alarms.is_empty() {
            return Err(alarms);
        }
        remember_catalog(&mut resumed, seen);
    }
    Ok(Start::Resume(Box::new(resumed)))
}

fn follow_history(checkpoint: &Checkpoint, seen: &Observed) -> Result<Checkpoint, Alarm> {
    let (ours, theirs) = (&checkpoint.history, &seen.history);
    if !ours.same_source(theirs) {
        return Err(Alarm::OtherSource { ours: Box::new(ours.clone()), theirs: Box::new(theirs.clone()) });
    }
    let mut resumed = checkpoint.clone();
    if ours.timeline != theirs.timeline {
        let fork = seen.forks.iter().find(|(timeline, _)| *timeline == ours.timeline).map(|(_, lsn)| *lsn);
        let kept = |fork: &Lsn| checkpoint.sent.is_none_or(|sent| sent.transaction.commit_lsn < *fork);
        let fork = fork.filter(kept).ok_or(Alarm::Forked { timeline: ours.timeline, fork })?;
        // What lay past the fork held no event of ours, and those LSNs now mean something else.
        resumed.idle = resumed.idle.min(fork);
        resumed
            .outboxes
            .iter_mut()
            .for_each(|outbox| outbox.since = outbox.since.map(|since| since.min(fork)));
    }
    let reached = resumed.idle.max(resumed.sent.map(|sent| sent.transaction.commit_lsn).unwrap_or_default());
    if seen.wal_end < reached {
        return Err(Alarm::Restored { wal_end: seen.wal_end, reached });
    }
    resumed.history = theirs.clone();
    resumed.server = seen.server.clone();
    Ok(resumed)
}

/// The guards that hold while a relay runs, as well as when it starts.
pub fn running_alarms(checkpoint: &Checkpoint, seen: &Observed) -> Vec<Alarm> {
    let mut alarms: Vec<_> = slot_alarm(seen.slot.as_ref(), checkpoint.idle).into_iter().collect();
    let publication = publication_alarm(checkpoint.publication.as_ref(), seen.publication.as_ref());
    for stored in &checkpoint.outboxes {
        let outbox = stored.name.clone();
        let Some(now) = seen.outboxes.iter().find(|now| now.name == stored.name) else {
            alarms.push(Alarm::OutboxLeftOut { outbox });
            continue;
        };
        let Some(before) = &stored.membership else { continue };
        let via_root = seen.publication.as_ref().is_some_and(|publication| publication.via_root);
        alarms.extend(match &now.membership {
            None => Some(Alarm::TableGone { outbox }),
            Some(member) if member.table != before.table => Some(Alarm::TableReplaced { outbox }),
            _ if !now.unlogged.is_empty() => Some(Alarm::Unlogged { tables: now.unlogged.join(", ") }),
            _ if publication.is_some() => None,
            Some(member) if !member.unbroken_since(before) => Some(Alarm::TableUnpublished { outbox }),
            _ if now.partitioned && !via_root => Some(Alarm::PartitionsUnpublished { outbox }),
            _ => None,
        });
    }
    alarms.extend(publication);
    alarms
}

/// What shows that events may be missing when there is no checkpoint of this history to go by.
pub fn alarms_without_history(seen: &Observed, publication: &str) -> Vec<Alarm> {
    let mut alarms: Vec<_> = slot_alarm(seen.slot.as_ref(), Lsn(u64::MAX)).into_iter().collect();
    let Some(found) = &seen.publication else {
        return [alarms, vec![Alarm::PublicationGone { publication: publication.into() }]].concat();
    };
    alarms.extend((!found.insert).then(|| Alarm::InsertsUnpublished { publication: publication.into() }));
    let left_out =
        |outbox: &&ObservedOutbox| outbox.membership.as_ref().is_some_and(|member| member.entries.is_empty());
    alarms.extend(
        seen.outboxes
            .iter()
            .filter(left_out)
            .map(|outbox| Alarm::TableUnpublished { outbox: outbox.name.clone() }),
    );
    alarms
}

/// The checkpoint is stored before the slot is confirmed, so a slot that is ahead of it was moved
/// by someone else. One that is behind has only been rewound by a crash.
fn slot_alarm(slot: Option<&Slot>, idle: Lsn) -> Option<Alarm> {
    match slot {
        None => Some(Alarm::SlotGone),
        Some(slot) if slot.invalidated => Some(Alarm::SlotInvalidated),
        Some(Slot { confirmed: None, .. }) => Some(Alarm::SlotGone),
        Some(slot) => {
            slot.confirmed.filter(|at| *at > idle).map(|confirmed| Alarm::SlotAhead { confirmed, idle })
        }
    }
}

fn publication_alarm(before: Option<&Publication>, now: Option<&Publication>) -> Option<Alarm> {
    let before = before?;
    let publication = before.name.clone();
    match now {
        Some(now) if now.oid == before.oid && !now.insert => Some(Alarm::InsertsUnpublished { publication }),
        Some(now) if now.altered_and_restored(before) => Some(Alarm::PublicationAltered { publication }),
        Some(now) if now.oid == before.oid => None,
        _ => Some(Alarm::PublicationGone { publication }),
    }
}

/// Makes what the server shows the state that later looks are held against.
pub fn remember_catalog(checkpoint: &mut Checkpoint, seen: &Observed) {
    checkpoint.publication.clone_from(&seen.publication);
    for stored in &mut checkpoint.outboxes {
        if let Some(now) = seen.outboxes.iter().find(|now| now.name == stored.name) {
            stored.membership.clone_from(&now.membership);
        }
    }
}
