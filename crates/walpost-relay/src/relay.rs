//! A relay, as its config describes it.

use std::{sync::Arc, time::Duration};

use walpost_core::{SlotName, outbox::Outbox};
use walpost_kafka::Kafka;
use walpost_postgres::Postgres;
use walpost_runtime::Reload;

#[derive(Clone)]
pub struct Relay {
    pub postgres: Reload<Postgres>,
    pub kafka: Reload<Kafka>,
    pub outboxes: Vec<Outbox>,
    pub allowed_topics: Option<Vec<String>>,
    /// The backfill was chosen for this very start, and not by a config that has been there for long.
    pub backfill_confirmed: bool,
}

impl Relay {
    pub(crate) fn longest_delete_after(&self) -> Option<Duration> {
        self.outboxes.iter().filter_map(Outbox::delete_after).max()
    }

    pub(crate) fn on_slot(&self, slot: SlotName) -> Self {
        let reload = self.postgres.clone();
        let postgres = move || {
            let mut postgres = reload()?;
            postgres.slot = slot.clone();
            Ok(postgres)
        };
        Self { postgres: Arc::new(postgres), ..self.clone() }
    }
}
