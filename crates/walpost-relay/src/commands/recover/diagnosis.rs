//! Finds out what has happened to a relay, and changes nothing.

use walpost_core::{
    Lsn, RelayName, Result,
    engine::Reading,
    formats::{
        log::{Stored, Unreadable},
        mark::Mark,
        state::{Phase, State},
    },
    guards::{self, Alarm, Fault, Observed},
    pgoutput,
};
use walpost_postgres::{publication, stream};

use crate::{Relay, outbox::BoundOutbox, servers::Servers};

pub struct Diagnosis {
    pub seen: Observed,
    /// Aligned. In place of one that is lost, it is what the relay's mark tells.
    pub state: State,
    pub alarms: Vec<Alarm>,
    pub outboxes: Vec<BoundOutbox>,
    /// `pg_upgrade` has carried the slot over, so its one alarm leaves no gap.
    pub upgraded: bool,
}

impl Diagnosis {
    /// `stored` is the state of the relay named `owner`, which is this one or its predecessor.
    pub async fn new(
        relay: &Relay,
        servers: &mut Servers,
        owner: &RelayName,
        stored: &Stored,
    ) -> Result<Self> {
        let survey = servers.survey(stored).await?;
        guards::require_usable(&survey.seen)?;
        let mark = survey.claims.of(owner).map(|claim| &claim.mark);
        let lost = match stored {
            None => mark.map(|_| Alarm::CheckpointGone),
            Some(Ok(_)) => None,
            Some(Err(why @ Unreadable::Damaged)) => Some(Alarm::UnreadableCheckpoint(why.clone())),
            Some(Err(later)) => {
                return Err(Alarm::halt(&[Alarm::UnreadableCheckpoint(later.clone())], &survey.seen));
            }
        };
        let mut known = match lost {
            Some(_) => mark.and_then(|mark| restore(mark, &survey.seen)),
            None => stored.clone().and_then(Result::ok),
        };
        // The slot that a predecessor had is this one, or else it is gone.
        if let Some(state) =
            known.as_mut().filter(|state| state.checkpoint.history.same_database(&survey.seen.history))
        {
            state.checkpoint.history.slot = survey.seen.history.slot.clone();
        }

        let survey = servers.survey(&known.clone().map(Ok)).await?;
        let (seen, mut state) = (survey.seen, survey.verdict.state);
        let mut alarms = survey.verdict.findings.alarms;
        alarms.retain(|alarm| *alarm != Alarm::CheckpointGone);
        if known.is_none() && (lost.is_some() || !alarms.is_empty()) {
            // Some relay has read this slot, and nothing tells how far its backfills had got.
            for (at, outbox) in state.outboxes.iter_mut().enumerate() {
                outbox.phase = Phase::Streaming;
                let cause =
                    format!("without the checkpoint, nothing shows that all of {} was sent", outbox.name);
                alarms.push(Alarm::Outbox { at, name: outbox.name.clone(), fault: Fault::Recorded(cause) });
            }
            state.checkpoint.made = mark.map(|mark| mark.made).unwrap_or_default();
            servers.assume_passed_over(&mut state, &seen, None).await?;
        }
        if known.is_some()
            && !state.checkpoint.starting
            && seen.confirmed().is_some()
            && !alarms.iter().any(stops_probe)
        {
            alarms.extend(probe(servers, &state, &seen).await?);
        }
        alarms.splice(..0, lost);

        let Servers { connection, primary, .. } = servers;
        let outboxes = BoundOutbox::all(relay, connection, primary, &state, &seen).await?;
        let mut diagnosis = Self { seen, state, alarms, outboxes, upgraded: false };
        if let ([Alarm::OtherSource { .. }], Some(before)) = (diagnosis.alarms.as_slice(), &known) {
            diagnosis.upgraded = diagnosis.was_upgraded(before, servers).await?;
        }
        Ok(diagnosis)
    }

    /// The first alarm that means that events may be missing.
    pub fn gap(&self) -> Option<&Alarm> {
        self.alarms.iter().find(|alarm| alarm.leaves_gap()).filter(|_| !self.upgraded)
    }

    /// From 17 on, `pg_upgrade` keeps each table's OID and each slot, and refuses a slot that has
    /// anything left to read. A slot made by hand later shows by rows that are older than it.
    async fn was_upgraded(&self, before: &State, servers: &mut Servers) -> Result<bool> {
        let Self { seen, state, outboxes, .. } = self;
        let slot_xmin = seen.slot.as_ref().and_then(|slot| slot.catalog_xmin);
        let (Some(publication), Some(slot_xmin)) = (&seen.publication, slot_xmin) else { return Ok(false) };
        let same_table = |outbox: &BoundOutbox| {
            let oid = outbox.table.as_ref().map(|table| table.oid);
            before.outboxes.iter().any(|then| then.id == outbox.id && then.table() == oid)
        };
        let (history, major) = (&before.checkpoint.history, before.checkpoint.server.major());
        if (&history.database, &history.slot) != (&seen.history.database, &seen.history.slot)
            || !(17..seen.server.major()).contains(&major)
            || !outboxes.iter().all(same_table)
            || !publication::mending_sql(state, seen).is_empty()
        {
            return Ok(false);
        }
        let between =
            format!("age(xmin) > age('{slot_xmin}'::xid) AND age(xmin) < age('{}'::xid)", publication.xmin);
        for outbox in outboxes {
            if let Ok(scan) = outbox.scan("recover")
                && !scan.matching(Some(&between)).is_empty(&mut servers.connection).await?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The slot is all that tells how far a lost state had come.
fn restore(mark: &Mark, seen: &Observed) -> Option<State> {
    let mut state = mark.summary.as_ref()?.restore(mark.made, seen.server.clone());
    state.checkpoint.history.timeline = seen.history.timeline;
    state.checkpoint.idle = seen.confirmed().unwrap_or_default();
    Some(state)
}

/// Whether the slot has nothing to add to this alarm.
fn stops_probe(alarm: &Alarm) -> bool {
    alarm.voids_positions() || alarm.leaves_undecodable_wal()
}

/// Reads through the slot for the alarms that only the stream can raise.
async fn probe(servers: &Servers, state: &State, seen: &Observed) -> Result<Option<Alarm>> {
    let start = seen.confirmed().unwrap_or_default();
    if state.checkpoint.undecodable_until.is_some_and(|until| start < until) {
        return Ok(None);
    }
    let (mut reading, mut alarm) = (Reading::new(start, state.checkpoint.sent), None);
    let each = |data: &[u8]| {
        alarm = alarm.take().or_else(|| reading.begin(pgoutput::begun(data)?).err());
        Ok(())
    };
    match stream::read_backlog(&servers.primary, Lsn::default(), each).await {
        Err(error) if publication::was_missing(&error) => {
            Ok(Some(Alarm::PublicationWasMissing { publication: seen.publication_name.clone() }))
        }
        outcome => outcome.map(|()| {
            reading.commit(Lsn::default());
            alarm.or(reading.keepalive(seen.wal_end).err())
        }),
    }
}
