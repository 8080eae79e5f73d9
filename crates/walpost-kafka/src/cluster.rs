//! Looks up, creates, reads and deletes topics.

use std::{
    collections::BTreeMap,
    ops::{ControlFlow, Range},
    sync::Arc,
    time::{Duration, Instant},
};

use rdkafka::{
    ClientContext,
    admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication},
    client::Client,
    consumer::Consumer,
    error::{KafkaResult, RDKafkaErrorCode as Code},
};
use tokio::time::sleep;
use tracing::info;
use walpost_core::{Error, RelayName, Result};

use crate::{
    Context, Detached, Kafka, NewTopics,
    blocking::{REQUEST_TIMEOUT, blocking},
    config::misconfigured,
    context::ACL_HELP,
    reader::{BorrowedMessage, OffsetRange, RangeReader, watermarks},
};

/// The clients for all that is not sending.
#[derive(Clone)]
pub struct Cluster {
    pub kafka: Kafka,
    pub(crate) admin: Arc<Detached<AdminClient<Context>>>,
    pub(crate) reader: RangeReader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Missing,
    Denied,
    Partitions(i32),
}

/// The settings of a topic that decide what it takes and keeps.
#[derive(Clone, Copy, Debug, Default)]
pub struct TopicRules {
    pub max_bytes: Option<usize>,
    pub compacted: bool,
    pub expires: bool,
    /// `None` if age drops no records.
    pub retention: Option<Duration>,
    pub min_insync_replicas: Option<usize>,
    pub unclean_election: bool,
}

impl Cluster {
    /// Returns once a broker has answered. Only here is a refused login final, so `kafka` must hold
    /// secrets that were read just now.
    pub async fn connect(kafka: &Kafka) -> Result<Self> {
        if let Some(tokens) = kafka.tokens.clone() {
            blocking(move || tokens.current()).await?;
        }
        // With this isolation level, a partition's end lies past any open transaction.
        let admin =
            kafka.client(&[("isolation.level", "read_uncommitted")]).create_with_context(Context::new(kafka));
        let admin = Arc::new(Detached::new(admin.map_err(misconfigured)?));
        let cluster = Self { kafka: kafka.clone(), admin, reader: RangeReader::new(kafka)? };
        let answer = cluster.topic(&kafka.name.checkpoint_topic()).await;
        answer.map_err(|error| cluster.reader.consumer().context().refusal().unwrap_or(error))?;
        Ok(cluster)
    }

    /// The same connections, for the topics of another relay.
    pub fn for_relay(&self, name: &RelayName) -> Self {
        Self { kafka: Kafka { name: name.clone(), ..self.kafka.clone() }, ..self.clone() }
    }

    /// Never has the broker create the topic.
    pub async fn topic(&self, name: &str) -> Result<Topic> {
        let (reader, name, brokers) = (self.reader.clone(), name.to_owned(), self.kafka.brokers.clone());
        blocking(move || {
            let (consumer, start) = (reader.consumer(), Instant::now());
            // Short tries at first, so that a refused login is reported at once.
            let mut wait = Duration::from_millis(500);
            loop {
                let error = match look_up(consumer.client(), &name, wait) {
                    Ok(topic) => return Ok(topic),
                    Err(error) => error,
                };
                reader.poll_errors();
                if start.elapsed() + wait > REQUEST_TIMEOUT / 2 || consumer.context().refusal().is_some() {
                    return Err(consumer.context().failed(format!("reach Kafka at {brokers}"), &error));
                }
                wait *= 2;
            }
        })
        .await
    }

    /// The topic's partitions; `None` if it does not exist.
    pub async fn partitions(&self, name: &str) -> Result<Option<i32>> {
        match self.topic(name).await? {
            Topic::Missing => Ok(None),
            Topic::Denied => {
                Err(Error::transient(format!("Kafka denies access to topic {name}")).help(ACL_HELP))
            }
            Topic::Partitions(count) => Ok(Some(count)),
        }
    }

    /// `None` if the broker will not tell.
    pub async fn rules(&self, topic: &str) -> Result<Option<TopicRules>> {
        let described = self.admin.describe_configs(&[ResourceSpecifier::Topic(topic)], &options()).await;
        let described = described.map_err(|error| {
            self.admin.inner().context().failed(format!("describe topic {topic}"), &error)
        })?;
        let resource = described.into_iter().flatten().find(|resource| !resource.entries.is_empty());
        Ok(resource.map(|resource| {
            let setting =
                |name| resource.get(name).and_then(|entry| entry.value.as_deref()).unwrap_or_default();
            TopicRules {
                max_bytes: setting("max.message.bytes").parse().ok(),
                compacted: setting("cleanup.policy").contains("compact"),
                expires: setting("cleanup.policy").contains("delete")
                    && (setting("retention.ms"), setting("retention.bytes")) != ("-1", "-1"),
                retention: setting("retention.ms").parse().ok().map(Duration::from_millis),
                min_insync_replicas: setting("min.insync.replicas").parse().ok(),
                unclean_election: setting("unclean.leader.election.enable") == "true",
            }
        }))
    }

    /// Creates the topic unless it exists, and says whether it did.
    pub async fn ensure(&self, name: &str, settings: &NewTopics) -> Result<bool> {
        if self.partitions(name).await?.is_some() {
            return Ok(false);
        }
        let replicas = TopicReplication::Fixed(settings.replication_factor.map_or(-1, i32::from));
        let mut topic = NewTopic::new(name, settings.partitions.map_or(-1, i32::from), replicas);
        topic.config = settings.config.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        let doing = format!("create topic {name}");
        let context = self.admin.inner().context();
        let created = match self
            .admin
            .create_topics(&[topic], &options())
            .await
            .map_err(|error| context.failed(&doing, &error))?
            .pop()
        {
            Some(Ok(_)) => true,
            Some(Err((_, Code::TopicAlreadyExists))) | None => false,
            Some(Err((
                _,
                code @ (Code::InvalidConfig | Code::InvalidPartitions | Code::PolicyViolation),
            ))) => {
                return Err(Error::config(format!("cannot {doing}: {code}"))
                    .help("correct create_topics, or create the topic by hand"));
            }
            Some(Err((_, code))) => return Err(context.explain(doing, Some(code), code)),
        };
        let start = Instant::now();
        while self.partitions(name).await?.is_none() && start.elapsed() < REQUEST_TIMEOUT {
            sleep(Duration::from_millis(10)).await;
        }
        if created {
            info!("created topic {name}");
        }
        Ok(created)
    }

    /// As [`Self::ensure`], for one of the relay's own topics: one partition, and the broker's
    /// replication factor. A topic that is there already must pass `require`, if its settings can be read.
    pub(crate) async fn ensure_own(
        &self,
        name: &str,
        config: &[(&str, &str)],
        require: impl FnOnce(&str, &TopicRules) -> Result<()>,
    ) -> Result<bool> {
        let config: BTreeMap<_, _> =
            config.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let made =
            self.ensure(name, &NewTopics { partitions: Some(1), replication_factor: None, config }).await?;
        if !made && let Some(rules) = self.rules(name).await? {
            require(name, &rules)?;
        }
        Ok(made)
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        let (doing, context) = (format!("delete topic {name}"), self.admin.inner().context());
        match self
            .admin
            .delete_topics(&[name], &options())
            .await
            .map_err(|error| context.failed(&doing, &error))?
            .pop()
        {
            Some(Err((_, code))) if code != Code::UnknownTopicOrPartition => {
                Err(context.explain(doing, Some(code), code))
            }
            _ => Ok(()),
        }
    }

    /// The offsets that a partition holds, those of open transactions included.
    pub async fn extent(&self, topic: &str, partition: i32) -> Result<Range<i64>> {
        let (admin, topic) = (self.admin.clone(), topic.to_owned());
        blocking(move || watermarks(admin.inner(), &topic, partition)).await
    }

    /// Folds the records of `ranges` into `state`, off the runtime's thread.
    pub async fn fold<State: Send + 'static>(
        &self,
        topic: &str,
        ranges: Vec<OffsetRange>,
        state: State,
        mut each: impl FnMut(&mut State, &BorrowedMessage) + Send + 'static,
    ) -> Result<State> {
        self.fold_until(topic, ranges, state, move |state, message| {
            each(state, message);
            ControlFlow::Continue(())
        })
        .await
    }

    pub(crate) async fn fold_until<State: Send + 'static>(
        &self,
        topic: &str,
        ranges: Vec<OffsetRange>,
        mut state: State,
        mut each: impl FnMut(&mut State, &BorrowedMessage) -> ControlFlow<()> + Send + 'static,
    ) -> Result<State> {
        let (reader, topic) = (self.reader.clone(), topic.to_owned());
        blocking(move || reader.read(&topic, ranges, |message| each(&mut state, message)).map(|()| state))
            .await
    }

    /// The offsets of a partition that lie before its first open transaction.
    pub(crate) async fn stable_extent(&self, topic: &str, partition: i32) -> Result<Range<i64>> {
        let (reader, topic) = (self.reader.clone(), topic.to_owned());
        blocking(move || watermarks(reader.consumer().client(), &topic, partition)).await
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT)).operation_timeout(Some(REQUEST_TIMEOUT))
}

pub(crate) fn look_up(client: &Client<impl ClientContext>, name: &str, wait: Duration) -> KafkaResult<Topic> {
    let metadata = client.fetch_metadata(Some(name), wait)?;
    let topic = metadata.topics().first();
    Ok(match topic.map(|topic| (topic.error().map(Code::from), topic.partitions().len())) {
        Some((Some(Code::TopicAuthorizationFailed), _)) => Topic::Denied,
        Some((None, count @ 1..)) => Topic::Partitions(count as i32),
        _ => Topic::Missing,
    })
}
