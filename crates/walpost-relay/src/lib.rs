//! The relay: its supervisor, its session from start-up to the one loop, and the jobs that share its
//! mapping and its sending code. It joins `walpost-postgres` to `walpost-kafka`.

mod decoder;
mod meters;
pub mod monitor;
pub mod operate;
mod post;
mod pour;
mod prepared;
pub mod repair;
mod seat;
mod session;
mod supervisor;

use std::sync::Arc;

pub use monitor::Monitor;
pub use supervisor::{Until, retrying};
use walpost_core::{Result, outbox::Outbox};
use walpost_kafka::Kafka;
use walpost_postgres::Postgres;

/// Gives a server's settings, anew for each connection, so that a rotated secret is picked up.
pub type Dial<Server> = Arc<dyn Fn() -> Result<Server> + Send + Sync>;

#[derive(Clone)]
pub struct Relay {
    pub postgres: Dial<Postgres>,
    pub kafka: Dial<Kafka>,
    pub outboxes: Vec<Outbox>,
}

impl Relay {
    fn longest_delete_after(&self) -> Option<std::time::Duration> {
        self.outboxes.iter().filter_map(Outbox::delete_after).max()
    }
}
