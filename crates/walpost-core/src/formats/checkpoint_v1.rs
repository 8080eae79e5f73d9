//! Reads version 1 of the checkpoint, which held all state in one record.

use jiff::Timestamp;
use serde::Deserialize;

use super::{
    checkpoint::{Checkpoint, History, Made, Server},
    state::{BackfillProgress, Cursor, OutboxState, Phase, State},
};
use crate::{
    Commit, Lsn, Position,
    outbox::Backfill,
    publication::{Membership, Publication},
};

#[derive(Deserialize)]
pub(super) struct CheckpointV1 {
    history: History,
    server: Server,
    starting: bool,
    sent: Option<Commit>,
    idle: Lsn,
    delivered_until: Option<Timestamp>,
    writer: String,
    publication: Option<Publication>,
    outboxes: Vec<OutboxV1>,
    made: Made,
    gap: Option<Lsn>,
}

#[derive(Deserialize)]
struct OutboxV1 {
    name: String,
    membership: Option<Membership>,
    since: Option<Lsn>,
    backfill: Option<Backfill>,
    progress: Option<ProgressV1>,
    swept: i64,
}

#[derive(Deserialize)]
struct ProgressV1 {
    order: Vec<String>,
    sent: Option<Cursor>,
    cleaned: Option<Cursor>,
}

impl From<CheckpointV1> for State {
    fn from(old: CheckpointV1) -> Self {
        let checkpoint = Checkpoint {
            starting: old.starting,
            sent: old.sent,
            idle: old.idle,
            delivered_until: old.delivered_until,
            writer: old.writer,
            made: old.made,
            undecodable_until: old.gap,
            last_unhashed: old.sent.map(|sent| sent.transaction.xid),
            ..Checkpoint::new(old.history, old.server)
        };
        let outboxes = old.outboxes.into_iter().map(OutboxState::from).collect();
        Self {
            publication: old.publication,
            outboxes,
            lacks_passed_over: !old.starting,
            ..Self::new(checkpoint)
        }
    }
}

impl From<OutboxV1> for OutboxState {
    fn from(old: OutboxV1) -> Self {
        let phase = match (old.progress, old.backfill) {
            (None, _) | (_, Some(Backfill::None)) => Phase::Streaming,
            (Some(_), None) => Phase::Undecided,
            (Some(ProgressV1 { order, sent, cleaned }), Some(rows)) => {
                Phase::Backfilling(BackfillProgress { rows, order, sent, cleaned, began: None })
            }
        };
        Self {
            membership: old.membership,
            phase,
            begins: old.since.map(Position::before),
            swept: old.swept,
            owed_from: None,
            ..Self::new(old.name.clone(), old.name)
        }
    }
}
