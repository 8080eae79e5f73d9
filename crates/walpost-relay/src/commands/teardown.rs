//! Removes what walpost made for a relay, and only that.

use serde::Serialize;
use walpost_core::{Error, Result, guards};
use walpost_kafka::{Refusals, Sink, checkpoints, letters::DeadLetters};
use walpost_postgres::{marks, publication, slot};

use crate::{Relay, leader, servers::Servers};

#[derive(Debug, Default, Serialize)]
pub struct Teardown {
    pub removes: Vec<String>,
    pub keeps: Vec<String>,
    pub done: bool,
}

impl Teardown {
    /// Notes a thing under one heading or the other, and says whether to remove it now.
    fn note(&mut self, ours: bool, what: String) -> bool {
        if ours { &mut self.removes } else { &mut self.keeps }.push(what);
        ours && self.done
    }
}

impl Relay {
    /// Without `execute` it only says what it would do.
    pub async fn teardown(&self, execute: bool, refusals: &mut Refusals) -> Result<Teardown> {
        let (mut leader, mut servers) = leader::take_briefly(self, "teardown").await?;
        leader.holding(teardown(&mut servers, execute, refusals)).await
    }
}

/// The checkpoint goes last, since it says what is ours should this be cut short.
async fn teardown(servers: &mut Servers, execute: bool, refusals: &mut Refusals) -> Result<Teardown> {
    let (latest, seen) = (checkpoints::peek(&servers.cluster).await?, servers.observe().await?);
    guards::slot_refusal(&seen).map_or(Ok(()), Err)?;
    let namesake = latest.state().is_some_and(|state| !state.checkpoint.history.same_source(&seen.history));
    let stored = if namesake { None } else { servers.await_vacancy(latest, &seen).await?.stored };
    let Servers { connection, cluster, primary, .. } = servers;
    let (postgres, name) = (&primary.postgres, &cluster.kafka.name);
    let claims = marks::read(connection, name).await?;
    if claims.is_taken(&seen)
        && claims.owner(&postgres.slot, &seen).is_some_and(|owner| owner.mark.relay == *name)
    {
        return Err(Error::config(format!(
            "relay {name} has none of the config's outboxes, so it may be another service's"
        ))
        .detail("nothing was removed")
        .help("to remove that relay, run this with its own config; `walpost status` names its outboxes"));
    }
    // The mark of this name on another slot is that of a relay which this config does not describe.
    let mark = claims.of(name).filter(|own| own.slot.as_ref().is_none_or(|slot| *slot == postgres.slot));
    let in_checkpoint = stored.iter().flatten().map(|state| state.checkpoint.made).next();
    let mut made = in_checkpoint.or(mark.map(|own| own.mark.made)).unwrap_or_default();
    made.slot &= claims.owner(&postgres.slot, &seen).is_none_or(|owner| owner.mark.relay == *name);
    let mut plan = Teardown { done: execute, ..Teardown::default() };

    if let Some(found) = &seen.slot {
        let unread = seen.wal_end.since(found.confirmed.unwrap_or(seen.wal_end));
        let what = match made.slot {
            true => format!("slot {}, with any events in its {unread} bytes of unread WAL", postgres.slot),
            false => format!(
                "slot {0}, which holds WAL until someone reads it or runs SELECT pg_drop_replication_slot('{0}');",
                postgres.slot
            ),
        };
        if plan.note(made.slot, what) {
            slot::remove(connection, &postgres.slot).await?;
        }
    }
    if seen.publication.is_some() {
        let ours = made.publication
            && !claims.is_shared(&postgres.publication)
            && marks::owns_publication(connection, &postgres.publication).await?;
        if plan.note(ours, format!("publication {}", postgres.publication)) {
            publication::remove(connection, &postgres.publication).await?;
        }
    }
    if mark.is_some() && plan.note(true, "the relay's mark in the database".into()) {
        for statement in marks::remove(connection, name).await? {
            plan.note(false, format!("a mark that another role owns; to remove it, run: {statement}"));
        }
    }
    let (letters, checkpoint) = (name.dead_letter_topic(), name.checkpoint_topic());
    if cluster.partitions(&letters).await?.is_some() {
        let open = DeadLetters::read(cluster).await?.open().count();
        if plan.note(made.dead_letter_topic, format!("topic {letters}, with {open} dead letters")) {
            cluster.delete(&letters).await?;
        }
    }
    let receipts = name.receipt_topic();
    if cluster.partitions(&receipts).await?.is_some()
        && plan.note(made.receipt_topic, format!("topic {receipts}"))
    {
        cluster.delete(&receipts).await?;
    }
    if cluster.partitions(&checkpoint).await?.is_some() {
        let gaps = stored.iter().flatten().map(|state| state.gaps.len()).sum::<usize>();
        let with_gaps = if gaps > 0 { format!(", with {gaps} open gaps") } else { String::new() };
        if plan.note(made.checkpoint_topic, format!("topic {checkpoint}{with_gaps}")) {
            cluster.delete(&checkpoint).await?;
        } else if !made.checkpoint_topic
            && stored.is_some()
            && plan.note(true, format!("the checkpoint in topic {checkpoint}{with_gaps}"))
        {
            let (mut sink, latest) = Sink::lead(cluster, refusals).await?;
            sink.commit(latest.writer.erase()).await?;
        }
    }
    Ok(plan)
}
