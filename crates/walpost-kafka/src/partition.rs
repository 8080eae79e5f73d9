//! Picks a key's partition, with librdkafka's own hash functions.

use walpost_core::{Record, outbox::Partitioner};

use crate::ffi;

/// `None` for a record with neither a key nor a partition of its own, which may go anywhere.
pub fn of(record: &Record, partitioner: Partitioner, partitions: i32) -> Option<i32> {
    record.partition.or_else(|| {
        let key = record.partition_key.get().or(record.key.get())?;
        Some(ffi::partition_for_key(key, partitioner, partitions))
    })
}
