//! Start-up, with the lock in hand: run the guards, fence, run them again on what was last stored,
//! and create what a first start or a new outbox needs.

use tracing::{info, warn};
use walpost_core::{
    Error, Lsn, Result,
    checkpoint::{BackfillProgress, Checkpoint, OutboxState},
    guards::{self, Alarm, Observed, Start, Stored},
    outbox::{Backfill, OnBadEvent},
};
use walpost_kafka::{Refusals, Sink, checkpoints, letters, receipts};
use walpost_postgres::{
    catalog::Settings,
    publication,
    slot::{self, Snapshot},
};

use super::{Orders, Session, backfill};
use crate::{
    Relay,
    post::Post,
    prepared::Prepared,
    seat::{Desk, Seat},
};

/// Returns the session, and the snapshot that its new outboxes began at.
pub(super) async fn start<'a>(
    relay: &Relay,
    mut seat: Seat,
    orders: &Orders,
    lessons: &'a mut Refusals,
) -> Result<(Session<'a>, Option<Snapshot>)> {
    let Seat { leader, desk } = &mut seat;
    let (post, checkpoint, outboxes) = leader
        .holding(async {
            guard_others(relay, desk, orders).await?;
            let made_topic = checkpoints::ensure_topic(&desk.cluster).await?;
            let (mut courier, latest) = Sink::lead(&desk.cluster, lessons).await?;
            let Plan { mut checkpoint, outboxes, statements } = plan(relay, desk, &latest.stored).await?;
            checkpoint.made.checkpoint_topic |= made_topic;
            if orders.skip
                || relay.outboxes.iter().any(|outbox| outbox.on_bad_event == OnBadEvent::DeadLetter)
            {
                checkpoint.made.dead_letter_topic |= letters::ensure_topic(&desk.cluster).await?;
            }
            if let Some(age) = relay.longest_delete_after() {
                checkpoint.made.receipt_topic |= receipts::ensure_topic(&desk.cluster, age).await?;
            }
            if checkpoint.starting {
                courier.commit(checkpoints::records(Some(&checkpoint))).await?;
            }
            // pgoutput looks the publication up as of each WAL record, so it must precede the slot.
            if !statements.is_empty() {
                publication::mend(&mut desk.connection, &desk.primary.postgres, &statements).await?;
                info!("ran {}", statements.join(" "));
            }
            Ok((Post::new(courier), checkpoint, outboxes))
        })
        .await?;
    let mut session = Session { seat, post, checkpoint, outboxes };
    session.post.skip_next = orders.skip;
    let snapshot = session.begin_outboxes().await?;
    let Desk { connection, primary, cluster, .. } = &mut session.seat.desk;
    publication::mark(
        connection,
        &primary.postgres.publication,
        &cluster.kafka.name,
        Some(session.checkpoint.made),
    )
    .await?;
    Settings::read(connection).await?.doubts(primary).iter().for_each(|doubt| warn!("{doubt}"));
    Ok((session, snapshot))
}

/// Runs before anything is fenced or created, so that a clone, a namesake or a mistake leaves no trace.
async fn guard_others(relay: &Relay, desk: &mut Desk, orders: &Orders) -> Result<()> {
    let (latest, seen) = (checkpoints::peek(&desk.cluster).await?, desk.observe().await?);
    match &latest.stored {
        // The lock on this very server has made us the leader.
        Some(Ok(stored)) if stored.server == seen.server && stored.history == seen.history => return Ok(()),
        None if orders.skip => {
            return Err(Error::config("this relay has never run, so no event has stopped it"));
        }
        _ => {}
    }
    if let Err(alarms) = guards::decide(&latest.stored, &seen)
        && alarms[0].voids_positions()
    {
        return Err(Alarm::stop(&alarms, &seen));
    }
    let settled = desk.await_vacancy(latest, &seen).await?;
    plan(relay, desk, &settled.stored).await.map(drop)
}

pub struct Plan {
    checkpoint: Checkpoint,
    outboxes: Vec<Prepared>,
    /// What the publication still needs.
    statements: Vec<String>,
}

/// Works out how to start, and changes nothing.
pub async fn plan(relay: &Relay, desk: &mut Desk, stored: &Stored) -> Result<Plan> {
    let seen = desk.observe().await?;
    let start = guards::decide(stored, &seen).map_err(|alarms| Alarm::stop(&alarms, &seen))?;
    let outboxes = Prepared::all(&mut desk.connection, &desk.primary, &relay.outboxes).await?;
    require_logged(&seen)?;
    let postgres = &desk.primary.postgres;
    let mut checkpoint = Checkpoint::new(seen.history.clone(), seen.server.clone());
    let mut adopted = false;
    match start {
        Start::First => checkpoint.starting = true,
        Start::Adopt(_) if seen.publication.is_none() => {
            return Err(Error::config(format!(
                "slot {} exists, but publication {} does not",
                postgres.slot, postgres.publication
            ))
            .detail("a publication that is made after its slot cannot read what the slot holds")
            .help("name the slot's publication with --publication, or use another --slot"));
        }
        // Its reader could still move it, past the checkpoint that we are about to store.
        Start::Adopt(_) if let Some(pid) = seen.slot.as_ref().and_then(|slot| slot.active_pid) => {
            return Err(Error::transient(format!("slot {} is being read by process {pid}", postgres.slot))
                .help("stop that client, and walpost adopts the slot"));
        }
        Start::Adopt(confirmed) => (checkpoint.idle, adopted) = (confirmed, true),
        Start::Resume(resumed) => checkpoint = *resumed,
    }
    if checkpoint.starting {
        checkpoint.made.slot |= seen.slot.is_none();
        checkpoint.made.publication |= seen.publication.is_none();
    }
    let statements = publication::mending_sql(postgres, &seen, &relay.outboxes);
    publication::require_ours(postgres, &statements, checkpoint.made)?;

    let mut states = Vec::new();
    for prepared in &outboxes {
        let mut state = checkpoint.outbox(&prepared.name).cloned().unwrap_or_else(|| new_outbox(prepared));
        if state.progress.is_some() {
            // The slot's last reader has sent the old rows, unless the user says otherwise.
            let chosen = match prepared.outbox.backfill {
                // A table without a key cannot be backfilled, which matters only if it has rows.
                Some(Backfill::Initial) => (!adopted && !prepared.key.is_empty()).then_some(Backfill::All),
                chosen => chosen,
            };
            state.backfill = chosen.or(state.backfill).or(adopted.then_some(Backfill::None));
            match state.backfill {
                // Refuse before a slot exists that would hold WAL while the user thinks.
                None if !checkpoint.starting || seen.slot.is_none() => {
                    backfill::require_empty(prepared, &mut desk.connection, &Default::default()).await?;
                }
                Some(Backfill::All | Backfill::Pending) => drop(backfill::scan(prepared, &state)?),
                _ => {}
            }
        }
        state.since = state.since.or(adopted.then_some(Lsn::default()));
        states.push(state);
    }
    checkpoint.outboxes = states;
    Ok(Plan { checkpoint, outboxes, statements })
}

pub fn require_logged(seen: &Observed) -> Result<()> {
    match seen.outboxes.iter().map(|outbox| &outbox.unlogged).find(|tables| !tables.is_empty()) {
        Some(tables) => Err(Error::config(Alarm::Unlogged { tables: tables.join(", ") }.to_string())
            .help(format!("ALTER TABLE {} SET LOGGED;", tables[0]))),
        None => Ok(()),
    }
}

pub fn new_outbox(prepared: &Prepared) -> OutboxState {
    OutboxState {
        name: prepared.name.clone(),
        membership: None,
        since: None,
        backfill: None,
        progress: prepared.table.as_ref().map(|_| BackfillProgress::default()),
        swept: 0,
    }
}

impl Session<'_> {
    /// Gives each new outbox the LSN from which the stream owns it, creating the slot on a first start.
    async fn begin_outboxes(&mut self) -> Result<Option<Snapshot>> {
        let Self { seat: Seat { leader, desk }, post, checkpoint, outboxes } = self;
        let (adopted, slot_name) =
            (checkpoint.publication.is_none() && !checkpoint.starting, &checkpoint.history.slot.clone());
        let is_new = |state: &OutboxState| {
            state.since.is_none() || state.backfill.is_none() && state.progress.is_some()
        };
        if !adopted && !checkpoint.starting && !checkpoint.outboxes.iter().any(is_new) {
            return Ok(None);
        }
        if adopted {
            info!(
                "adopting slot {slot_name} at {}, as Kafka has no checkpoint for this relay; nothing older is streamed",
                checkpoint.idle
            );
        }
        // Seen first, so that any change from here on raises an alarm.
        let seen = desk.observe().await?;
        guards::remember_catalog(checkpoint, &seen);
        let mut snapshot = None;
        if checkpoint.starting {
            checkpoint.idle = match seen.slot.as_ref().map(|slot| slot.confirmed) {
                Some(confirmed) => confirmed
                    .ok_or_else(|| Error::transient(format!("slot {slot_name} is still being created")))?,
                None => snapshot.insert(leader.create_slot().await?).lsn,
            };
            checkpoint.outboxes.iter_mut().for_each(|state| state.since = Some(checkpoint.idle));
        }
        let created_slot = snapshot.is_some();
        checkpoint.outboxes.iter_mut().for_each(OutboxState::skip_unwanted_backfill);
        if snapshot.is_none() && checkpoint.outboxes.iter().any(|state| state.progress.is_some()) {
            snapshot = Some(leader.snapshot().await?);
        }
        for state in &mut checkpoint.outboxes {
            let backfilled_to =
                snapshot.as_ref().filter(|_| state.progress.is_some()).map(|snapshot| snapshot.lsn);
            state.since = state.since.or(backfilled_to).or(Some(checkpoint.idle));
        }
        let stored = leader.holding(async {
            if let Some(snapshot) = &mut snapshot {
                backfill::refuse_undecided(&desk.primary, outboxes, checkpoint, snapshot).await?;
            }
            checkpoint.starting = false;
            post.courier.commit(checkpoints::records(Some(checkpoint))).await
        });
        match stored.await {
            Err(refusal) if created_slot && checkpoint.starting && !refusal.is_transient() => {
                slot::remove(&mut desk.connection, slot_name).await.and(Err(refusal))
            }
            stored => stored.map(|()| snapshot),
        }
    }
}
