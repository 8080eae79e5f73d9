//! Reads the checkpoint topic. Only the [`Sink`](crate::Sink) writes it.

use std::ops::Range;

use rdkafka::Message;
use walpost_core::{
    Result,
    checkpoint::{Checkpoint, StateRecord},
    guards::Stored,
};

use crate::{Cluster, reader::OffsetRange};

const CHECKPOINT_KEY: &str = "checkpoint";
/// A new leader writes a record with this key, to learn where the topic truly ends.
pub(crate) const FENCE_KEY: &[u8] = b"fence";

#[derive(Debug, Default)]
pub struct Latest {
    pub stored: Stored,
    /// Grows with each checkpoint, so it shows whether a leader is at work.
    pub offset: i64,
    /// When it was written, in milliseconds since 1970.
    pub written_at: Option<i64>,
}

/// The records that store `checkpoint`, or that erase the stored one.
pub fn records(checkpoint: Option<&Checkpoint>) -> Vec<StateRecord> {
    vec![(CHECKPOINT_KEY.to_owned(), checkpoint.map(Checkpoint::encode))]
}

/// Creates the topic unless it was made in advance, and says whether it did.
pub async fn ensure_topic(cluster: &Cluster) -> Result<bool> {
    // Only closed segments are compacted, so they are kept small.
    let config = [("cleanup.policy", "compact"), ("segment.bytes", "52428800")];
    cluster.ensure_own(&cluster.kafka.name.checkpoint_topic(), &config).await
}

/// The checkpoint as an onlooker sees it: it disturbs no one, and may be a commit behind.
pub async fn peek(cluster: &Cluster) -> Result<Latest> {
    let topic = cluster.kafka.name.checkpoint_topic();
    if cluster.partitions(&topic).await?.is_none() {
        return Ok(Latest::default());
    }
    last_in(cluster, cluster.stable_extent(&topic, 0).await?).await
}

/// The last checkpoint before the fence record at `fence`. Kafka has acknowledged that record, so
/// no broker with an old view of the topic can make us miss one.
pub(crate) async fn before_fence(cluster: &Cluster, fence: i64) -> Result<Latest> {
    let start = cluster.stable_extent(&cluster.kafka.name.checkpoint_topic(), 0).await?.start;
    last_in(cluster, start..fence + 1).await
}

/// Reads backwards in doubling windows, so that a start does not grow with the topic.
async fn last_in(cluster: &Cluster, mut offsets: Range<i64>) -> Result<Latest> {
    let topic = cluster.kafka.name.checkpoint_topic();
    let mut window = 32;
    while !offsets.is_empty() {
        let start = offsets.start.max(offsets.end - window);
        let range = vec![OffsetRange { partition: 0, offsets: start..offsets.end }];
        let found = cluster.fold(&topic, range, None, |last, message| {
            if message.key() != Some(FENCE_KEY) {
                let (offset, written_at) = (message.offset(), message.timestamp().to_millis());
                *last =
                    Some(Latest { stored: message.payload().map(Checkpoint::decode), offset, written_at });
            }
        });
        if let Some(latest) = found.await? {
            return Ok(latest);
        }
        (offsets.end, window) = (start, window * 2);
    }
    Ok(Latest::default())
}
