//! What may be confirmed to PostgreSQL.
//!
//! ```text
//! the slot's confirmed LSN <= the checkpoint in Kafka <= what Kafka has acknowledged
//! ```
//!
//! Records go out in batches. Sealing a batch ties it to how far the stream was read. Once Kafka
//! has acknowledged all its records, in any order, the ledger yields an [`Acknowledged`], which
//! the checkpoint's commit needs. Only that gives a [`Confirmable`], and only a `Confirmable` moves
//! the slot. Neither can be made anywhere else.
//!
//! There is no way to record a failure: a failed record leaves its batch open for good, and the
//! session ends.

use crate::Lsn;

#[derive(Debug, Default)]
pub struct Ledger {
    /// The records that Kafka has yet to acknowledge, for each of the two batches.
    outstanding: [u64; 2],
    open: Batch,
    sealed: Sealed,
}

/// Travels with a record and comes back with its delivery report. Two are enough, since a batch is
/// sealed only after the one before it is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Batch(pub bool);

#[derive(Debug, Default)]
enum Sealed {
    #[default]
    Nothing,
    AwaitingReports(ReadThrough),
    BeingStored,
}

/// Every transaction that committed below this LSN has been handed to the ledger in full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadThrough(pub(crate) Lsn);

impl ReadThrough {
    pub fn lsn(self) -> Lsn {
        self.0
    }
}

/// Kafka has acknowledged the sealed batch, and so everything before it.
#[derive(Debug)]
pub struct Acknowledged(ReadThrough);

/// Everything below this LSN is in Kafka, and the checkpoint says so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Confirmable(Lsn);

impl Confirmable {
    pub fn lsn(self) -> Lsn {
        self.0
    }

    /// Confirming less is always safe.
    pub fn at_most(self, limit: Lsn) -> Self {
        Self(self.0.min(limit))
    }
}

impl Ledger {
    /// Counts a record that is about to be sent.
    pub fn admit(&mut self) -> Batch {
        self.outstanding[usize::from(self.open.0)] += 1;
        self.open
    }

    pub fn acknowledge(&mut self, batch: Batch, records: u64) {
        self.outstanding[usize::from(batch.0)] -= records;
    }

    /// The records that were sent and are not yet acknowledged.
    pub fn outstanding(&self) -> u64 {
        self.outstanding.iter().sum()
    }

    pub fn is_sealed(&self) -> bool {
        !matches!(self.sealed, Sealed::Nothing)
    }

    pub fn seal(&mut self, read: ReadThrough) {
        assert!(!self.is_sealed(), "the batch before is not stored yet");
        self.sealed = Sealed::AwaitingReports(read);
        self.open = Batch(!self.open.0);
    }

    /// Yields once for each sealed batch, when its last report has come.
    pub fn acknowledged(&mut self) -> Option<Acknowledged> {
        match self.sealed {
            Sealed::AwaitingReports(read) if self.outstanding[usize::from(!self.open.0)] == 0 => {
                self.sealed = Sealed::BeingStored;
                Some(Acknowledged(read))
            }
            _ => None,
        }
    }

    /// Kafka has committed the checkpoint of the acknowledged batch.
    pub fn stored(&mut self, Acknowledged(read): Acknowledged) -> Confirmable {
        self.sealed = Sealed::Nothing;
        Confirmable(read.0)
    }
}
