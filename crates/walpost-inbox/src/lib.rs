//! The inbox: Kafka topics into PostgreSQL, with exactly-once effect.
//!
//! The `feed` takes records from the partitions that the consumer group gives this copy. The
//! `writer` hands them to a [`Handler`] in the transaction that stores their offsets and event ids.
//! The group only shares the work: `store::offsets` alone decides what is applied.

mod config;
mod feed;
mod handler;
mod metrics;
mod record;
mod session;
mod store;
mod writer;

pub use config::{InboxConfig, Settings, Target};
pub use handler::{Function, Handler, Table, restore_settings};
pub use metrics::Metrics;
pub use record::Record;
pub use store::{binary::Array, schema::Schema};
use tokio_util::sync::CancellationToken;
use walpost_core::Result;
use walpost_kafka::Kafka;
use walpost_postgres::Postgres;
use walpost_relay::{Dial, Until, retrying};

pub struct Inbox {
    pub postgres: Dial<Postgres>,
    pub kafka: Dial<Kafka>,
    pub settings: Settings,
    pub metrics: Metrics,
}

impl Inbox {
    /// Consumes until `stop` is cancelled or, with [`Until::Drained`], until it has caught up.
    pub async fn run(&self, mut handler: impl Handler, until: Until, stop: &CancellationToken) -> Result<()> {
        let outcome = retrying(stop, async |_| session::run(self, &mut handler, until, stop).await).await;
        outcome.map(drop).map_err(|error| error.context(format!("inbox {}", self.settings.group)))
    }
}
