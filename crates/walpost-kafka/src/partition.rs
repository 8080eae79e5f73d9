//! Picks a key's partition, with librdkafka's own hash functions.
#![allow(unsafe_code)]

use std::ptr::{null, null_mut};

use rdkafka::bindings::{
    rd_kafka_msg_partitioner_consistent, rd_kafka_msg_partitioner_fnv1a, rd_kafka_msg_partitioner_murmur2,
};
use walpost_core::{Record, outbox::Partitioner};

/// `None` for a record with neither a key nor a partition of its own, which may go anywhere.
pub fn of(record: &Record, partitioner: Partitioner, partitions: i32) -> Option<i32> {
    record.partition.or_else(|| {
        let key = record.partition_key.get().or(record.key.get())?;
        let hash = match partitioner {
            Partitioner::Murmur2 => rd_kafka_msg_partitioner_murmur2,
            Partitioner::Crc32 => rd_kafka_msg_partitioner_consistent,
            Partitioner::Fnv1a => rd_kafka_msg_partitioner_fnv1a,
        };
        // SAFETY: these three read only the key and the count, which is above zero.
        Some(unsafe {
            hash(null(), key.as_ptr().cast(), key.len(), partitions.max(1), null_mut(), null_mut())
        })
    })
}
