//! Follows the open gaps in Kafka, since anyone may close one.

use std::time::Duration;

use tokio::time::sleep;
use walpost_core::{Result, formats::state::Gap};
use walpost_kafka::{Cluster, checkpoints};

pub const EVERY: Duration = Duration::from_secs(2);

/// Calls `show` now and then, until it says false. Without a readable checkpoint the gaps are not known.
pub async fn follow(cluster: &Cluster, mut show: impl FnMut(&[Gap]) -> bool) -> Result<()> {
    let mut latest = checkpoints::peek(cluster).await?;
    while latest.state().is_none_or(|state| show(&state.gaps)) {
        sleep(EVERY).await;
        checkpoints::refresh_gaps(cluster, &mut latest).await?;
    }
    Ok(())
}
