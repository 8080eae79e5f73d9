//! Reads the receipt topic, whose format is in [`walpost_core::formats::receipt`]. Only a
//! [`Sink`](crate::Sink) writes it.

use std::{ops::ControlFlow, time::Duration};

use rdkafka::Message;
use walpost_core::{Error, Result, formats::receipt::Receipt};

use crate::{Cluster, TopicRules, reader::OffsetRange};

/// How long receipts outlast twice their age, for a relay that was down.
const MARGIN: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const ROWS_PER_READ: usize = 50_000;

/// Creates the topic unless it was made in advance, and says whether it did. `age` is the longest
/// `delete_after`.
pub async fn ensure_topic(cluster: &Cluster, age: Duration) -> Result<bool> {
    let (topic, retention) = (cluster.kafka.name.receipt_topic(), retention_ms(age).to_string());
    let config = [("cleanup.policy", "delete"), ("retention.ms", &retention), ("retention.bytes", "-1")];
    let made = cluster.ensure_own(&topic, &config).await?;
    cluster.rules(&topic).await?.map_or(Ok(()), |rules| require_lasting(&topic, &rules, age)).map(|()| made)
}

pub fn require_lasting(topic: &str, rules: &TopicRules, age: Duration) -> Result<()> {
    if rules.compacted || rules.retention.is_some_and(|retention| retention <= age) {
        return Err(Error::config(format!("topic {topic} drops receipts before delete_after needs them"))
            .help(format!(
                "set its cleanup.policy to delete and its retention.ms to {}",
                retention_ms(age)
            )));
    }
    Ok(())
}

fn retention_ms(age: Duration) -> i64 {
    age.saturating_mul(2).saturating_add(MARGIN).as_millis().try_into().unwrap_or(-1)
}

/// The offset of the next receipt to be written.
pub async fn end(cluster: &Cluster) -> Result<i64> {
    let topic = cluster.kafka.name.receipt_topic();
    match cluster.partitions(&topic).await? {
        Some(_) => Ok(cluster.extent(&topic, 0).await?.end),
        None => Ok(0),
    }
}

#[derive(Default)]
pub struct Due {
    pub receipts: Vec<Receipt>,
    /// Where the next read begins.
    pub next: i64,
    /// More may be due at once.
    pub more: bool,
    rows: usize,
    unreadable: bool,
}

/// An outbox's receipts from offset `from` on that were written before `cutoff`, in milliseconds
/// since 1970.
pub async fn due(cluster: &Cluster, outbox_id: &str, from: i64, cutoff: i64) -> Result<Due> {
    let topic = cluster.kafka.name.receipt_topic();
    let outbox_id = outbox_id.to_owned();
    let mut offsets = cluster.stable_extent(&topic, 0).await?;
    // An offset past the end is from a topic that has been made anew.
    if from <= offsets.end {
        offsets.start = offsets.start.max(from);
    }
    let due = Due { next: offsets.end, ..Due::default() };
    let due =
        cluster.fold_until(&topic, vec![OffsetRange { partition: 0, offsets }], due, move |due, message| {
            due.more = due.rows >= ROWS_PER_READ;
            if !due.more && message.timestamp().to_millis() < Some(cutoff) {
                if message.key() != Some(outbox_id.as_bytes()) {
                    return ControlFlow::Continue(());
                }
                match Receipt::decode(message.payload().unwrap_or_default()) {
                    Some(receipt) => {
                        due.rows += receipt.keys.len();
                        due.receipts.push(receipt);
                        return ControlFlow::Continue(());
                    }
                    None => due.unreadable = true,
                }
            }
            due.next = message.offset();
            ControlFlow::Break(())
        });
    match due.await? {
        Due { unreadable: true, next, .. } => Err(Error::halt(format!(
            "offset {next} of {topic} holds a receipt that this release cannot read"
        ))
        .help("run the release that wrote it, or a later one")),
        due => Ok(due),
    }
}
