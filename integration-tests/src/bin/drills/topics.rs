//! The actions on Kafka's topics, and the reading of dead letters.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{
    drill::Drill,
    history::Id,
    journal::{CauseKind, Reread, Verdict},
};

/// Has the cleaner get to a topic's records within seconds.
const EAGERLY: [(&str, &str); 3] =
    [("segment.ms", "1000"), ("segment.index.bytes", "4096"), ("min.cleanable.dirty.ratio", "0.01")];

impl Drill {
    /// Drops all that the consumer has recorded.
    pub fn expire_records(&mut self) -> bool {
        for (partition, recorded) in (0..).zip(self.recorder.poll()) {
            self.kafka.expire(&self.name, partition, recorded);
        }
        true
    }

    /// The lag leaves the consumer time to fetch each record.
    pub fn compact_events(&mut self) -> bool {
        let policy = [("cleanup.policy", "compact,delete"), ("min.compaction.lag.ms", "4000")];
        self.kafka.configure_topic(&self.name, &[&policy[..], &EAGERLY].concat());
        true
    }

    pub fn compact_checkpoints(&mut self) -> bool {
        let topics = self.own_topics("_main", ".checkpoint");
        for topic in &topics {
            self.kafka.configure_topic(topic, &[&[("cleanup.policy", "compact")], &EAGERLY[..]].concat());
        }
        !topics.is_empty()
    }

    pub fn add_kafka_partition(&mut self) -> bool {
        let partitions = self.recorder.partitions() + 1;
        self.kafka.grow_topic(&self.name, partitions);
        self.recorder.follow(partitions);
        true
    }

    pub fn lose_checkpoint(&mut self) -> Verdict<bool> {
        // Together with either of these, it would leave nothing by which walpost could tell.
        let last_trace =
            self.has_cause(CauseKind::SlotAhead) || self.has_cause(CauseKind::PublicationDropped);
        let topics = self.own_topics("_main", ".checkpoint");
        if !self.established || last_trace || topics.is_empty() {
            return Ok(false);
        }
        // Only the checkpoint can tell which table an old name means.
        if self.outboxes.values().any(|outbox| outbox.configured && outbox.configured_table != outbox.table) {
            self.reconfigure(|drill| {
                for outbox in drill.outboxes.values_mut() {
                    outbox.configured_table = outbox.table.clone();
                }
            })?;
            return self.lose_checkpoint();
        }
        if let Some(confirmed) = self.confirmed_of_main_slot() {
            self.journal.rereads.push(Reread { confirmed, until: None });
        }
        self.forget_removed_outboxes();
        for id in Id::MAIN {
            self.outbox(id).delivered_until = 0;
        }
        self.cause(CauseKind::CheckpointLost, &Id::MAIN);
        self.open_gaps.clear();
        self.note_broken_session();
        self.kafka.request_deletion(&topics);
        Ok(true)
    }

    /// The topics of each name that a service has had.
    fn own_topics(&self, service: &str, suffix: &str) -> Vec<String> {
        let mut topics = self.recorder.topics_with(&format!("{}{service}", self.name));
        topics.retain(|topic| topic.ends_with(suffix));
        topics
    }

    /// The events that were set aside, read in the format that the manual gives.
    pub fn dead_letters(&self) -> BTreeSet<u64> {
        let topics = self.own_topics("", ".dead-letters");
        let records = topics.iter().flat_map(|topic| self.kafka.read(topic));
        let letters = records.filter(|record| record.header("walpost.letter").is_some());
        let uid = |body: Value| {
            let place = body["columns"].as_array()?.iter().position(|column| column["name"] == "uid")?;
            body["cells"][place].as_str()?.parse().ok()
        };
        letters
            .map(|letter| serde_json::from_str(letter.value_text()).ok().and_then(uid).unwrap_or(0))
            .collect()
    }
}
