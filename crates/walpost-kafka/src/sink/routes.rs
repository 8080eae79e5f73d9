//! What the sink knows of each topic that it sends to.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;
use walpost_core::{BadEvent, Error, Record, Result, outbox::Partitioner};

use super::{
    producer::Producer,
    refusals::{self, Outcome},
};
use crate::{Cluster, Topic, TopicRules, partition};

/// How long a broker gets to create a topic on its own.
const AUTO_CREATION: Duration = Duration::from_secs(2);
const REFRESH_EVERY: Duration = Duration::from_secs(30);
/// Records without a key stay with one partition for this many bytes, as in the Java client.
const STICKY_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Routes {
    routes: HashMap<String, Route>,
    /// Oldest first.
    looked_up: VecDeque<(Instant, String)>,
    refreshing: Option<AbortOnDropHandle<Result<Topic>>>,
}

pub struct Route {
    partitions: i32,
    pub rules: TopicRules,
    keyless_bytes: usize,
}

impl Routes {
    pub fn get(&mut self, topic: &str) -> Option<&mut Route> {
        self.routes.get_mut(topic)
    }

    /// Learns of a topic, or learns anew. Returns why records cannot go there yet.
    pub async fn resolve(
        &mut self,
        topic: &str,
        cluster: &Cluster,
        producer: &Producer,
    ) -> Result<Option<Outcome>> {
        let start = Instant::now();
        let (partitions, rules) = loop {
            let (found, rules) = tokio::try_join!(producer.look_up(topic), cluster.rules(topic))?;
            match found {
                // The topic may have come into being between the two answers.
                Topic::Partitions(count) if rules.is_none() => {
                    break (count, cluster.rules(topic).await?.unwrap_or_default());
                }
                Topic::Partitions(count) => break (count, rules.unwrap_or_default()),
                Topic::Denied => return Ok(Some(Outcome::Blocked(refusals::denied(topic)))),
                Topic::Missing if start.elapsed() < AUTO_CREATION => {
                    sleep(Duration::from_millis(5) + start.elapsed() / 4).await
                }
                Topic::Missing => {
                    let missing = Error::transient(format!("topic {topic} does not exist"))
                        .help("create it, or set create_topics under [kafka]");
                    return Ok(Some(Outcome::Blocked(missing)));
                }
            }
        };
        if let Some(route) = self.get(topic) {
            route.rules = rules;
            route.repartition(topic, partitions);
            return Ok(None);
        }
        if rules.unclean_election {
            warn!(
                "topic {topic} allows unclean leader election, so Kafka can lose events that it has acknowledged"
            );
        }
        let route = Route { partitions, rules, keyless_bytes: 0 };
        self.routes.insert(topic.to_owned(), route);
        self.looked_up.push_back((Instant::now(), topic.to_owned()));
        Ok(None)
    }

    /// Keeps the partition counts fresh, one topic at a time and without waiting.
    pub async fn refresh(&mut self, producer: &Producer) {
        if let Some(finished) = self.refreshing.take_if(|task| task.is_finished())
            && let Some((_, topic)) = self.looked_up.pop_front()
        {
            if let (Ok(Ok(Topic::Partitions(count))), Some(route)) =
                (finished.await, self.routes.get_mut(&topic))
            {
                route.repartition(&topic, count);
            }
            self.looked_up.push_back((Instant::now(), topic));
        }
        if let Some((_, topic)) =
            self.looked_up.front().filter(|(at, _)| self.refreshing.is_none() && at.elapsed() > REFRESH_EVERY)
        {
            self.refreshing = Some(AbortOnDropHandle::new(tokio::spawn(producer.look_up(topic))));
        }
    }
}

impl Route {
    /// The record's partition, or why the topic is known to refuse it.
    pub fn place(
        &mut self,
        record: &Record,
        partitioner: Partitioner,
        compressed: bool,
    ) -> Result<i32, BadEvent> {
        let (size, topic) = (record.size(), &record.topic);
        if self.rules.max_bytes.is_some_and(|limit| size > limit && !compressed) {
            return Err(refusals::too_large(record, self.rules.max_bytes));
        }
        if self.rules.compacted && record.key.get().is_none() {
            return Err(BadEvent(format!("its key is NULL, and topic {topic} is compacted")));
        }
        match partition::of(record, partitioner, self.partitions) {
            Some(partition) if partition < self.partitions => Ok(partition),
            Some(partition) => Err(BadEvent(format!(
                "it is for partition {partition}, and topic {topic} has {}",
                self.partitions
            ))),
            None => {
                self.keyless_bytes += size;
                Ok((self.keyless_bytes / STICKY_BYTES % self.partitions as usize) as i32)
            }
        }
    }

    /// Counts only grow, so a lower one is from a broker that lags.
    fn repartition(&mut self, topic: &str, count: i32) {
        if count > self.partitions {
            warn!(
                "topic {topic} has grown from {} to {count} partitions, which moves keys: their order holds only from here on",
                self.partitions
            );
            self.partitions = count;
        }
    }
}
