//! Moves sagas on: at a reply, which comes through an inbox, and when a wait is over.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{debug, error, info};
use walpost_core::{Error, Result, admit_topic, outbox::OnBadEvent};
use walpost_inbox::{Handler, Inbox, JobMonitor, ProcessMonitor, Record, Settings};
use walpost_kafka::{Cluster, Kafka};
use walpost_postgres::{Connection, Primary};
use walpost_relay::Relay;
use walpost_runtime::{Checklist, Until, retrying};

use crate::{
    Definition,
    machine::Event,
    message::Reply,
    metrics::Metrics,
    operate::{Count, count_open},
    outbox::{self, reply_topic},
    store::{self, Saga, SagaFilter, Store},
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
    fn topics(&self, kafka: &Kafka) -> Result<BTreeSet<&String>> {
        let allowed = kafka.config.allowed_topics.as_deref();
        let admitted =
            |topic| admit_topic(String::as_str(topic), allowed).map(|()| topic).map_err(Error::config);
        self.definitions.iter().flat_map(Definition::topics).map(admitted).collect()
    }

    /// Coordinates until `stop` is cancelled.
    pub async fn run(&self, process: &ProcessMonitor, stop: &CancellationToken) -> Result<()> {
        let kafka = (self.relay.kafka)()?;
        let timer = process.add_job();
        let metrics = &Metrics::new(&process.monitor);
        let reply_to = reply_topic(&kafka);
        let mut topics = self.topics(&kafka)?;
        topics.insert(&reply_to);
        // One missing topic would hold up the commands of every saga.
        let create_topics = retrying(stop, async || {
            let cluster = Cluster::connect(&(self.relay.kafka)()?).await?;
            for topic in &topics {
                cluster.ensure(topic, &kafka.config.create_topics.clone().unwrap_or_default()).await?;
            }
            Ok(())
        });
        stop.run_until_cancelled(create_topics).await.transpose()?;

        let (inbox, replies) = self.replies(&kafka, metrics);
        tokio::select! {
            outcome = inbox.run(replies, Until::Stopped, process, stop) => outcome,
            Err(error) = timer.supervise(stop, async || self.run_timers(&reply_to, timer, metrics).await) => Err(error),
        }
    }

    /// Tests what a coordinator needs beside its relay, and changes nothing.
    pub async fn check(&self, list: &mut Checklist) {
        let Some(kafka) = list.require("saga", (self.relay.kafka)()) else { return };
        if list.require("saga", self.topics(&kafka)).is_some() {
            self.definitions
                .iter()
                .for_each(|saga| list.ok("saga", format!("the steps of saga {} make sense", saga.name)));
        }
        let metrics = Metrics::new(&Default::default());
        let (inbox, replies) = self.replies(&kafka, &metrics);
        inbox.check(replies, list).await;
        let counts = async {
            let (_, mut connection) = Primary::find(&(self.relay.postgres)()?).await?;
            if store::SCHEMA.check(&mut connection).await? {
                count_open(&mut connection).await
            } else {
                Ok(Vec::new())
            }
        };
        for Count { name, status, sagas, .. } in list.require("saga", counts.await).unwrap_or_default() {
            if status == "stuck" && sagas > 0 {
                list.warn(
                    "saga",
                    Error::config(format!("saga {name} is stuck {sagas} time(s)"))
                        .help("see `walpost saga list --status stuck`"),
                );
            }
        }
    }

    fn replies<'a>(&self, kafka: &Kafka, metrics: &'a Metrics) -> (Inbox, Replies<'a>) {
        let replies =
            Replies { store: Store::new(&reply_topic(kafka)), metrics, locked: Vec::new(), ignored: 0 };
        let settings = Settings {
            topics: vec![reply_topic(kafka)],
            group: kafka.name.scoped("coordinator"),
            // The machine ignores a repeated reply.
            id_header: String::new(),
            id_retention: Duration::MAX,
            batch: BATCH,
            on_bad_event: OnBadEvent::DeadLetter,
        };
        (Inbox::new(self.relay.postgres.clone(), self.relay.kafka.clone(), settings), replies)
    }

    /// Starts new sagas, ends pauses and times steps out.
    async fn run_timers(&self, reply_to: &str, job: JobMonitor<'_>, metrics: &Metrics) -> Result<()> {
        let (_, mut connection) = Primary::find(&(self.relay.postgres)()?).await?;
        // A coordinator that freezes must not keep its sagas from the others.
        connection
            .query(&format!("{}; SET idle_in_transaction_session_timeout = '5s'", store::PLAN_BY_INDEX))
            .await?;
        let (mut store, mut next_count) = (Store::new(reply_to), Instant::now());
        info!("coordinating sagas; replies come to {reply_to}");
        loop {
            connection.query("BEGIN").await?;
            let mut sagas = store.lock(&mut connection, SagaFilter::Due(BATCH)).await?;
            sagas.retain_mut(|saga| saga.handle(Event::Due, None).is_ok());
            store.save(&mut connection, &sagas).await?;
            connection.query_patiently("COMMIT").await?;
            report(&sagas, metrics);
            job.progress();
            let start = Instant::now();
            if start >= next_count {
                metrics.refresh(&mut connection).await?;
                // It reads every open saga, so it is done less often when they are many.
                next_count = start + COUNT_EVERY.max(50 * start.elapsed());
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
    locked: Vec<Saga>,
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
        self.locked = self
            .store
            .lock(connection, SagaFilter::Ids(replies.iter().map(|reply| reply.saga).collect()))
            .await?;
        let mut open: HashMap<_, _> = self.locked.iter_mut().map(|saga| (saga.id, saga)).collect();
        self.ignored = 0;
        for reply in replies {
            let id = reply.saga;
            if let Err(why) =
                open.get_mut(&id).ok_or("it is not in flight").and_then(|saga| saga.handle_reply(reply))
            {
                debug!("ignoring a reply for saga {id}: {why}");
                self.ignored += 1;
            }
        }
        self.store.save(connection, &self.locked).await
    }

    fn committed(&mut self) {
        report(&self.locked, self.metrics);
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
