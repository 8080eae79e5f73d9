//! walpost's side of Kafka: the courier that sends records and commits checkpoints, and the readers
//! of checkpoints, dead letters and topics. It knows nothing of PostgreSQL.

pub mod checkpoints;
mod cluster;
mod config;
mod context;
mod courier;
pub mod inspect;
pub mod letters;
pub mod partition;
pub mod reader;

pub use cluster::{Cluster, Topic, TopicRules};
pub use config::{Delivery, Kafka, KafkaConfig, NewTopics};
pub use context::Context;
pub use courier::{Courier, Lessons, Outcome};

use walpost_core::{Error, Result};

/// Runs one of librdkafka's blocking calls off the runtime's thread.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(call)
        .await
        .map_err(|error| Error::transient(format!("a Kafka call failed: {error}")))?
}

/// Closing a client waits for its threads, which nothing else should wait for.
struct Detached<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Detached<T> {
    fn new(client: T) -> Self {
        Self(Some(client))
    }
}

impl<T: Send + 'static> std::ops::Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

impl<T: Send + 'static> Drop for Detached<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        std::thread::spawn(move || drop(client));
    }
}
