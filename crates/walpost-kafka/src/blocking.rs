//! librdkafka's blocking calls: where they run, and how long they may take.

use std::time::Duration;

use walpost_core::{Error, Result};

/// How long one request to a broker may take.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs one of librdkafka's blocking calls off the runtime's thread.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(call)
        .await
        .map_err(|error| Error::transient(format!("a Kafka call failed: {error}")))?
}
