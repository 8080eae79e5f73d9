//! Follows the stream: how far it has been read, and whether it is the history that the checkpoint knows.

use super::confirm::ReadThrough;
use crate::{Commit, Lsn, Transaction, guards::Alarm};

#[derive(Debug)]
pub struct Reading {
    /// The transaction that was sent last, until the server has sent it again.
    awaited: Option<Transaction>,
    through: Lsn,
    current: Option<Transaction>,
}

impl Reading {
    /// The server resends each transaction whose commit record starts at or after `start`.
    pub fn new(start: Lsn, sent: Option<Commit>) -> Self {
        let resent = sent.filter(|sent| sent.ordinal > 0 && sent.transaction.commit_lsn >= start);
        Self { awaited: resent.map(|sent| sent.transaction), through: start, current: None }
    }

    pub fn begin(&mut self, transaction: Transaction) -> Result<(), Alarm> {
        if let Some(sent) = self.awaited.filter(|sent| transaction.commit_lsn >= sent.commit_lsn) {
            if transaction != sent {
                return Err(Alarm::OtherHistory { sent });
            }
            self.awaited = None;
        }
        self.current = Some(transaction);
        Ok(())
    }

    /// Returns the transaction that has ended.
    pub fn commit(&mut self, end_lsn: Lsn) -> Option<Transaction> {
        self.through = self.through.max(end_lsn);
        self.current.take()
    }

    /// A keepalive counts only between transactions. After a reconnect it may lie in the past.
    pub fn keepalive(&mut self, lsn: Lsn) -> Result<(), Alarm> {
        if self.current.is_none() {
            if let Some(sent) = self.awaited.filter(|sent| lsn > sent.commit_lsn) {
                return Err(Alarm::OtherHistory { sent });
            }
            self.through = self.through.max(lsn);
        }
        Ok(())
    }

    /// Gives up all below `lsn`, which lies in a gap.
    pub(super) fn skip_to(&mut self, lsn: Lsn) {
        self.awaited = None;
        self.commit(lsn);
    }

    /// It stays at zero until the stream has shown that it is our history.
    pub fn through(&self) -> ReadThrough {
        ReadThrough(if self.is_proven() { self.through } else { Lsn::default() })
    }

    pub fn is_proven(&self) -> bool {
        self.awaited.is_none()
    }

    /// Where the transaction that is being read commits, or else how far the stream has come.
    pub fn lsn(&self) -> Lsn {
        self.current.map_or(self.through, |current| current.commit_lsn)
    }

    pub fn in_transaction(&self) -> bool {
        self.current.is_some()
    }
}
