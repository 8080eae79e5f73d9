//! At least once: events go through an idempotent producer that never pauses. A batch's receipts and
//! state records follow in a transaction of their own, once all its events are acknowledged.

use std::time::Duration;

use foldhash::HashMap;
use rdkafka::error::KafkaResult;
use tokio::time::Instant;
use walpost_core::{
    Record, Result,
    engine::confirm::{Acknowledged, Batch},
};

use super::{in_flight::InFlight, producer::Producer, transactions::Transactions};

/// A partition may have forgotten a producer that was silent for so long. Kafka's default is a day.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);

pub struct AtLeastOnce {
    pub transactions: Transactions,
    /// Carries the events.
    pub idempotent: Producer,
    /// The sealed batch's state, held back until its events are acknowledged.
    unsent_state: Vec<Record>,
    sent_state: Option<SentState>,
    /// Counts the times that every event had its report.
    round: u64,
    /// By topic and partition.
    written: HashMap<String, HashMap<i32, PartitionUse>>,
}

/// The sealed batch's state, while it awaits its reports.
struct SentState {
    acknowledged: Acknowledged,
    missing_reports: u64,
}

/// Since when a partition has known the producer.
struct PartitionUse {
    /// The round in which its first record was sent.
    first_round: u64,
    last_sent: Instant,
}

impl AtLeastOnce {
    pub fn new(transactions: Transactions, idempotent: Producer) -> Self {
        Self {
            transactions,
            idempotent,
            unsent_state: Vec::new(),
            sent_state: None,
            round: 0,
            written: HashMap::default(),
        }
    }

    /// A consumer sees a record once it is acknowledged.
    pub fn is_delivered(&self, in_flight: &InFlight) -> bool {
        in_flight.batches.outstanding() == 0
    }

    /// Notes a record for a partition, and says whether it must wait for all reports first.
    ///
    /// A partition takes any sequence number from a producer that it does not know. Were the first
    /// batch to fail, the second could pass it, and no transaction would take that back. So nothing
    /// follows a partition's first record while that may still lack its report.
    pub fn needs_flush_before(&mut self, topic: &str, partition: i32, now: Instant) -> bool {
        let partitions = match self.written.get_mut(topic) {
            Some(partitions) => partitions,
            None => self.written.entry(topic.to_owned()).or_default(),
        };
        match partitions.get_mut(&partition) {
            Some(known) if now - known.last_sent < FORGOTTEN_AFTER => {
                known.last_sent = now;
                known.first_round == self.round
            }
            _ => {
                partitions.insert(partition, PartitionUse { first_round: self.round, last_sent: now });
                false
            }
        }
    }

    pub fn enqueue(&mut self, record: &Record, partition: i32, in_flight: &mut InFlight) -> KafkaResult<()> {
        let batch = in_flight.batches.admit();
        in_flight.bytes += self.idempotent.enqueue(record, partition, batch)?;
        Ok(())
    }

    pub fn add_state(&mut self, records: Vec<Record>) {
        self.unsent_state = records;
    }

    /// As [`Transactions::wait`], for both producers.
    pub async fn wait(&mut self) -> Option<Result<()>> {
        tokio::select! {
            biased;
            committed = self.transactions.wait() => committed,
            () = self.idempotent.ready() => None,
        }
    }

    pub fn take_reports(&mut self, in_flight: &mut InFlight) {
        let of_state = self.transactions.take_reports();
        let of_events = self.idempotent.take_reports();
        let has_event_reports = of_events.bytes > 0;
        in_flight.count(of_events);
        if has_event_reports && in_flight.batches.outstanding() == 0 {
            self.round += 1;
        }
        if let Some(sent) = &mut self.sent_state {
            sent.missing_reports -= of_state.successes();
        }
        in_flight.failures.extend(of_state.failures);
    }

    /// Sends the sealed batch's state once its events are acknowledged, and commits once that is too.
    pub fn advance(&mut self, in_flight: &mut InFlight) -> KafkaResult<()> {
        if let Some(acknowledged) = in_flight.batches.acknowledged() {
            let records = std::mem::take(&mut self.unsent_state);
            for record in &records {
                self.transactions.enqueue(record, 0, Batch::default())?;
            }
            self.sent_state = Some(SentState { acknowledged, missing_reports: records.len() as u64 });
        }
        if let Some(sent) = self.sent_state.take_if(|sent| sent.missing_reports == 0) {
            self.transactions.start_commit(sent.acknowledged, in_flight);
        }
        Ok(())
    }
}
