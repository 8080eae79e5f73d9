//! This copy as a member of the consumer group: which partitions it has, and which it is offered.

use std::sync::{Arc, Mutex, MutexGuard, atomic::Ordering::Relaxed};

use rdkafka::{
    ClientContext, Offset, TopicPartitionList,
    client::OAuthToken,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, Consumer, ConsumerContext, RebalanceProtocol},
    error::{KafkaError, KafkaResult},
    types::RDKafkaRespErr,
};
use tracing::debug;
use walpost_kafka::Context;

use crate::record::Lane;

pub struct Member {
    pub context: Context,
    share: Mutex<Share>,
}

#[derive(Default)]
pub struct Share {
    pub lanes: Vec<Arc<Lane>>,
    pub paused: Vec<Arc<Lane>>,
    /// The group waits for [`accept`], which waits for the offsets from PostgreSQL.
    pub offered: Option<TopicPartitionList>,
    pub leaving: bool,
}

impl Member {
    pub fn new(context: Context) -> Self {
        Self { context, share: Mutex::default() }
    }

    pub fn share(&self) -> MutexGuard<'_, Share> {
        self.share.lock().expect("no holder panics")
    }
}

/// The lanes, each at its applied offset.
pub fn list_of(lanes: &[Arc<Lane>]) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for lane in lanes {
        list.add_partition(&lane.topic, lane.partition)
            .set_offset(Offset::Offset(lane.applied.load(Relaxed)))
            .ok();
    }
    list
}

pub fn accept(consumer: &BaseConsumer<Member>, partitions: &TopicPartitionList) -> KafkaResult<()> {
    match consumer.rebalance_protocol() {
        RebalanceProtocol::Cooperative => consumer.incremental_assign(partitions),
        _ => consumer.assign(partitions),
    }
}

impl ConsumerContext for Member {
    fn rebalance(&self, consumer: &BaseConsumer<Self>, event: RDKafkaRespErr, list: &mut TopicPartitionList) {
        let mut share = self.share();
        let outcome = if event != RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            let listed = |lane: &mut Arc<Lane>| list.find_partition(&lane.topic, lane.partition).is_some();
            share.lanes.extract_if(.., listed).for_each(|lane| lane.revoked.store(true, Relaxed));
            // A pause would outlast the assignment.
            consumer.resume(&list_of(&share.paused.extract_if(.., listed).collect::<Vec<_>>())).ok();
            match consumer.rebalance_protocol() {
                RebalanceProtocol::Cooperative => consumer.incremental_unassign(list),
                _ => consumer.unassign(),
            }
        } else if share.leaving {
            accept(consumer, list)
        } else {
            share.offered = Some(list.clone());
            Ok(())
        };
        outcome.unwrap_or_else(|error| debug!("cannot follow a rebalance: {error}"));
    }
}

impl ClientContext for Member {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = Context::ENABLE_REFRESH_OAUTH_TOKEN;

    fn error(&self, error: KafkaError, reason: &str) {
        self.context.error(error, reason);
    }

    fn log(&self, level: RDKafkaLogLevel, facility: &str, line: &str) {
        self.context.log(level, facility, line);
    }

    fn generate_oauth_token(&self, config: Option<&str>) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        self.context.generate_oauth_token(config)
    }
}
