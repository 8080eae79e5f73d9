//! Moments in a database's life, by the transactions that had ended. Unlike an LSN, a table can be
//! asked about those.

use std::{collections::BTreeSet, fmt, str::FromStr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Lsn;

/// Keeps a stored snapshot small, however busy the server is.
const MOST_IN_PROGRESS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    /// Every transaction that the snapshot shows commits below this.
    pub lsn: Lsn,
    /// By the server's clock.
    pub time: Timestamp,
    pub snapshot: Snapshot,
}

impl Moment {
    pub fn shortened(self) -> Self {
        Self { snapshot: self.snapshot.shortened(), ..self }
    }
}

/// A `pg_snapshot`. It shows the transactions below `xmax` that are not in progress.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Snapshot {
    xmax: u64,
    in_progress: BTreeSet<u64>,
}

impl Snapshot {
    /// Shows every transaction below `xid`.
    pub fn below(xid: u64) -> Self {
        Self { xmax: xid, in_progress: BTreeSet::new() }
    }

    pub fn xmin(&self) -> u64 {
        self.in_progress.first().copied().unwrap_or(self.xmax)
    }

    pub fn xmax(&self) -> u64 {
        self.xmax
    }

    pub fn shows(&self, xid: u64) -> bool {
        xid < self.xmax && !self.in_progress.contains(&xid)
    }

    /// The transaction nearest to this snapshot that has these lower 32 bits.
    pub fn widen(&self, xid: u32) -> u64 {
        self.xmax.saturating_add_signed(i64::from(xid.wrapping_sub(self.xmax as u32) as i32))
    }

    /// Shows no more than before, and fits into a checkpoint.
    pub fn shortened(mut self) -> Self {
        if let Some(&cut) = self.in_progress.iter().nth(MOST_IN_PROGRESS) {
            self.in_progress.split_off(&cut);
            self.xmax = cut;
        }
        self
    }

    /// Also shows those of `xids` that fit. They are the stream's, which have 32 bits.
    pub fn including(mut self, xids: impl IntoIterator<Item = u32>) -> Self {
        for xid in xids.into_iter().map(|xid| self.widen(xid)).collect::<BTreeSet<_>>() {
            if xid < self.xmax {
                self.in_progress.remove(&xid);
            } else if self.in_progress.len() as u64 + (xid - self.xmax) <= MOST_IN_PROGRESS as u64 {
                self.in_progress.extend(self.xmax..xid);
                self.xmax = xid + 1;
            }
        }
        self
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let in_progress: Vec<_> = self.in_progress.iter().map(u64::to_string).collect();
        write!(f, "{}:{}:{}", self.xmin(), self.xmax, in_progress.join(","))
    }
}

impl FromStr for Snapshot {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = || {
            let (_xmin, rest) = text.split_once(':')?;
            let (xmax, in_progress) = rest.split_once(':')?;
            let in_progress =
                in_progress.split_terminator(',').map(|xid| xid.parse().ok()).collect::<Option<_>>()?;
            Some(Self { xmax: xmax.parse().ok()?, in_progress })
        };
        parsed().ok_or_else(|| "not a snapshot".into())
    }
}

crate::names::textual!(Snapshot);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn included_transactions_are_shown_across_a_wraparound_and_no_others_are() {
        let epoch = 1 << 32;
        let snapshot: Snapshot = format!("{0}:{1}:{0},{2}", epoch - 9, epoch - 2, epoch - 5).parse().unwrap();
        let wider = snapshot.including([u32::MAX - 4, 4, 1_000_000]);
        let hidden: Vec<_> = (epoch - 20..epoch + 6).filter(|xid| !wider.shows(*xid)).collect();
        assert_eq!(
            hidden,
            [epoch - 9, epoch - 2, epoch - 1, epoch, epoch + 1, epoch + 2, epoch + 3, epoch + 5]
        );
        assert!(!wider.shows(epoch + 1_000_000));
    }

    #[test]
    fn a_shortened_snapshot_shows_nothing_that_was_in_progress() {
        let busy = Snapshot { xmax: 1000, in_progress: (100..1000).step_by(2).collect() };
        let short = busy.clone().shortened();
        assert!(short.to_string().len() < 200 && short.shows(101));
        assert!((0..1100).all(|xid| busy.shows(xid) || !short.shows(xid)));
    }
}
