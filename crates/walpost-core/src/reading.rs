//! Follows the stream: which changes are new, how far it has been read, and whether it is the
//! history that the checkpoint knows.

use crate::{Commit, Lsn, Transaction, guards::Alarm, ledger::ReadThrough};

#[derive(Debug)]
pub struct Reading {
    sent: Option<Commit>,
    /// The server has yet to resend the transaction in `sent`.
    due: bool,
    through: Lsn,
    current: Option<Commit>,
}

impl Reading {
    /// The server resends each transaction whose commit record starts at or after `start`.
    pub fn new(start: Lsn, sent: Option<Commit>) -> Self {
        let due = sent.is_some_and(|sent| sent.ordinal > 0 && sent.transaction.commit_lsn >= start);
        Self { sent, due, through: start, current: None }
    }

    pub fn begin(&mut self, transaction: Transaction) -> Result<(), Alarm> {
        if let Some(sent) = self.awaited().filter(|sent| transaction.commit_lsn >= sent.commit_lsn) {
            if transaction != sent {
                return Err(Alarm::OtherHistory { sent });
            }
            self.due = false;
        }
        self.current = Some(Commit { transaction, ordinal: 0 });
        Ok(())
    }

    /// Counts an insert or a transactional message, whoever it is for.
    pub fn change(&mut self) -> Option<Commit> {
        let current = self.current.as_mut()?;
        current.ordinal += 1;
        Some(*current)
    }

    /// Whether an earlier session dealt with this change.
    pub fn was_sent(&self, change: Commit) -> bool {
        self.sent.is_some_and(|sent| change.position() <= sent.position())
    }

    /// The change's record is in the ledger's open batch.
    pub fn mark_sent(&mut self, change: Commit) {
        self.sent = Some(change);
    }

    pub fn commit(&mut self, end_lsn: Lsn) {
        self.current = None;
        self.through = self.through.max(end_lsn);
    }

    /// A keepalive counts only between transactions. After a reconnect it may lie in the past.
    pub fn keepalive(&mut self, lsn: Lsn) -> Result<(), Alarm> {
        if self.current.is_none() {
            if let Some(sent) = self.awaited().filter(|sent| lsn > sent.commit_lsn) {
                return Err(Alarm::OtherHistory { sent });
            }
            self.through = self.through.max(lsn);
        }
        Ok(())
    }

    /// `None` until the stream has shown that it is our history: nothing may be stored before that.
    pub fn through(&self) -> Option<ReadThrough> {
        (!self.due).then_some(ReadThrough(self.through))
    }

    pub fn sent(&self) -> Option<Commit> {
        self.sent
    }

    /// Where the transaction that is being read commits.
    pub fn commit_lsn(&self) -> Lsn {
        self.current.map_or(self.through, |current| current.transaction.commit_lsn)
    }

    pub fn in_transaction(&self) -> bool {
        self.current.is_some()
    }

    fn awaited(&self) -> Option<Transaction> {
        self.sent.filter(|_| self.due).map(|sent| sent.transaction)
    }
}
