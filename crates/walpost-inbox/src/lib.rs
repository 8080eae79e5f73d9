//! The inbox: Kafka topics into PostgreSQL, with exactly-once effect.
//!
//! The `consumer` takes records from the partitions that the consumer group gives this copy. The
//! `writer` hands them to a [`Handler`] in the transaction that stores their offsets and event ids.
//! The group only shares the work: `store::offsets` alone decides what is applied.

mod check;
mod config;
mod consumer;
mod handler;
mod metrics;
mod monitor;
mod record;
mod session;
mod store;
mod writer;

pub use config::{HandlerConfig, InboxConfig, Settings};
pub use handler::{Function, Handler, Table, restore_settings};
pub use monitor::{JobMonitor, ProcessMonitor};
pub use record::Record;
use session::End;
pub use store::{binary::Array, schema::Schema};
use tokio_util::sync::CancellationToken;
use walpost_core::Result;
use walpost_kafka::Kafka;
use walpost_postgres::Postgres;
use walpost_runtime::{Reload, Until, interrupted};

/// One `[[inbox]]` section, on its servers.
pub struct Inbox {
    postgres: Reload<Postgres>,
    kafka: Reload<Kafka>,
    settings: Settings,
}

impl Inbox {
    pub fn new(postgres: Reload<Postgres>, kafka: Reload<Kafka>, settings: Settings) -> Self {
        Self { postgres, kafka, settings }
    }

    /// Consumes until `stop` is cancelled or, with [`Until::Drained`], until it has caught up. A
    /// drain that is stopped before that is [`interrupted`].
    pub async fn run(
        &self,
        mut handler: impl Handler,
        until: Until,
        process: &ProcessMonitor,
        stop: &CancellationToken,
    ) -> Result<()> {
        let group = &self.settings.group;
        let job = process.add_job();
        let metrics = process.metrics.of(group);
        let mut end = End::Stopped;
        let attempt = async || {
            let outcome = session::run(self, &mut handler, until, (job, &metrics), stop).await;
            end = outcome.map_err(|error| error.context(format!("inbox {group}")))?;
            Ok(())
        };
        job.supervise(stop, attempt).await?;
        if until == Until::Drained && end != End::Drained {
            return Err(interrupted());
        }
        Ok(())
    }
}
