//! Decides whether a retained row's event was sent, from what is known of that very row.
//!
//! A record that is found shows that it was. One that is not found shows nothing where Kafka has
//! dropped records, so a gap's bounds and the receipts must then show that it was not.

use serde::Deserialize;

use crate::{
    Snapshot,
    formats::state::{Gap, OutboxState},
    outbox::Outbox,
};

/// What may have happened to a table's rows since their insert. The server's statistics can be late or
/// reset, so they decide only about a row that has a namesake or no id.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Rewrites {
    /// The statistics have counted an UPDATE.
    pub updates: bool,
    /// Rows were deleted or truncated, so their keys may have been used again.
    pub deletes: bool,
    /// The transactions that may have rewritten the whole table.
    pub xids: Vec<u32>,
}

/// Where a row's `xmin` puts it among the open gaps, from the least to the most that it tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Outside,
    /// It was written after a gap, perhaps by an UPDATE of one of the gap's rows.
    Later,
    /// It may lie in a gap, and may have been sent all the same.
    Within,
    /// It lies in a gap and was not sent before that was accepted. Since then, it would have a receipt.
    Unsent,
}

/// What a topic or the receipts have for a row, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Found {
    Nothing,
    /// Its id or key, with other contents.
    Different,
    Once,
    Doubled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Present,
    /// Its record is not found, but a receipt, its mark or a redriven letter shows that it was sent.
    Sent,
    Doubled,
    Different,
    /// It is proved unsent.
    Missing,
    Unknown,
}

/// What is known of one row.
#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    pub xmin: u32,
    pub record: Found,
    pub receipt: Found,
    pub is_marked: bool,
    /// Its record has an id header. Without one, an UPDATE makes it look like another event.
    pub has_id: bool,
    /// Its topic has never dropped a record.
    pub is_topic_whole: bool,
}

/// What one outbox's state says of its rows, in one snapshot.
#[derive(Debug)]
pub struct Bounds {
    now: Snapshot,
    gaps: Vec<GapBounds>,
    rewrites: Rewrites,
    /// As in [`OutboxState`].
    owed_from: u64,
    mapped_from: u64,
}

#[derive(Debug)]
struct GapBounds {
    id: u32,
    /// `None` if any row may lie in the gap.
    from: Option<Snapshot>,
    until: u64,
    /// `None` if the bounds prove no row unsent.
    sent_below: Option<u64>,
    sent_runs: Vec<(u64, u64)>,
}

impl Bounds {
    /// `stored` is `None` before the outbox's first start.
    pub fn new(now: Snapshot, config: &Outbox, stored: Option<&OutboxState>, mut rewrites: Rewrites) -> Self {
        // Those updates are walpost's own, and the mark tells them.
        rewrites.updates &= config.mark().is_none();
        let since = |bound: Option<u64>, hash: Option<u64>, today: u64| {
            bound.filter(|_| hash.is_none_or(|hash| hash == today)).unwrap_or(u64::MAX)
        };
        Self {
            now,
            gaps: Vec::new(),
            rewrites,
            owed_from: stored.map_or(0, |it| since(it.owed_from, it.selection, config.selection())),
            mapped_from: stored.map_or(0, |it| since(it.mapped_from, it.mapping, config.mapping_hash())),
        }
    }

    /// `has_receipts` says that each row which was sent since the gap was accepted still has one.
    pub fn add_gap(&mut self, gap: &Gap, config: &Outbox, has_receipts: bool) {
        // An `xmin` has 32 bits, and so tells nothing past half of their range.
        let is_near = |from: &&Snapshot| self.now.xmax().saturating_sub(from.xmin()) < 1 << 31;
        let from = gap.from.as_ref().map(|from| &from.snapshot).filter(is_near).cloned();
        // Rows that were marked in the gap's period must still show as such.
        let sees_marks = gap.mark.is_none() || gap.mark.as_deref() == config.mark();
        let sent_below = gap.sent_below.filter(|_| has_receipts && sees_marks && from.is_some());
        self.gaps.push(GapBounds {
            id: gap.id,
            from,
            until: gap.until.snapshot.xmax(),
            sent_below,
            sent_runs: gap.sent_runs.clone(),
        });
    }

    /// For a gap whose transaction ids are those of another history.
    pub fn add_foreign_gap(&mut self, gap: &Gap) {
        self.gaps.push(GapBounds {
            id: gap.id,
            from: None,
            until: u64::MAX,
            sent_below: None,
            sent_runs: Vec::new(),
        });
    }

    /// No row with an earlier `xmin` lies in a gap. `None` if any may.
    pub fn lowest(&self) -> Option<u64> {
        self.gaps.iter().map(|gap| gap.from.as_ref().map(Snapshot::xmin)).min().flatten()
    }

    /// The gaps that the row may lie in.
    pub fn gaps_around(&self, xmin: u32) -> impl Iterator<Item = u32> {
        self.gaps.iter().filter(move |gap| self.place_in(gap, xmin) > Place::Outside).map(|gap| gap.id)
    }

    pub fn place(&self, xmin: u32) -> Place {
        self.gaps.iter().map(|gap| self.place_in(gap, xmin)).max().unwrap_or(Place::Outside)
    }

    /// Whether the row was surely inserted in a gap, so that nothing older with its key is its own.
    pub fn is_new(&self, xmin: u32) -> bool {
        !self.rewrites.updates && self.place(xmin) == Place::Unsent
    }

    /// Whether today's config is the one that the row's event was owed to and mapped by.
    fn is_comparable(&self, xmin: u32) -> bool {
        self.age(xmin) >= self.owed_from.max(self.mapped_from)
    }

    pub fn judge(&self, row: Evidence) -> Verdict {
        let place = self.place(row.xmin);
        let Rewrites { updates, deletes, .. } = self.rewrites;
        let is_rewritten = self.rewrites.xids.contains(&row.xmin);
        let has_receipt = row.receipt >= Found::Once;
        if row.record >= Found::Once {
            // Without an id, an older event with the same contents would pass for this one.
            let may_be_lookalike = !row.has_id && !has_receipt && !row.is_marked;
            return match place {
                Place::Unsent if may_be_lookalike && !updates => Verdict::Missing,
                Place::Unsent | Place::Later if may_be_lookalike && deletes => Verdict::Unknown,
                _ if row.record == Found::Doubled => Verdict::Doubled,
                _ => Verdict::Present,
            };
        }
        let is_mapped_alike = self.age(row.xmin) >= self.mapped_from;
        // Others can set a mark too, so it does not outweigh a topic that would still have the record.
        let would_be_there =
            row.record == Found::Nothing && row.is_topic_whole && row.has_id && self.is_comparable(row.xmin);
        if place > Place::Outside && (has_receipt || row.is_marked && !would_be_there) {
            return Verdict::Sent;
        }
        // A namesake is an earlier row with its key, or else this one before an UPDATE.
        let has_namesake = row.record == Found::Different || row.receipt == Found::Different;
        let is_missing = match place {
            Place::Unsent => !has_namesake || deletes && !updates,
            Place::Later if has_namesake && deletes => false,
            _ if row.record == Found::Different && !is_mapped_alike => return Verdict::Present,
            Place::Within => {
                let is_identified = row.has_id || !updates;
                let is_other_event = !has_namesake || self.has_kept_its_contents(row.xmin);
                // A rewrite brings all rows here, also those that were left out on purpose.
                let is_owed = !is_rewritten || self.lowest().is_none() || self.owed_from == 0;
                row.is_topic_whole && is_mapped_alike && is_identified && is_other_event && is_owed
            }
            _ if row.record == Found::Different => return Verdict::Different,
            _ if row.receipt == Found::Different => return Verdict::Sent,
            Place::Later | Place::Outside => would_be_there,
        };
        if is_missing { Verdict::Missing } else { Verdict::Unknown }
    }

    /// Whether any record that was ever made of the row would be the same as today's.
    fn has_kept_its_contents(&self, xmin: u32) -> bool {
        // A gap without a lower bound comes with a state that was lost, and so with no past.
        let knows_past = self.lowest().is_some();
        knows_past && self.mapped_from == 0 && !self.rewrites.updates && !self.rewrites.xids.contains(&xmin)
    }

    fn place_in(&self, gap: &GapBounds, xmin: u32) -> Place {
        let xid = self.widen(xmin);
        // A savepoint's id is in no snapshot, so only one below all that were in progress is surely shown.
        if gap.from.as_ref().is_some_and(|from| xid < from.xmin()) {
            return Place::Outside;
        }
        let is_shown = gap.from.as_ref().is_some_and(|from| from.shows(xid));
        if self.rewrites.xids.contains(&xmin) {
            Place::Within
        } else if gap.sent_runs.iter().any(|(first, last)| (*first..=*last).contains(&xid)) {
            Place::Outside
        } else if xid >= gap.until {
            Place::Later
        } else if !is_shown && gap.sent_below.is_some_and(|sent_below| xid >= sent_below) {
            Place::Unsent
        } else {
            Place::Within
        }
    }

    /// The earliest transaction that may have written the row's contents.
    fn age(&self, xmin: u32) -> u64 {
        if self.rewrites.xids.contains(&xmin) { 0 } else { self.widen(xmin) }
    }

    /// The `xmin` of a frozen row can be special, or seem to lie in the future.
    fn widen(&self, xmin: u32) -> u64 {
        const FIRST_NORMAL: u32 = 3;
        Some(self.now.widen(xmin)).filter(|&xid| xmin >= FIRST_NORMAL && xid < self.now.xmax()).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EPOCH: u64 = 1 << 32;

    /// A gap across a wraparound, from a clean stop at which one transaction was open.
    fn bounds(rewrites: Rewrites) -> Bounds {
        let from = format!("{0}:{1}:{0}", EPOCH - 20, EPOCH - 10).parse().unwrap();
        let gap = GapBounds {
            id: 1,
            from: Some(from),
            until: EPOCH + 10,
            sent_below: Some(0),
            sent_runs: Vec::new(),
        };
        Bounds { now: Snapshot::below(EPOCH + 20), gaps: vec![gap], rewrites, owed_from: 0, mapped_from: 0 }
    }

    /// A row that is not found in a topic which has dropped records.
    fn expired(xid: u64) -> Evidence {
        let (record, receipt) = (Found::Nothing, Found::Nothing);
        Evidence { xmin: xid as u32, record, receipt, is_marked: false, has_id: true, is_topic_whole: false }
    }

    #[test]
    fn only_a_transaction_that_the_bounds_name_is_unsent_across_a_wraparound() {
        let bounds = bounds(Rewrites::default());
        for (xid, place) in [
            (EPOCH - 21, Place::Outside),
            (EPOCH - 20, Place::Unsent),
            // It may be a savepoint of the open transaction, or a transaction that was sent.
            (EPOCH - 15, Place::Within),
            (EPOCH - 10, Place::Unsent),
            // A frozen row's.
            (EPOCH + 2, Place::Outside),
            (EPOCH + 9, Place::Unsent),
            (EPOCH + 10, Place::Later),
            // From an earlier epoch.
            (EPOCH + 30, Place::Outside),
        ] {
            assert_eq!(bounds.place(xid as u32), place, "{xid}");
            let verdict = if place == Place::Unsent { Verdict::Missing } else { Verdict::Unknown };
            assert_eq!(bounds.judge(expired(xid)), verdict, "{xid}");
        }
    }

    #[test]
    fn a_rewrite_a_mark_a_receipt_or_an_update_outweighs_the_bounds() {
        let row = expired(EPOCH + 5);
        let plain = bounds(Rewrites::default());
        assert_eq!(plain.judge(Evidence { is_marked: true, ..row }), Verdict::Sent);
        assert_eq!(plain.judge(Evidence { receipt: Found::Once, ..row }), Verdict::Sent);

        let rewritten = bounds(Rewrites { xids: vec![row.xmin], ..Rewrites::default() });
        assert_eq!(rewritten.judge(row), Verdict::Unknown);
        assert_eq!(rewritten.judge(Evidence { is_topic_whole: true, ..row }), Verdict::Missing);

        assert_eq!(plain.judge(Evidence { is_marked: true, is_topic_whole: true, ..row }), Verdict::Missing);
    }

    #[test]
    fn a_namesake_is_another_row_only_where_keys_were_freed_and_no_row_was_updated() {
        for (xid, updates, deletes, verdict) in [
            (EPOCH + 5, false, true, Verdict::Missing),
            (EPOCH + 5, true, true, Verdict::Unknown),
            (EPOCH + 5, false, false, Verdict::Unknown),
            (EPOCH + 15, true, true, Verdict::Unknown),
            (EPOCH + 15, true, false, Verdict::Different),
        ] {
            let row = Evidence { record: Found::Different, ..expired(xid) };
            assert_eq!(
                bounds(Rewrites { updates, deletes, xids: Vec::new() }).judge(row),
                verdict,
                "{xid} {updates} {deletes}"
            );
        }
    }
}
