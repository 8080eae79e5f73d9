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
    record::{Content, Entry, Lane, write_headers},
};

/// How long a poll waits for its first record.
const IDLE: Duration = Duration::from_millis(100);
const BATCH_BYTES: usize = 8 << 20;
const BLOCK: usize = 256 << 10;
/// How long leaving the group may hold up an exit.
const FAREWELL: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Feed(Arc<Source>);

struct Source {
    consumer: Detached<BaseConsumer<Member>>,
    settings: Settings,
}

impl Feed {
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
        Ok(Self(Arc::new(Source { consumer: Detached::new(consumer), settings: settings.clone() })))
    }

    pub fn join(&self) -> Result<()> {
        let topics: Vec<_> = self.0.settings.topics.iter().map(String::as_str).collect();
        self.0.consumer.subscribe(&topics).map_err(|error| self.0.failed(&error))
    }

    /// The next entries, in order for each partition. It returns early at a rebalance.
    pub async fn poll(&self) -> Result<Vec<Entry>> {
        let source = self.0.clone();
        blocking(move || source.poll()).await
    }

    /// Partitions that the group offers. Do not poll again before [`Self::accept`].
    pub fn offered(&self) -> Option<Vec<(String, i32)>> {
        let share = self.0.consumer.context().share();
        let offered = share.offered.as_ref()?.elements();
        Some(offered.iter().map(|item| (item.topic().to_owned(), item.partition())).collect())
    }

    pub fn accept(&self, lanes: Vec<Arc<Lane>>) -> Result<()> {
        let mut share = self.0.consumer.context().share();
        accept(&self.0.consumer, &list_of(&lanes)).map_err(|error| self.0.failed(&error))?;
        share.offered = None;
        share.lanes.extend(lanes);
        Ok(())
    }

    pub fn lanes(&self) -> Vec<Arc<Lane>> {
        self.0.consumer.context().share().lanes.clone()
    }

    /// `None` if the topic does not exist.
    pub async fn topic_id(&self, topic: &str) -> Result<Option<String>> {
        let (source, topic) = (self.0.clone(), topic.to_owned());
        blocking(move || match ffi::topic_id(source.consumer.client(), &topic) {
            Ok(id) => Ok(Some(id)),
            Err(Code::UnknownTopicOrPartition) => Ok(None),
            Err(code) => Err(source.context().explain(format!("describe topic {topic}"), Some(code), code)),
        })
        .await
    }

    /// The offsets between what is applied and the ends of this copy's partitions.
    pub fn lag(&self) -> i64 {
        let lag = |lane: &Arc<Lane>| {
            let end = ffi::cached_high_watermark(self.0.consumer.client(), &lane.topic, lane.partition)?;
            Some((end - lane.applied.load(Relaxed)).max(0))
        };
        self.lanes().iter().filter_map(lag).sum()
    }

    /// Copies the applied offsets to Kafka, for tools that show a group's lag. They are never read.
    pub fn show_progress(&self) {
        self.0.consumer.commit(&list_of(&self.lanes()), CommitMode::Async).ok();
    }

    /// Leaves the group, so that the others need not wait for this copy's session to expire.
    pub async fn leave(self) {
        self.show_progress();
        let left = blocking(move || {
            // A call that was cancelled may still hold the consumer.
            while Arc::strong_count(&self.0) > 1 {
                std::thread::sleep(IDLE / 20);
            }
            let mut share = self.0.consumer.context().share();
            share.leaving = true;
            share.offered.take().map(|offered| accept(&self.0.consumer, &offered));
            Ok(())
        });
        tokio::time::timeout(FAREWELL, left).await.ok();
    }
}

impl Source {
    fn poll(&self) -> Result<Vec<Entry>> {
        self.follow_stops().map_err(|error| self.failed(&error))?;
        let (lanes, start) = (self.consumer.context().share().lanes.clone(), Instant::now());
        let (mut entries, mut packer) = (Vec::<Entry>::new(), Packer::default());
        while entries.len() < self.settings.batch && packer.packed < BATCH_BYTES {
            let wait = if entries.is_empty() { IDLE.saturating_sub(start.elapsed()) } else { Duration::ZERO };
            let message = match self.consumer.poll(wait) {
                Some(Ok(message)) => message,
                Some(Err(error)) if self.heals_by_itself(&error) => {
                    debug!("{error}");
                    break;
                }
                Some(Err(error)) => return Err(self.failed(&error)),
                None => break,
            };
            let (topic, partition, offset) = (message.topic(), message.partition(), message.offset());
            let mut likeliest_first = entries.last().map(|entry| &entry.lane).into_iter().chain(&lanes);
            let lane = likeliest_first.find(|lane| lane.partition == partition && lane.topic == topic);
            let lane =
                lane.ok_or_else(|| Error::transient("Kafka sent a partition that is not assigned"))?.clone();
            if lane.polled.fetch_max(offset + 1, Relaxed) <= offset {
                entries.push(Entry {
                    lane,
                    offset,
                    content: Some(packer.pack(&message, &self.settings.id_header)),
                });
            }
        }
        // A full batch has more behind it, and can leave the markers to that.
        if entries.len() < self.settings.batch {
            let positions = self.consumer.position().map_err(|error| self.failed(&error))?;
            let lanes: HashMap<_, _> =
                lanes.iter().map(|lane| ((&*lane.topic, lane.partition), lane)).collect();
            entries.extend(positions.elements().iter().filter_map(|at| {
                let (&lane, next) = (lanes.get(&(at.topic(), at.partition()))?, at.offset().to_raw()?);
                let moved = lane.polled.fetch_max(next, Relaxed) < next;
                moved.then(|| Entry { lane: lane.clone(), offset: next - 1, content: None })
            }));
        }
        Ok(entries)
    }

    /// Pauses the partitions that the writer has stopped, and resumes those that it has not.
    fn follow_stops(&self) -> Result<(), KafkaError> {
        let mut share = self.consumer.context().share();
        let stopped: Vec<_> = share.lanes.iter().filter(|lane| lane.stopped.load(Relaxed)).cloned().collect();
        let without = |these: &[Arc<Lane>], those: &[Arc<Lane>]| -> Vec<_> {
            these.iter().filter(|lane| !those.iter().any(|other| Arc::ptr_eq(lane, other))).cloned().collect()
        };
        let (pause, resume) = (without(&stopped, &share.paused), without(&share.paused, &stopped));
        share.paused = stopped;
        if !pause.is_empty() {
            self.consumer.pause(&list_of(&pause))?;
        }
        if resume.is_empty() { Ok(()) } else { self.consumer.resume(&list_of(&resume)) }
    }

    /// After any other error librdkafka may have passed over records, so the session must end.
    fn heals_by_itself(&self, error: &KafkaError) -> bool {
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
