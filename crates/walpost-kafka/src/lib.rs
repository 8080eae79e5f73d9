//! walpost's side of Kafka: the courier that sends records and commits checkpoints, and the readers
//! of checkpoints, dead letters and topics. It knows nothing of PostgreSQL.

pub mod checkpoints;
mod cluster;
mod config;
mod context;
mod courier;
mod detached;
pub mod inspect;
pub mod letters;
pub mod partition;
pub mod reader;
pub mod receipts;
mod token;

pub use cluster::{Cluster, Topic, TopicRules};
pub use config::{Delivery, Kafka, KafkaConfig, NewTopics};
pub use context::Context;
pub use courier::{Courier, Lessons, Outcome};
pub use token::TokenSource;

pub use detached::Detached;
use walpost_core::{Error, Result};

/// Runs one of librdkafka's blocking calls off the runtime's thread.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(call)
        .await
        .map_err(|error| Error::transient(format!("a Kafka call failed: {error}")))?
}
