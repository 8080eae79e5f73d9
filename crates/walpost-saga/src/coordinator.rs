//! Moves sagas on: at a reply, which comes through an inbox, and when a wait is over.

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    time::{Duration, Instant},
};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{debug, error, info};
use walpost_core::{Error, Result, outbox::OnBadEvent};
use walpost_inbox::{Handler, Inbox, Record, Settings};
use walpost_kafka::{Cluster, Kafka};
use walpost_postgres::{Connection, Primary};
use walpost_relay::{Relay, Until, retrying};

use crate::{
    Definition, Metrics,
    machine::Event,
    message::Reply,
    operate, outbox,
    store::{self, Pick, Saga, Store},
};

/// The most sagas in one transaction.
const BATCH: usize = 1000;
/// How often it looks for new sagas. NOTIFY would be prompter, but it makes the application's
/// commits queue on one lock.
const LOOK_EVERY: Duration = Duration::from_millis(50);
const COUNT_EVERY: Duration = Duration::from_secs(2);

pub struct Coordinator {
    /// [`outbox::relay`], which the caller runs beside this.
    pub relay: Relay,
    pub definitions: Vec<Definition>,
    pub metrics: Metrics,
    pub inbox_metrics: walpost_inbox::Metrics,
}

/// `kafka` is the saga relay's.
pub fn reply_topic(kafka: &Kafka) -> String {
    kafka.name.scoped("replies")
}

impl Coordinator {
    /// Installs the tables, and declares the sagas. It is done once, so that a coordinator with an
    /// older config does not declare them again whenever it reconnects.
    pub async fn install(&self, stop: &CancellationToken) -> Result<()> {
        self.topics(&(self.relay.kafka)()?)?;
        let declare = async |connection: &mut Connection| store::declare(connection, &self.definitions).await;
        outbox::install(&self.relay, &store::SCHEMA, stop, declare).await
    }

    /// The topics that commands go to.
    pub fn topics(&self, kafka: &Kafka) -> Result<BTreeSet<&String>> {
        let admitted = |topic| kafka.admits(String::as_str(topic)).map(|()| topic).map_err(Error::config);
        self.definitions.iter().flat_map(Definition::topics).map(admitted).collect()
    }

    /// Coordinates until `stop` is cancelled.
    pub async fn run(&self, stop: &CancellationToken) -> Result<()> {
        let kafka = (self.relay.kafka)()?;
        let reply_to = reply_topic(&kafka);
        let mut topics = self.topics(&kafka)?;
        topics.insert(&reply_to);
        // One missing topic would hold up the commands of every saga.
        let create_topics = retrying(stop, async |_| {
            let cluster = Cluster::connect(&(self.relay.kafka)()?).await?;
            for topic in &topics {
                cluster.ensure(topic, &kafka.config.create_topics.clone().unwrap_or_default()).await?;
            }
            Ok(())
        });
        stop.run_until_cancelled(create_topics).await.transpose()?;

        let settings = Settings {
            topics: vec![reply_to.clone()],
            group: kafka.name.scoped("coordinator"),
            // The machine ignores a repeated reply.
            id_header: String::new(),
            id_retention: Duration::MAX,
            batch: BATCH,
            on_bad_event: OnBadEvent::DeadLetter,
        };
        let Relay { postgres, kafka, .. } = self.relay.clone();
        let inbox = Inbox { postgres, kafka, settings, metrics: self.inbox_metrics.clone() };
        let replies =
            Replies { store: Store::new(&reply_to), metrics: &self.metrics, heard: Vec::new(), ignored: 0 };
        tokio::select! {
            outcome = inbox.run(replies, Until::Stopped, stop) => outcome,
            Err(error) = retrying(stop, async |_| self.keep_time(&reply_to).await) => Err(error),
        }
    }

    /// Starts new sagas, ends pauses and times steps out.
    async fn keep_time(&self, reply_to: &str) -> Result<Infallible> {
        let (_, mut connection) = Primary::find(&(self.relay.postgres)()?).await?;
        // A coordinator that freezes must not keep its sagas from the others.
        connection
            .query(&format!("{}; SET idle_in_transaction_session_timeout = '5s'", store::PLAN_BY_INDEX))
            .await?;
        let (mut store, mut counted) = (Store::new(reply_to), None::<Instant>);
        info!("coordinating sagas; replies come to {reply_to}");
        loop {
            connection.query("BEGIN").await?;
            let mut sagas = store.lock(&mut connection, Pick::Due(BATCH)).await?;
            sagas.retain_mut(|saga| saga.handle(Event::Due, None).is_ok());
            store.save(&mut connection, &sagas).await?;
            connection.query_patiently("COMMIT").await?;
            report(&sagas, &self.metrics);
            if counted.is_none_or(|at| at.elapsed() > COUNT_EVERY) {
                self.metrics.show(operate::census(&mut connection).await?);
                counted = Some(Instant::now());
            }
            if sagas.len() < BATCH {
                sleep(LOOK_EVERY).await;
            }
        }
    }
}

struct Replies<'a> {
    store: Store,
    metrics: &'a Metrics,
    /// Of the transaction under way.
    heard: Vec<Saga>,
    ignored: u64,
}

impl Handler for Replies<'_> {
    async fn prepare(&mut self, connection: &mut Connection) -> Result<()> {
        // After a failover, an id may come to mean another definition.
        self.store.forget_definitions();
        connection.query(store::PLAN_BY_INDEX).await.map(drop)
    }

    async fn apply(&mut self, connection: &mut Connection, records: &[Record<'_>]) -> Result<()> {
        let replies = records.iter().map(|record| Reply::parse(record.value)).collect::<Result<Vec<_>>>()?;
        self.heard =
            self.store.lock(connection, Pick::Ids(replies.iter().map(|reply| reply.saga).collect())).await?;
        let mut open: HashMap<_, _> = self.heard.iter_mut().map(|saga| (saga.id, saga)).collect();
        self.ignored = 0;
        for reply in replies {
            let id = reply.saga;
            if let Err(why) = open.get_mut(&id).ok_or("it is not in flight").and_then(|saga| saga.hear(reply))
            {
                debug!("ignoring a reply for saga {id}: {why}");
                self.ignored += 1;
            }
        }
        self.store.save(connection, &self.heard).await
    }

    fn committed(&mut self) {
        report(&self.heard, self.metrics);
        self.metrics.ignored_replies.inc_by(self.ignored);
    }
}

fn report(sagas: &[Saga], metrics: &Metrics) {
    for saga @ Saga { id, name, state, .. } in sagas.iter().filter(|saga| saga.has_moved()) {
        if state.has_ended() {
            metrics.count_ended(name, state.status());
        } else if state.is_stuck() {
            error!("saga {id} ({name}) is stuck at step {}; see `walpost saga show {id}`", saga.step().name);
        }
    }
}
