//! The leader's seat: the lock, and the connections that whoever holds it works with.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use tracing::info;
use walpost_core::{
    Error, Result,
    guards::{self, Alarm, Observed, Stored},
};
use walpost_kafka::{
    Cluster,
    checkpoints::{self, Latest},
};
use walpost_postgres::{
    Connection, Leader, Primary,
    catalog::{Observer, Settings},
    slot,
};

use crate::{Monitor, Relay, monitor::Role};

/// A leader writes a checkpoint each second for as long as its server answers.
const SILENCE: Duration = Duration::from_secs(3);

/// A copy that has failed counts as a standby once another has led for this long.
const SETTLED_AFTER: Duration = Duration::from_secs(8);

pub struct Seat {
    pub leader: Leader,
    pub desk: Desk,
}

/// All but the lock, so that it can be used while the lock is kept alive.
pub struct Desk {
    pub primary: Primary,
    pub connection: Connection,
    pub observer: Observer,
    pub cluster: Cluster,
}

#[derive(Clone, Copy)]
pub enum Wait<'a> {
    AsStandby(&'a Monitor),
    /// For a command that must not run beside a relay, and that names itself so.
    Briefly(&'static str),
}

impl Seat {
    pub async fn take(relay: &Relay, wait: Wait<'_>) -> Result<Self> {
        let (postgres, kafka) = ((relay.postgres)()?, (relay.kafka)()?);
        let (primary, mut connection) = Primary::find(&postgres).await?;
        Settings::read(&mut connection).await?.require_fit(&primary)?;
        drop(connection);

        let (start, mut announced) = (Instant::now(), false);
        let waiting = || match wait {
            Wait::Briefly(command) if start.elapsed() > Duration::from_secs(8) => {
                Err(Error::config(format!("a relay is at work on slot {}", postgres.slot))
                    .help(format!("stop it and its standbys, then run `walpost {command}` again")))
            }
            Wait::AsStandby(monitor) => {
                if !std::mem::replace(&mut announced, true) {
                    info!("standing by: another copy leads on slot {}", postgres.slot);
                }
                // Copies that take turns at failing are no healthy standbys to each other.
                if start.elapsed() > SETTLED_AFTER || monitor.health().error.is_none() {
                    monitor.progress(Role::Standby);
                }
                Ok(())
            }
            _ => Ok(()),
        };
        // A command looks more often than a standby, so that it gets the lock between a relay's tries.
        let every = Duration::from_millis(if matches!(wait, Wait::AsStandby(_)) { 200 } else { 10 });
        let mut leader = Leader::elect(primary.clone(), every, waiting).await?;

        let observer = Observer::new(&primary, leader.lineage().await?, &kafka.name, &relay.outboxes);
        // A standby may have waited for longer than its secrets last.
        let cluster = leader.holding(Cluster::connect(&(relay.kafka)()?)).await?;
        Ok(Self { leader, desk: Desk { connection: primary.connect().await?, primary, observer, cluster } })
    }
}

impl Desk {
    pub async fn observe(&mut self) -> Result<Observed> {
        let seen = self.observer.observe(&mut self.connection).await?;
        seen.slot.iter().try_for_each(|slot| slot::require_usable(slot, &self.primary.postgres))?;
        Ok(seen)
    }

    /// Makes sure that no relay of this name is at work, and returns its settled checkpoint.
    ///
    /// The lock proves that only for its own server. A clone has the same history, and its own lock.
    pub async fn await_vacancy(&self, mut latest: Latest, seen: &Observed) -> Result<Latest> {
        let start = Instant::now();
        let mut changed = start;
        while matches!(&latest.stored, Some(Ok(stored)) if stored.server != seen.server || stored.history != seen.history)
        {
            if changed.elapsed() > SILENCE {
                break;
            }
            if changed > start + 2 * SILENCE {
                let name = &self.cluster.kafka.name;
                return Err(Error::halt(format!("a relay named {name} is at work on another database or server"))
                    .detail("this one is a clone or a namesake of it; nothing was changed")
                    .help("give this relay its own --name; if this database replaces the other, stop that relay and run `walpost recover`"));
            }
            sleep(SILENCE / 10).await;
            let now = checkpoints::peek(&self.cluster).await?;
            if now.offset != latest.offset {
                changed = Instant::now();
            }
            latest = now;
        }
        Ok(latest)
    }
}

/// The alarms as one without the lock sees them. While a relay is at work, the checkpoint that an
/// onlooker reads can be older than the slot.
pub fn onlooker_alarms(stored: &Stored, seen: &Observed, running: bool) -> Vec<Alarm> {
    let mut alarms = guards::decide(stored, seen).err().unwrap_or_default();
    alarms.retain(|alarm| !(running && matches!(alarm, Alarm::SlotAhead { .. } | Alarm::Restored { .. })));
    alarms
}
