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

use crate::record::Assignment;

pub struct Member {
    pub context: Context,
    state: Mutex<MemberState>,
}

#[derive(Default)]
pub struct MemberState {
    pub assignments: Vec<Arc<Assignment>>,
    pub paused: Vec<Arc<Assignment>>,
    /// The group waits for [`accept`], which waits for the offsets from PostgreSQL.
    pub offered: Option<TopicPartitionList>,
    pub leaving: bool,
}

impl Member {
    pub fn new(context: Context) -> Self {
        Self { context, state: Mutex::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, MemberState> {
        self.state.lock().expect("no holder panics")
    }
}

/// The assignments, each at its applied offset.
pub fn list_of(assignments: &[Arc<Assignment>]) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for assignment in assignments {
        list.add_partition(&assignment.topic, assignment.partition)
            .set_offset(Offset::Offset(assignment.applied.load(Relaxed)))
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
        let mut state = self.state();
        let outcome = if event != RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            let listed = |assignment: &mut Arc<Assignment>| {
                list.find_partition(&assignment.topic, assignment.partition).is_some()
            };
            state
                .assignments
                .extract_if(.., listed)
                .for_each(|assignment| assignment.revoked.store(true, Relaxed));
            // A pause would outlast the assignment.
            consumer.resume(&list_of(&state.paused.extract_if(.., listed).collect::<Vec<_>>())).ok();
            match consumer.rebalance_protocol() {
                RebalanceProtocol::Cooperative => consumer.incremental_unassign(list),
                _ => consumer.unassign(),
            }
        } else if state.leaving {
            accept(consumer, list)
        } else {
            state.offered = Some(list.clone());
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
