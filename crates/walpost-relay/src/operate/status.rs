//! How a relay stands, as its servers tell it. It takes no lock and writes nothing.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use tokio::time::timeout;
use walpost_core::{Error, RelayName, Result, SlotName, checkpoint::Checkpoint, guards::Observed};
use walpost_kafka::{Cluster, Kafka, checkpoints, letters::DeadLetters};
use walpost_postgres::{Leader, Lineage, LockHolder, Primary, catalog::Observer, slot::Standing};

use crate::{Relay, seat::onlooker_alarms};

#[derive(Debug, Serialize)]
pub struct Status {
    pub name: RelayName,
    pub slot: SlotName,
    pub leader: Option<LockHolder>,
    /// These four are `None` without a slot.
    pub lag_seconds: Option<f64>,
    pub lag_bytes: Option<u64>,
    pub retained_wal_bytes: Option<u64>,
    /// Also `None` if `max_slot_wal_keep_size` sets no limit.
    pub wal_headroom_bytes: Option<i64>,
    pub checkpoint: Option<Checkpoint>,
    pub checkpoint_written_at: Option<Timestamp>,
    pub dead_letters: Option<usize>,
    /// The alarms that stop the relay, and what could not be found out.
    pub problems: Vec<String>,
}

impl Relay {
    pub async fn status(&self) -> Result<Status> {
        let (postgres, kafka) = ((self.postgres)()?, (self.kafka)()?);
        let (primary, mut connection) = Primary::find(&postgres).await?;
        let standing = Standing::read(&mut connection, &postgres.slot).await?;
        let mut status = Status {
            name: kafka.name.clone(),
            slot: postgres.slot.clone(),
            leader: Leader::holder(&mut connection, &postgres.slot).await?,
            lag_seconds: None,
            lag_bytes: standing.as_ref().map(Standing::lag_bytes),
            retained_wal_bytes: standing.as_ref().and_then(Standing::retained_bytes),
            wal_headroom_bytes: standing.as_ref().and_then(|standing| standing.headroom_bytes),
            checkpoint: None,
            checkpoint_written_at: None,
            dead_letters: None,
            problems: Vec::new(),
        };
        // A role that may only watch cannot learn the history, and so gets no word on alarms.
        let seen = match Lineage::of(&primary).await {
            Ok(lineage) => Some(
                Observer::new(&primary, lineage, &kafka.name, &self.outboxes)
                    .observe(&mut connection)
                    .await?,
            ),
            Err(_) => None,
        };
        if let Err(error) = status.ask_kafka(&kafka, seen.as_ref()).await {
            status.problems.push(error.to_string());
        }
        status.lag_seconds = standing.and_then(|standing| match status.checkpoint.as_ref() {
            _ if standing.lag_bytes() == 0 => Some(0.0),
            stored => Some(standing.now.duration_since(stored?.delivered_until?).as_secs_f64().max(0.0)),
        });
        Ok(status)
    }
}

impl Status {
    async fn ask_kafka(&mut self, kafka: &Kafka, seen: Option<&Observed>) -> Result<()> {
        let cluster = Cluster::connect(kafka).await?;
        let latest = checkpoints::peek(&cluster).await?;
        let alarms = seen.map(|seen| onlooker_alarms(&latest.stored, seen, self.leader.is_some()));
        self.problems.extend(alarms.iter().flatten().map(ToString::to_string));
        self.checkpoint_written_at = latest.written_at.and_then(|at| Timestamp::from_millisecond(at).ok());
        self.checkpoint = latest.stored.and_then(Result::ok);
        let shelf = timeout(Duration::from_secs(10), DeadLetters::read(&cluster)).await;
        self.dead_letters = Some(
            shelf
                .map_err(|_| Error::transient("the dead letters could not be counted in time"))??
                .open()
                .count(),
        );
        Ok(())
    }
}
