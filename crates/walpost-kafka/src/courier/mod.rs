//! Sends records to Kafka and commits checkpoints, by the ledger's rules.
//!
//! Exactly once, a batch's records and its checkpoint are one Kafka transaction, so nothing can be
//! sent while it commits. At least once, the records go through a second, idempotent producer that
//! never pauses, and the checkpoint follows their reports.
//!
//! After any error the courier must be dropped. It never aborts a transaction and never sends a
//! record again: the next courier fences this one, and the stored checkpoint says what happened.

mod lessons;
mod outlets;
mod producer;
mod pump;
mod routes;
mod sending;

use std::time::Duration;

pub use lessons::Lessons;
use producer::{Producer, Reports};
use rdkafka::error::RDKafkaErrorCode as Code;
use routes::Routes;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use walpost_core::{
    BadEvent, Error, Record, Result,
    checkpoint::Checkpoint,
    ledger::{Acknowledged, Batch, Confirmable, Ledger, ReadThrough},
    receipt::Receipts,
};

use crate::{
    Cluster, Delivery,
    checkpoints::{self, CHECKPOINT_KEY, FENCE_KEY, Latest},
};

/// A courier that has waited this long for Kafka gives up, so that its relay lets go of the lock.
const STALL_LIMIT: Duration = Duration::from_secs(20);

/// What became of a record.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// It is in the ledger's open batch.
    Sent,
    /// It can never be sent as it is.
    Bad(BadEvent),
    /// It can be sent once someone has mended Kafka's side, such as a topic or an ACL.
    Blocked(Error),
}

pub struct Courier<'a> {
    /// For events of the open batch. They are stored with its checkpoint.
    pub receipts: Receipts,

    cluster: Cluster,
    lessons: &'a mut Lessons,
    transactional: Producer,
    /// Carries the events at least once.
    idempotent: Option<Producer>,
    routes: Routes,
    compressed: bool,

    ledger: Ledger,
    commit: Commit,
    /// The open transaction has records.
    in_transaction: bool,
    stored: Option<Confirmable>,

    bytes_in_flight: usize,
    /// Counts the times that every record had its report.
    round: u64,
    last_offset: i64,
    last_progress: Instant,
    failures: Vec<lessons::Failure>,
}

/// How far the sealed batch has got.
enum Commit {
    None,
    /// Its records await their reports. At least once, its receipts and checkpoint have yet to be sent.
    Flushing(Vec<Record>),
    /// At least once, so many of those await their reports.
    Checkpointing(Acknowledged, u64),
    Committing {
        acknowledged: Acknowledged,
        call: AbortOnDropHandle<Result<()>>,
        coordinator_failures: u64,
    },
}

impl<'a> Courier<'a> {
    /// Becomes the relay's leader in Kafka: it fences every earlier one, and reads what they stored.
    pub async fn lead(cluster: &Cluster, lessons: &'a mut Lessons) -> Result<(Self, Latest)> {
        let mut courier = Self::open(cluster, "relay", cluster.kafka.config.delivery, lessons).await?;
        courier.seal_with(ReadThrough::default(), Some(courier.own_record(FENCE_KEY, Some(b"{}"))))?;
        courier.settle().await?;
        courier.stored = None;
        let latest = checkpoints::before_fence(cluster, courier.last_offset).await?;
        Ok((courier, latest))
    }

    /// A courier for a job that runs beside the relay, under its own transactional id.
    pub async fn beside(cluster: &Cluster, job: &str, lessons: &'a mut Lessons) -> Result<Self> {
        Self::open(cluster, job, Delivery::ExactlyOnce, lessons).await
    }

    async fn open(
        cluster: &Cluster,
        job: &str,
        delivery: Delivery,
        lessons: &'a mut Lessons,
    ) -> Result<Self> {
        let kafka = &cluster.kafka;
        let transactional = Producer::new(kafka, Some(&kafka.name.scoped(job)), lessons.batch_limit)?;
        let idempotent = (delivery == Delivery::AtLeastOnce)
            .then(|| Producer::new(kafka, None, lessons.batch_limit))
            .transpose()?;
        transactional.fence().await?;
        Ok(Self {
            receipts: Receipts::default(),
            cluster: cluster.clone(),
            lessons,
            transactional,
            idempotent,
            routes: Routes::default(),
            compressed: kafka.compresses(),
            ledger: Ledger::default(),
            commit: Commit::None,
            in_transaction: false,
            stored: None,
            bytes_in_flight: 0,
            round: 0,
            last_offset: 0,
            last_progress: Instant::now(),
            failures: Vec::new(),
        })
    }

    /// Whether a sealed batch has yet to be stored. No other can be sealed until then.
    pub fn is_committing(&self) -> bool {
        self.ledger.is_sealed()
    }

    /// Whether a consumer can see every record that was sent.
    pub fn is_delivered(&self) -> bool {
        self.ledger.outstanding() == 0
            && (self.idempotent.is_some() || !self.in_transaction && !self.is_committing())
    }

    /// Seals the open batch, to be committed with `checkpoint` while [`Self::progress`] is driven.
    pub fn seal(&mut self, read: ReadThrough, checkpoint: Option<&Checkpoint>) -> Result<()> {
        self.seal_with(
            read,
            checkpoint.map(|checkpoint| self.own_record(CHECKPOINT_KEY, Some(&checkpoint.encode()))),
        )
    }

    /// Commits all that was sent, with a checkpoint that owes nothing to the stream.
    pub async fn commit(&mut self, checkpoint: Option<&Checkpoint>) -> Result<()> {
        self.settle().await?;
        self.seal(ReadThrough::default(), checkpoint)?;
        self.settle().await?;
        self.stored = None;
        Ok(())
    }

    /// Makes it so that the relay has no checkpoint.
    pub async fn erase_checkpoint(&mut self) -> Result<()> {
        self.seal_with(ReadThrough::default(), Some(self.own_record(CHECKPOINT_KEY, None)))?;
        self.settle().await
    }

    /// Waits until the sealed batch, if there is one, is stored.
    pub async fn settle(&mut self) -> Result<()> {
        while self.is_committing() {
            self.progress().await?;
        }
        Ok(())
    }

    /// Yields once for each batch that was stored.
    pub fn take_stored(&mut self) -> Option<Confirmable> {
        self.stored.take()
    }

    /// Waits for the next thing to happen on Kafka's side, and acts on it. It may be cancelled.
    pub async fn progress(&mut self) -> Result<()> {
        let waiting = self.is_committing() || self.ledger.outstanding() > 0;
        let call = match &mut self.commit {
            Commit::Committing { call, .. } => Some(call),
            _ => None,
        };
        let committed = tokio::select! {
            biased;
            Some(outcome) = async { Some(call?.await) } => Some(outcome),
            () = self.transactional.events() => None,
            () = self.idempotent.as_ref().unwrap_or(&self.transactional).events() => None,
            () = sleep_until(self.last_progress + STALL_LIMIT), if waiting => {
                return Err(self.events().context().explain("send to Kafka", None, format!("no answer for {STALL_LIMIT:?}")));
            }
        };
        self.take_reports()?;
        match committed {
            Some(outcome) => {
                self.finish_commit(outcome.map_err(|error| Error::transient(error.to_string())).flatten())
            }
            None => self.advance_commit(),
        }
    }

    fn events(&self) -> &Producer {
        self.idempotent.as_ref().unwrap_or(&self.transactional)
    }

    fn own_record(&self, key: &[u8], value: Option<&[u8]>) -> Record {
        record(self.cluster.kafka.name.checkpoint_topic(), key, value)
    }

    fn seal_with(&mut self, read: ReadThrough, checkpoint: Option<Record>) -> Result<()> {
        self.note_waiting();
        let receipts = std::mem::take(&mut self.receipts).into_records();
        let receipts = receipts.map(|(key, value)| {
            record(self.cluster.kafka.name.receipt_topic(), key.as_bytes(), Some(&value))
        });
        let mut own: Vec<_> = receipts.chain(checkpoint).collect();
        if self.idempotent.is_none() {
            // They are part of the batch, and count only if the transaction commits.
            own.drain(..).try_for_each(|record| self.enqueue(&record, 0))?;
        }
        self.ledger.seal(read);
        self.commit = Commit::Flushing(own);
        self.advance_commit()
    }

    fn advance_commit(&mut self) -> Result<()> {
        if let Commit::Flushing(own) = &mut self.commit
            && let Some(acknowledged) = self.ledger.acknowledged()
        {
            let own = std::mem::take(own);
            for record in &own {
                self.in_transaction = true;
                self.transactional
                    .enqueue(record, 0, Batch::default())
                    .map_err(|error| self.failure(Some(&error), None))?;
            }
            self.await_own(acknowledged, own.len() as u64);
        }
        Ok(())
    }

    fn await_own(&mut self, acknowledged: Acknowledged, reports: u64) {
        match reports {
            0 => self.start_commit(acknowledged),
            _ => self.commit = Commit::Checkpointing(acknowledged, reports),
        }
    }

    fn start_commit(&mut self, acknowledged: Acknowledged) {
        if !std::mem::take(&mut self.in_transaction) {
            (self.commit, self.stored) = (Commit::None, Some(self.ledger.stored(acknowledged)));
            return;
        }
        let coordinator_failures = self.transactional.context().coordinator_failures();
        let call = AbortOnDropHandle::new(tokio::spawn(self.transactional.commit()));
        self.commit = Commit::Committing { acknowledged, call, coordinator_failures };
    }

    fn finish_commit(&mut self, outcome: Result<()>) -> Result<()> {
        if let Commit::Committing { acknowledged, coordinator_failures, .. } =
            std::mem::replace(&mut self.commit, Commit::None)
        {
            outcome?;
            // librdkafka sends EndTxn again when its connection breaks. The first may still be on its
            // way, and would commit the next transaction halfway (KAFKA-17754) unless the epoch moves.
            if self.transactional.context().coordinator_failures() != coordinator_failures {
                return Err(Error::transient("the connection to Kafka broke during a commit"));
            }
            (self.stored, self.last_progress) = (Some(self.ledger.stored(acknowledged)), Instant::now());
        }
        Ok(())
    }

    fn take_reports(&mut self) -> Result<()> {
        let own = self.transactional.take_reports();
        let arrived: u64 = own.acknowledged.iter().sum();
        if arrived > 0 {
            self.last_offset = own.last_offset;
        }
        match self.idempotent.as_ref().map(Producer::take_reports) {
            None => self.count(own),
            Some(events) => {
                self.count(events);
                self.failures.extend(own.failures);
                match std::mem::replace(&mut self.commit, Commit::None) {
                    Commit::Checkpointing(acknowledged, awaited) => {
                        self.await_own(acknowledged, awaited - arrived)
                    }
                    other => self.commit = other,
                }
            }
        }
        if self.failures.is_empty() { Ok(()) } else { Err(self.failure(None, None)) }
    }

    fn count(&mut self, reports: Reports) {
        self.ledger.acknowledge(Batch(false), reports.acknowledged[0]);
        self.ledger.acknowledge(Batch(true), reports.acknowledged[1]);
        self.failures.extend(reports.failures);
        self.bytes_in_flight -= reports.bytes;
        if reports.bytes > 0 {
            self.last_progress = Instant::now();
            self.round += u64::from(self.ledger.outstanding() == 0);
        }
    }

    /// Starts the stall clock, unless it is running.
    fn note_waiting(&mut self) {
        if self.ledger.outstanding() == 0 && !self.is_committing() {
            self.last_progress = Instant::now();
        }
    }

    /// The error that ends this courier. On the way it leaves what it can learn to the next.
    fn failure(&mut self, refused: Option<&rdkafka::error::KafkaError>, lone: Option<&Record>) -> Error {
        let death = self.events().cause_of_death().or_else(|| self.transactional.cause_of_death());
        let late = self.events().take_reports();
        self.failures.extend(late.failures);
        let first = self.failures.iter().find(|failure| !failure.is_bystander());
        let code: Option<Code> = first.map(|failure| failure.code).or(death.as_ref().map(|(code, _)| *code));
        match lone {
            Some(record) => self.lessons.learn_from_lone(record, code),
            None => {
                let limit = first.and_then(|failure| self.routes.get(&failure.topic)?.rules.max_bytes);
                self.lessons.learn_from_batch(&self.failures, code, limit);
            }
        }
        let context = self.events().context();
        match (first, death, refused) {
            (Some(failure), ..) => {
                context.explain(format!("send to topic {}", failure.topic), code, failure.code)
            }
            (_, Some((_, error)), _) => error,
            (.., Some(error)) => context.failed("send to Kafka", error),
            _ => Error::transient("cannot send to Kafka: the producer has stopped"),
        }
    }
}

fn record(topic: String, key: &[u8], value: Option<&[u8]>) -> Record {
    let mut record = Record { topic, ..Record::default() };
    record.key.set(key);
    value.into_iter().for_each(|value| record.value.set(value));
    record
}
