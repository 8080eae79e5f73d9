//! Exactly once: a batch's events, its receipts and its state records are one Kafka transaction.
//! So nothing can be sent from the seal until the commit has ended.

use rdkafka::error::KafkaResult;
use walpost_core::Record;

use super::{in_flight::InFlight, transactions::Transactions};

pub struct ExactlyOnce {
    pub transactions: Transactions,
}

impl ExactlyOnce {
    /// Whether the next record must wait, because it would land in the sealed batch's transaction.
    pub fn is_paused(&self, in_flight: &InFlight) -> bool {
        in_flight.batches.is_sealed()
    }

    /// A consumer sees a record once its transaction has committed.
    pub fn is_delivered(&self, in_flight: &InFlight) -> bool {
        !in_flight.is_waiting() && !self.transactions.has_records
    }

    pub fn enqueue(&mut self, record: &Record, partition: i32, in_flight: &mut InFlight) -> KafkaResult<()> {
        let batch = in_flight.batches.admit();
        in_flight.bytes += self.transactions.enqueue(record, partition, batch)?;
        Ok(())
    }

    /// The state is part of the batch, and counts only if the transaction commits.
    pub fn add_state(&mut self, records: Vec<Record>, in_flight: &mut InFlight) -> KafkaResult<()> {
        records.iter().try_for_each(|record| self.enqueue(record, 0, in_flight))
    }

    pub fn take_reports(&mut self, in_flight: &mut InFlight) {
        in_flight.count(self.transactions.take_reports());
    }

    /// Commits the sealed batch once all its records are acknowledged.
    pub fn advance(&mut self, in_flight: &mut InFlight) {
        if let Some(acknowledged) = in_flight.batches.acknowledged() {
            self.transactions.start_commit(acknowledged, in_flight);
        }
    }
}
