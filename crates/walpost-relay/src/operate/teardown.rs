//! Removes what walpost made for a relay, and only that.

use serde::Serialize;
use walpost_core::{Result, checkpoint::Made};
use walpost_kafka::{Refusals, Sink, checkpoints, letters::DeadLetters};
use walpost_postgres::{publication, slot};

use crate::{
    Relay,
    seat::{Desk, Seat, Wait},
};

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
    pub async fn teardown(&self, execute: bool, lessons: &mut Refusals) -> Result<Teardown> {
        let Seat { mut leader, mut desk } = Seat::take(self, Wait::Briefly("teardown")).await?;
        leader.holding(teardown(&mut desk, execute, lessons)).await
    }
}

/// The checkpoint goes last, since it says what is ours should this be cut short.
async fn teardown(desk: &mut Desk, execute: bool, lessons: &mut Refusals) -> Result<Teardown> {
    let (latest, seen) = (checkpoints::peek(&desk.cluster).await?, desk.observe().await?);
    let namesake = matches!(&latest.stored, Some(Ok(stored)) if !stored.history.same_source(&seen.history));
    let stored = if namesake { None } else { desk.await_vacancy(latest, &seen).await?.stored };
    let made: Made =
        stored.clone().and_then(Result::ok).map(|stored| stored.made).or(seen.mark).unwrap_or_default();
    let Desk { connection, cluster, primary, .. } = desk;
    let (postgres, name) = (&primary.postgres, &cluster.kafka.name);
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
        let ours =
            made.publication && !publication::is_shared(connection, &postgres.publication, name).await?;
        if plan.note(ours, format!("publication {}", postgres.publication)) {
            publication::remove(connection, &postgres.publication).await?;
        } else if !ours
            && seen.mark.is_some()
            && plan.note(true, "walpost's line in the publication's comment".into())
        {
            publication::mark(connection, &postgres.publication, name, None).await?;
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
        if plan.note(made.checkpoint_topic, format!("topic {checkpoint}")) {
            cluster.delete(&checkpoint).await?;
        } else if !made.checkpoint_topic
            && stored.is_some()
            && plan.note(true, format!("the checkpoint in topic {checkpoint}"))
        {
            Sink::lead(cluster, lessons).await?.0.commit(checkpoints::records(None)).await?;
        }
    }
    Ok(plan)
}
