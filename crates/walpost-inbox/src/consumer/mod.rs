//! Takes batches of records from the partitions that the consumer group gives this copy.

mod member;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::BytesMut;
use member::{Member, accept, list_of};
use rdkafka::{
    Message,
    consumer::{BaseConsumer, CommitMode, Consumer},
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::BorrowedMessage,
};
use tracing::debug;
use walpost_core::{Error, Result};
use walpost_kafka::{Context, Detached, Kafka, blocking, ffi};

use crate::{
    Settings,
    record::{Assignment, Content, Entry, write_headers},
};

/// How long a poll waits for its first record.
const IDLE: Duration = Duration::from_millis(100);
const BATCH_BYTES: usize = 8 << 20;
const BLOCK: usize = 256 << 10;
/// How long leaving the group may hold up an exit.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct GroupConsumer(Arc<Shared>);

struct Shared {
    consumer: Detached<BaseConsumer<Member>>,
    settings: Settings,
}

impl GroupConsumer {
    pub fn new(kafka: &Kafka, settings: &Settings) -> Result<Self> {
        let mut defaults = vec![
            ("group.id", settings.group.as_str()),
            ("isolation.level", "read_committed"),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            // An offset that the topic no longer has must not be passed over in silence.
            ("auto.offset.reset", "error"),
            ("topic.metadata.refresh.interval.ms", "3000"),
            ("fetch.wait.max.ms", "100"),
            ("fetch.error.backoff.ms", "100"),
            ("fetch.queue.backoff.ms", "5"),
            ("fetch.max.bytes", "8388608"),
            ("queued.max.messages.kbytes", "16384"),
            ("receive.message.max.bytes", "134217728"),
        ];
        // Under the newer protocol these are the broker's to set.
        if kafka.property("group.protocol") != Some("consumer") {
            defaults.extend([
                ("partition.assignment.strategy", "cooperative-sticky"),
                // Taking a live copy for dead does no harm, so a dead one is replaced soon.
                ("session.timeout.ms", "6000"),
                ("heartbeat.interval.ms", "500"),
            ]);
        }
        let unusable = |error| Error::config(format!("the Kafka properties do not suit a consumer: {error}"));
        let consumer: BaseConsumer<Member> = kafka
            .client(&defaults)
            .create_with_context(Member::new(Context::new(kafka)))
            .map_err(unusable)?;
        Ok(Self(Arc::new(Shared { consumer: Detached::new(consumer), settings: settings.clone() })))
    }

    pub fn join(&self) -> Result<()> {
        let topics: Vec<_> = self.0.settings.topics.iter().map(String::as_str).collect();
        self.0.consumer.subscribe(&topics).map_err(|error| self.0.failed(&error))
    }

    /// The next entries, in order for each partition. It returns early at a rebalance.
    pub async fn poll(&self) -> Result<Vec<Entry>> {
        let shared = self.0.clone();
        blocking(move || shared.poll()).await
    }

    /// Partitions that the group offers. Do not poll again before [`Self::accept`].
    pub fn offered(&self) -> Option<Vec<(String, i32)>> {
        let state = self.0.consumer.context().state();
        let offered = state.offered.as_ref()?.elements();
        Some(offered.iter().map(|item| (item.topic().to_owned(), item.partition())).collect())
    }

    pub fn accept(&self, assignments: Vec<Arc<Assignment>>) -> Result<()> {
        let mut state = self.0.consumer.context().state();
        accept(&self.0.consumer, &list_of(&assignments)).map_err(|error| self.0.failed(&error))?;
        state.offered = None;
        state.assignments.extend(assignments);
        Ok(())
    }

    pub fn assignments(&self) -> Vec<Arc<Assignment>> {
        self.0.consumer.context().state().assignments.clone()
    }

    /// `None` if the topic does not exist.
    pub async fn topic_id(&self, topic: &str) -> Result<Option<String>> {
        let (shared, topic) = (self.0.clone(), topic.to_owned());
        blocking(move || match ffi::topic_id(shared.consumer.client(), &topic) {
            Ok(id) => Ok(Some(id)),
            Err(Code::UnknownTopicOrPartition) => Ok(None),
            Err(code) => Err(shared.context().explain(format!("describe topic {topic}"), Some(code), code)),
        })
        .await
    }

    /// The offsets between what is applied and the ends of this copy's partitions.
    pub fn lag(&self) -> i64 {
        let lag = |assignment: &Arc<Assignment>| {
            let end = ffi::cached_high_watermark(
                self.0.consumer.client(),
                &assignment.topic,
                assignment.partition,
            )?;
            Some((end - assignment.applied.load(Relaxed)).max(0))
        };
        self.assignments().iter().filter_map(lag).sum()
    }

    /// Copies the applied offsets to Kafka, for tools that show a group's lag. They are never read.
    pub fn publish_offsets(&self) {
        self.0.consumer.commit(&list_of(&self.assignments()), CommitMode::Async).ok();
    }

    /// Leaves the group, so that the others need not wait for this copy's session to expire.
    pub async fn leave(self) {
        self.publish_offsets();
        let left = blocking(move || {
            // A call that was cancelled may still hold the consumer.
            while Arc::strong_count(&self.0) > 1 {
                std::thread::sleep(IDLE / 20);
            }
            let mut state = self.0.consumer.context().state();
            state.leaving = true;
            if let Some(offered) = state.offered.take() {
                accept(&self.0.consumer, &offered).ok();
            }
            Ok(())
        });
        tokio::time::timeout(LEAVE_TIMEOUT, left).await.ok();
    }
}

impl Shared {
    fn poll(&self) -> Result<Vec<Entry>> {
        self.pause_stopped().map_err(|error| self.failed(&error))?;
        let (assignments, start) = (self.consumer.context().state().assignments.clone(), Instant::now());
        let (mut entries, mut packer) = (Vec::<Entry>::new(), Packer::default());
        while entries.len() < self.settings.batch && packer.packed < BATCH_BYTES {
            let wait = if entries.is_empty() { IDLE.saturating_sub(start.elapsed()) } else { Duration::ZERO };
            let message = match self.consumer.poll(wait) {
                Some(Ok(message)) => message,
                Some(Err(error)) if self.is_harmless(&error) => {
                    debug!("{error}");
                    break;
                }
                Some(Err(error)) => return Err(self.failed(&error)),
                None => break,
            };
            let (topic, partition, offset) = (message.topic(), message.partition(), message.offset());
            let mut likeliest_first =
                entries.last().map(|entry| &entry.assignment).into_iter().chain(&assignments);
            let assignment = likeliest_first
                .find(|assignment| assignment.partition == partition && assignment.topic == topic);
            let assignment = assignment
                .ok_or_else(|| Error::transient("Kafka sent a partition that is not assigned"))?
                .clone();
            if assignment.polled.fetch_max(offset + 1, Relaxed) <= offset {
                entries.push(Entry {
                    assignment,
                    offset,
                    content: Some(packer.pack(&message, &self.settings.id_header)),
                });
            }
        }
        // A full batch has more behind it, and can leave the markers to that.
        if entries.len() < self.settings.batch {
            let positions = self.consumer.position().map_err(|error| self.failed(&error))?;
            let assignments: HashMap<_, _> = assignments
                .iter()
                .map(|assignment| ((&*assignment.topic, assignment.partition), assignment))
                .collect();
            entries.extend(positions.elements().iter().filter_map(|at| {
                let (&assignment, next) =
                    (assignments.get(&(at.topic(), at.partition()))?, at.offset().to_raw()?);
                let moved = assignment.polled.fetch_max(next, Relaxed) < next;
                moved.then(|| Entry { assignment: assignment.clone(), offset: next - 1, content: None })
            }));
        }
        Ok(entries)
    }

    /// Pauses the partitions that the writer has stopped, and resumes those that it has not.
    fn pause_stopped(&self) -> Result<(), KafkaError> {
        let mut state = self.consumer.context().state();
        let stopped: Vec<_> =
            state.assignments.iter().filter(|assignment| assignment.stopped.load(Relaxed)).cloned().collect();
        let without = |these: &[Arc<Assignment>], those: &[Arc<Assignment>]| -> Vec<_> {
            these
                .iter()
                .filter(|assignment| !those.iter().any(|other| Arc::ptr_eq(assignment, other)))
                .cloned()
                .collect()
        };
        let (pause, resume) = (without(&stopped, &state.paused), without(&state.paused, &stopped));
        state.paused = stopped;
        if !pause.is_empty() {
            self.consumer.pause(&list_of(&pause))?;
        }
        if resume.is_empty() { Ok(()) } else { self.consumer.resume(&list_of(&resume)) }
    }

    /// After any other error librdkafka may have passed over records, so the session must end.
    fn is_harmless(&self, error: &KafkaError) -> bool {
        use Code::*;
        self.context().refusal().is_none()
            && matches!(
                error,
                KafkaError::MessageConsumption(
                    BrokerTransportFailure | AllBrokersDown | Resolve | UnknownTopicOrPartition
                )
            )
    }

    fn context(&self) -> &Context {
        &self.consumer.context().context
    }

    fn failed(&self, error: &KafkaError) -> Error {
        self.context().failed(format!("consume as group {}", self.settings.group), error)
    }
}

/// Copies records out of librdkafka, into blocks that they share.
#[derive(Default)]
struct Packer {
    block: BytesMut,
    json: Vec<u8>,
    packed: usize,
}

impl Packer {
    fn pack(&mut self, message: &BorrowedMessage, id_header: &str) -> Content {
        let mut event_id = None;
        let headers = ffi::headers(message).inspect(|&(name, value)| {
            if name == id_header.as_bytes() && !name.is_empty() {
                event_id = value.filter(|id| !id.is_empty());
            }
        });
        self.json.clear();
        write_headers(&mut self.json, headers);
        let mut keep = |bytes: &[u8]| {
            if self.block.capacity() < bytes.len() {
                self.block = BytesMut::with_capacity(bytes.len().max(self.packed.clamp(BLOCK / 64, BLOCK)));
            }
            self.packed += bytes.len();
            self.block.extend_from_slice(bytes);
            self.block.split().freeze()
        };
        Content {
            timestamp: message.timestamp().to_millis(),
            event_id: event_id.map(&mut keep),
            key: message.key().map(&mut keep),
            value: message.payload().map(&mut keep),
            headers: keep(&self.json),
        }
    }
}
