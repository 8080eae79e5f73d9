//! The relay: its supervisor, its session from start-up to the one loop, and the jobs that share its
//! mapping and its sending code. It joins `walpost-postgres` to `walpost-kafka`.

mod decoder;
mod meters;
pub mod operate;
mod post;
mod pour;
mod prepared;
pub mod repair;
mod seat;
mod session;
mod supervisor;

use walpost_core::outbox::Outbox;
use walpost_kafka::Kafka;
use walpost_postgres::Postgres;
use walpost_runtime::{Monitor, Reload, Until, monitor, retrying};

#[derive(Clone)]
pub struct Relay {
    pub postgres: Reload<Postgres>,
    pub kafka: Reload<Kafka>,
    pub outboxes: Vec<Outbox>,
}

impl Relay {
    fn longest_delete_after(&self) -> Option<std::time::Duration> {
        self.outboxes.iter().filter_map(Outbox::delete_after).max()
    }
}
