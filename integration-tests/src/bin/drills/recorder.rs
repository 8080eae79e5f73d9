//! The consumer that records a history's topic before anything in it expires. librdkafka fetches in
//! the background, so the records are safe in its queue between two polls.

use std::time::Duration;

use integration_tests::{DEADLINE, Kafka, Received, eventually};
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
};

use crate::journal::{Record, Time};

pub struct Recorder {
    topic: String,
    partitions: i32,
    consumer: BaseConsumer,
    /// Has no assignment, so that its questions do not queue behind a fetch.
    observer: BaseConsumer,
    pub records: Vec<Record>,
}

impl Recorder {
    pub fn new(kafka: &Kafka, topic: &str, partitions: i32) -> Self {
        let mut config = kafka.client();
        config.set("group.id", "drills").set("enable.auto.commit", "false");
        // A few fetches a second, and not one for each commit.
        config.set("fetch.min.bytes", "1000000").set("fetch.wait.max.ms", "250");
        let mut recorder = Self {
            topic: topic.into(),
            partitions: 0,
            consumer: config.set("isolation.level", "read_committed").create().unwrap(),
            observer: kafka.consumer("read_uncommitted"),
            records: Vec::new(),
        };
        recorder.follow(partitions);
        recorder
    }

    pub fn partitions(&self) -> i32 {
        self.partitions
    }

    /// Takes up the partitions that the topic has gained.
    pub fn follow(&mut self, partitions: i32) {
        for client in [&self.observer, &self.consumer] {
            eventually("the topic has its partitions", || {
                let metadata = client.fetch_metadata(Some(&self.topic), DEADLINE).unwrap();
                metadata.topics()[0].partitions().len() == partitions as usize
            });
        }
        let mut gained = TopicPartitionList::new();
        for partition in self.partitions..partitions {
            gained.add_partition_offset(&self.topic, partition, Offset::Offset(0)).unwrap();
        }
        self.consumer.incremental_assign(&gained).unwrap();
        self.partitions = partitions;
    }

    /// Each partition's next offset, with open transactions counted.
    pub fn ends(&self) -> Vec<i64> {
        let end = |partition| {
            let mut extent = None;
            eventually("the broker tells a partition's end", || {
                extent = self.observer.fetch_watermarks(&self.topic, partition, DEADLINE).ok();
                extent.is_some()
            });
            extent.unwrap().1
        };
        (0..self.partitions).map(end).collect()
    }

    /// Records what has come, and returns the offset up to which each partition is recorded.
    pub fn poll(&mut self) -> Vec<i64> {
        while let Some(polled) = self.consumer.poll(Duration::from_millis(5)) {
            // A partition that is new can be unknown for a moment.
            if let Ok(message) = polled {
                self.records.push(record(&Received::from(&message)));
            }
        }
        let positions = self.consumer.position().unwrap();
        let position = |partition| match positions.find_partition(&self.topic, partition).unwrap().offset() {
            Offset::Offset(offset) => offset,
            _ => 0,
        };
        (0..self.partitions).map(position).collect()
    }

    /// The names of all topics that contain `part`.
    pub fn topics_with(&self, part: &str) -> Vec<String> {
        let metadata = self.observer.fetch_metadata(None, DEADLINE).unwrap();
        let names = metadata.topics().iter().map(|topic| topic.name());
        names.filter(|name| name.contains(part)).map(str::to_owned).collect()
    }
}

fn record(received: &Received) -> Record {
    Record {
        // No event has the number 0, so the oracle reports such a record.
        uid: received.header("id").and_then(|uid| uid.parse().ok()).unwrap_or(0),
        key: received.key_text().into(),
        value: received.value_text().into(),
        partition: received.partition,
        offset: received.offset,
        sent: received.timestamp as Time * 1000,
        backfilled: received.header("position").is_none(),
        late: received.header("walpost.late").is_some(),
    }
}
