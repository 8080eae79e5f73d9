//! Gets a relay going again after an alarm, keeping whatever the slot still holds.

use serde::Serialize;
use walpost_core::{
    Commit, Lsn, Result,
    checkpoint::{Checkpoint, OutboxState, Unreadable},
    guards::{self, Alarm, Observed, Start, Stored},
    pgoutput,
    reading::Reading,
};
use walpost_kafka::{Refusals, Sink, checkpoints, receipts};
use walpost_postgres::{publication, slot};

use crate::{
    Relay,
    prepared::Prepared,
    seat::{Desk, Seat, Wait},
    session::{new_outbox, require_logged},
};

#[derive(Debug, Default, Serialize)]
pub struct Recovery {
    /// What happened; empty if nothing did.
    pub findings: Vec<String>,
    pub consequence: Option<String>,
    /// Events may be missing from Kafka.
    pub gap: bool,
    pub actions: Vec<String>,
}

struct Diagnosis {
    seen: Observed,
    alarms: Vec<Alarm>,
    recovery: Recovery,
}

impl Relay {
    pub async fn recover(&self, accept_gap: bool, lessons: &mut Refusals) -> Result<Recovery> {
        let Seat { mut leader, mut desk } = Seat::take(self, Wait::Briefly("recover")).await?;
        let found = leader.holding(async {
            let (latest, seen) = (checkpoints::peek(&desk.cluster).await?, desk.observe().await?);
            let stored = desk.await_vacancy(latest, &seen).await?.stored;
            if self.diagnose(&mut desk, &stored, accept_gap).await?.alarms.is_empty() {
                return Ok(None);
            }
            let outboxes = Prepared::all(&mut desk.connection, &desk.primary, &self.outboxes).await?;
            require_logged(&seen)?;
            let made_topic = checkpoints::ensure_topic(&desk.cluster).await?;
            let (courier, latest) = Sink::lead(&desk.cluster, lessons).await?;
            let diagnosis = self.diagnose(&mut desk, &latest.stored, accept_gap).await?;
            let mut checkpoint =
                latest.stored.and_then(Result::ok).unwrap_or_else(|| fresh(&diagnosis.seen, &outboxes));
            checkpoint.made.checkpoint_topic |= made_topic;
            Ok(Some((courier, checkpoint, diagnosis)))
        });
        let Some((mut courier, mut checkpoint, Diagnosis { seen, alarms, mut recovery })) = found.await?
        else {
            return Ok(Recovery::default());
        };

        let postgres = &desk.primary.postgres.clone();
        checkpoint.made.publication |= seen.publication.is_none();
        let statements = publication::mending_sql(postgres, &seen, &self.outboxes);
        publication::require_ours(postgres, &statements, checkpoint.made)?;
        if !statements.is_empty() {
            publication::mend(&mut desk.connection, postgres, &statements).await?;
            recovery.actions.push(format!("ran {}", statements.join(" ")));
        }
        let mended = desk.observe().await?;

        let kept = seen.slot.as_ref().filter(|slot| !slot.invalidated).and_then(|slot| slot.confirmed);
        let start = match kept {
            Some(confirmed) => confirmed,
            None => {
                slot::remove(&mut desk.connection, &postgres.slot).await?;
                checkpoint.made.slot = true;
                leader.create_slot().await?.lsn
            }
        };
        recovery.actions.push(format!(
            "{} slot {} at {start}",
            if kept.is_some() { "kept" } else { "created" },
            postgres.slot
        ));
        if recovery.gap {
            // A transaction that began before the publication cannot be decoded, and a snapshot waits those out.
            let undecodable = |alarm: &Alarm| {
                matches!(alarm, Alarm::PublicationGone { .. } | Alarm::PublicationWasMissing { .. })
            };
            let until = if kept.is_some() && alarms.iter().any(undecodable) {
                leader.snapshot().await?.lsn
            } else {
                mended.wal_end.max(start)
            };
            checkpoint.gap = Some(until);
            // In another table or another history, the old receipts' keys can name rows that were never sent.
            let replaced =
                |alarm: &Alarm| matches!(alarm, Alarm::TableGone { .. } | Alarm::TableReplaced { .. });
            if alarms.iter().any(|alarm| alarm.voids_positions() || replaced(alarm)) {
                let end = leader.holding(receipts::end(&desk.cluster)).await?;
                checkpoint.outboxes.iter_mut().for_each(|state| state.swept = end);
            }
        }
        rebase(&mut checkpoint, &mended, &alarms, start, kept.is_some());
        leader.holding(courier.commit(checkpoints::records(Some(&checkpoint)))).await?;
        publication::mark(
            &mut desk.connection,
            &postgres.publication,
            &desk.cluster.kafka.name,
            Some(checkpoint.made),
        )
        .await?;
        recovery.actions.push("stored a new checkpoint".into());
        Ok(recovery)
    }

    /// Finds out what happened, and refuses to go on across a gap that was not accepted.
    async fn diagnose(&self, desk: &mut Desk, stored: &Stored, accept_gap: bool) -> Result<Diagnosis> {
        let seen = desk.observe().await?;
        let mut alarms = match guards::decide(stored, &seen) {
            Ok(Start::Resume(checkpoint)) if !checkpoint.starting => {
                probe(desk, &checkpoint, &seen).await?.into_iter().collect()
            }
            Ok(_) => Vec::new(),
            Err(alarms) => alarms,
        };
        if let [Alarm::UnreadableCheckpoint(Unreadable::Version(_))] = alarms.as_slice() {
            return Err(Alarm::stop(&alarms, &seen));
        }
        let upgraded = matches!(alarms.as_slice(), [Alarm::OtherSource { .. }])
            && self.was_upgraded(desk, stored, &seen).await?;
        if alarms.first().is_some_and(Alarm::voids_positions) {
            alarms.extend(guards::alarms_without_history(&seen, &desk.primary.postgres.publication));
        }
        let gap = alarms.iter().skip(usize::from(upgraded)).find(|alarm| alarm.leaves_gap());
        if gap.is_some() && !accept_gap {
            let mut refusal = Alarm::stop(&alarms, &seen);
            refusal.details.push("nothing was changed".into());
            return Err(refusal.help("run `walpost recover --accept-gap` to go on, then `walpost verify --repair` to send what is missing"));
        }
        let consequence = match gap {
            None if upgraded => Some("pg_upgrade has carried the slot over, so nothing is missing".into()),
            _ => gap.or(alarms.first()).map(|alarm| alarm.consequence(&seen)),
        };
        let recovery = Recovery {
            findings: alarms.iter().map(Alarm::to_string).collect(),
            consequence,
            gap: gap.is_some(),
            actions: Vec::new(),
        };
        Ok(Diagnosis { seen, alarms, recovery })
    }

    /// From 17 on, `pg_upgrade` keeps each table's OID and each slot, and refuses a slot that has
    /// anything left to read. A slot made by hand later shows by rows that are older than it.
    async fn was_upgraded(&self, desk: &mut Desk, stored: &Stored, seen: &Observed) -> Result<bool> {
        let (Some(Ok(before)), Some(publication)) = (stored, &seen.publication) else { return Ok(false) };
        let Some(slot_xmin) = seen.slot.as_ref().and_then(|slot| slot.catalog_xmin) else { return Ok(false) };
        let oid = |membership: &Option<walpost_core::publication::Membership>| {
            membership.as_ref().map(|member| member.table)
        };
        let same_table = |state: &OutboxState| {
            seen.outboxes
                .iter()
                .any(|now| now.name == state.name && oid(&now.membership) == oid(&state.membership))
        };
        let same_names =
            (&before.history.database, &before.history.slot) == (&seen.history.database, &seen.history.slot);
        if !(same_names
            && (17..seen.server.major()).contains(&before.server.major())
            && before.outboxes.iter().all(same_table))
        {
            return Ok(false);
        }
        let between =
            format!("age(xmin) > age('{slot_xmin}'::xid) AND age(xmin) < age('{}'::xid)", publication.xmin);
        for prepared in Prepared::all(&mut desk.connection, &desk.primary, &self.outboxes).await? {
            if let Ok(scan) = prepared.scan("recover")
                && scan.matching(Some(&between)).count(&mut desk.connection).await? > 0
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Reads through the slot for the alarms that only the stream can raise.
async fn probe(desk: &Desk, checkpoint: &Checkpoint, seen: &Observed) -> Result<Option<Alarm>> {
    let mut reading =
        Reading::new(seen.slot.as_ref().and_then(|slot| slot.confirmed).unwrap_or_default(), checkpoint.sent);
    let mut alarm = None;
    let each = |data: &[u8]| {
        alarm = alarm.take().or_else(|| reading.begin(pgoutput::begun(data)?).err());
        Ok(())
    };
    match slot::peek(&desk.primary, seen.wal_end, each).await {
        Err(error) if publication::was_missing(&error) => {
            Ok(Some(Alarm::PublicationWasMissing { publication: desk.primary.postgres.publication.clone() }))
        }
        outcome => outcome.map(|()| {
            reading.commit(Lsn::default());
            alarm.or(reading.keepalive(seen.wal_end).err())
        }),
    }
}

/// A checkpoint in place of one that is lost.
fn fresh(seen: &Observed, outboxes: &[Prepared]) -> Checkpoint {
    let begun = |prepared| OutboxState { progress: None, ..new_outbox(prepared) };
    let mut checkpoint = Checkpoint::new(seen.history.clone(), seen.server.clone());
    checkpoint.outboxes = outboxes.iter().map(begun).collect();
    checkpoint.made = seen.mark.unwrap_or_default();
    checkpoint
}

/// Makes the checkpoint one of this server, with the stream starting at `start`.
fn rebase(checkpoint: &mut Checkpoint, seen: &Observed, alarms: &[Alarm], start: Lsn, same_slot: bool) {
    checkpoint.outboxes.retain(|state| seen.outboxes.iter().any(|now| now.name == state.name));
    if alarms.iter().any(Alarm::voids_positions) || !same_slot {
        checkpoint.sent = match alarms[0] {
            // All that lies before the fork was sent.
            Alarm::Forked { fork: Some(fork), .. } if same_slot => Some(Commit::before(fork)),
            _ => None,
        };
        checkpoint.idle = start;
        checkpoint.outboxes.iter_mut().for_each(|state| state.since = Some(start));
    }
    checkpoint.idle = checkpoint.idle.max(start).min(seen.wal_end.max(start));
    (checkpoint.history, checkpoint.server, checkpoint.starting) =
        (seen.history.clone(), seen.server.clone(), false);
    guards::remember_catalog(checkpoint, seen);
}
