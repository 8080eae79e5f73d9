//! Compares some of one outbox's rows with Kafka.
//!
//! One scan says which records and receipts to expect, and the topics are read against that. Unless each
//! record is there once, a second scan of the same snapshot judges the rows, oldest first.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Serialize;
use walpost_core::{
    Mapper, Result,
    engine::Duty,
    evidence::{Bounds, Evidence, Found, Place, Verdict},
    outbox::OnBadEvent,
    row::Row,
};
use walpost_kafka::Cluster;
use walpost_postgres::{Connection, scan::Scan};

use super::{
    Mode,
    receipts::{GapReceipts, ReceiptTally},
    unsent::Unsent,
};
use crate::{
    outbox::BoundOutbox,
    pipeline::{Judgement, Pipeline},
    tally::RecordTally,
};

const EXAMPLES: usize = 20;

/// Each count is of rows.
#[derive(Debug, Default, Serialize)]
pub struct Findings {
    pub outbox: String,
    pub present: u64,
    /// Its record is not found, but a receipt, its mark or a redriven letter shows that it was sent.
    pub sent: u64,
    /// Not due in Kafka yet.
    pub pending: u64,
    pub dead_letters: u64,
    /// Proved unsent.
    pub missing: u64,
    pub doubled: u64,
    pub different: u64,
    /// The mapping fails on it, and it is no dead letter.
    pub unsendable: u64,
    /// Nothing shows whether it was sent.
    pub unknown: u64,
    /// Those of the unknown that may lie in an open gap.
    pub unknown_in_gaps: u64,
    /// The first few that are amiss.
    pub examples: Vec<String>,
}

impl Findings {
    fn note(&mut self, example: impl FnOnce() -> String) {
        if self.examples.len() < EXAMPLES {
            self.examples.push(example());
        }
    }
}

/// What [`with_notes`] has a scan note of each row.
struct Notes {
    xmin: u32,
    is_marked: bool,
    /// The selection has it.
    is_picked: bool,
}

impl Notes {
    fn read(notes: &Row) -> Self {
        let xmin = notes.cell(0).and_then(|cell| str::from_utf8(cell).ok()?.parse().ok());
        Self {
            xmin: xmin.unwrap_or(0),
            is_marked: notes.cell(1) == Some(b"t"),
            is_picked: notes.cell(2) == Some(b"t"),
        }
    }
}

/// Has `scan` note what a comparison needs. `narrow` leaves the rows that the selection has.
pub fn with_notes<'a>(
    outbox: &BoundOutbox,
    scan: Scan<'a>,
    narrow: impl FnOnce(Scan<'a>) -> Result<Scan<'a>>,
) -> Result<Scan<'a>> {
    let is_marked = outbox.cleanup.as_ref().and_then(|cleanup| cleanup.is_marked());
    let scan = scan.noting("xmin").noting(is_marked.as_deref().unwrap_or("false"));
    Ok(scan.clone().noting_match(narrow(scan)?))
}

/// The work on one outbox.
pub struct Comparison<'a> {
    pub outbox: &'a BoundOutbox,
    pub mode: Mode,
    pub bounds: Bounds,
    pub unsent: &'a Unsent,
    pub receipts: &'a GapReceipts,
    /// When the first of its open gaps was accepted.
    pub accepted_at: Option<Timestamp>,
    /// The outbox has yet to start, so this is a rehearsal against a poller's topics.
    pub is_rehearsal: bool,
    pub pipeline: Pipeline,
    pub findings: Findings,
    /// The gaps that may still have a row which is not in Kafka.
    pub unmended: BTreeSet<u32>,
}

/// What Kafka has for the rows of one scan.
pub struct Tallies {
    records: RecordTally,
    receipts: ReceiptTally,
}

impl Comparison<'_> {
    /// Returns `None` if that has settled every row.
    pub async fn tally(
        &mut self,
        scan: &Scan<'_>,
        connection: &mut Connection,
        cluster: &Cluster,
    ) -> Result<Option<Tallies>> {
        let mut records = RecordTally::new(self.outbox.config.mapping.unrepeatable());
        let (mut mapper, mut rows) = (self.outbox.mapper(), scan.rows(connection).await?);
        let mut receipts = self.receipts.tally(&self.outbox.id, &mapper);
        let (mut expected, mut is_plain, mut has_gap_rows) = (0, true, false);
        while rows.advance().await? {
            let (row, notes) = (rows.row(), Notes::read(&rows.notes()));
            if self.bounds.place(notes.xmin) > Place::Outside {
                receipts.expect(&row);
                has_gap_rows = true;
            }
            if self.is_in_slot(&mapper, &row, &notes)
                || self.is_redriven(&mapper, &row, &notes) == Some(false)
            {
                is_plain = false;
                continue;
            }
            match self.pipeline.judge(&mut mapper, &row) {
                Judgement::Event(record) => {
                    records.expect(record);
                    expected += 1;
                }
                Judgement::LeftOut => {}
                Judgement::Bad(_) => is_plain = false,
            }
        }
        let records = records.read_topics(cluster).await?;
        if has_gap_rows {
            receipts = receipts.read(cluster).await?;
        } else if is_plain && records.tally.has_each_once() {
            self.findings.present += expected;
            return Ok(None);
        }
        Ok(Some(Tallies { records, receipts }))
    }

    /// Counts the row, and says what a repair must do with it.
    pub fn judge(&mut self, tallies: &mut Tallies, mapper: &mut Mapper, row: &Row, notes: &Row) -> Duty {
        let notes = Notes::read(notes);
        let place = self.bounds.place(notes.xmin);
        let receipt = if place > Place::Outside { tallies.receipts.take(row) } else { Found::Nothing };
        let is_redriven = self.is_redriven(mapper, row, &notes);
        if self.is_in_slot(mapper, row, &notes) {
            self.findings.pending += 1;
            return Duty::Nothing;
        } else if is_redriven == Some(false) {
            self.findings.dead_letters += 1;
            return Duty::Nothing;
        }
        let mut evidence = Evidence {
            xmin: notes.xmin,
            record: Found::Nothing,
            receipt,
            is_marked: notes.is_marked,
            has_id: true,
            is_topic_whole: true,
        };
        // The topic that lacks it, or why it cannot be sent.
        let problem = match self.pipeline.judge(mapper, row) {
            Judgement::LeftOut => return Duty::Nothing,
            Judgement::Bad(why) => Err(why),
            Judgement::Event(record) => {
                evidence.record = tallies.records.take(record);
                evidence.has_id = tallies.records.has_id(record) || self.is_rehearsal;
                evidence.is_topic_whole = tallies.records.is_whole(&record.topic);
                Ok(&record.topic)
            }
        };
        let verdict = match self.bounds.judge(evidence) {
            Verdict::Missing | Verdict::Unknown if is_redriven.is_some() => Verdict::Sent,
            verdict => verdict,
        };

        let findings = &mut self.findings;
        let (count, what) = match verdict {
            Verdict::Present => (&mut findings.present, None),
            Verdict::Sent => (&mut findings.sent, None),
            // With no poller's work to check, the first start's backfill choice has yet to decide.
            Verdict::Missing | Verdict::Unknown
                if self.is_rehearsal && problem.is_ok() && self.outbox.config.pending.is_none() =>
            {
                (&mut findings.pending, None)
            }
            Verdict::Unknown if place > Place::Outside => {
                (&mut findings.unknown, Some("may lie in a gap, and is not in"))
            }
            Verdict::Unknown => (&mut findings.unknown, None),
            Verdict::Missing if problem.is_err() => (&mut findings.unsendable, Some("cannot be sent")),
            Verdict::Missing => (&mut findings.missing, Some("is missing from")),
            Verdict::Doubled => (&mut findings.doubled, Some("is more than once in")),
            Verdict::Different => (&mut findings.different, Some("differs from its record in")),
        };
        *count += 1;
        findings.unknown_in_gaps += u64::from(verdict == Verdict::Unknown && place > Place::Outside);
        if let Some(what) = what {
            findings.note(|| match &problem {
                Ok(topic) => format!("event {} {what} topic {topic}", mapper.describe(row)),
                Err(why) => format!("event {} cannot be sent: {why}", mapper.describe(row)),
            });
        }

        let sets_aside = place > Place::Outside && self.outbox.config.on_bad_event == OnBadEvent::DeadLetter;
        let may_send = notes.is_picked && (problem.is_ok() || sets_aside);
        match (verdict, self.mode) {
            (Verdict::Missing, Mode::Repair { .. })
            | (Verdict::Unknown, Mode::Repair { include_unknown: true })
                if may_send =>
            {
                Duty::Send
            }
            (Verdict::Missing | Verdict::Unknown, _) => {
                self.unmended.extend(self.bounds.gaps_around(notes.xmin));
                Duty::Nothing
            }
            // An earlier repair was cut short between its commit and its clean-up.
            _ if receipt == Found::Once && !notes.is_marked && self.outbox.config.cleans_at_once() => {
                Duty::Clean
            }
            _ => Duty::Nothing,
        }
    }

    fn is_in_slot(&self, mapper: &Mapper, row: &Row, notes: &Notes) -> bool {
        self.unsent.is_in_slot(mapper, row, self.bounds.is_new(notes.xmin))
    }

    /// `None` if the row's event is no dead letter.
    fn is_redriven(&self, mapper: &Mapper, row: &Row, notes: &Notes) -> Option<bool> {
        let unread_until = self.accepted_at.filter(|_| self.bounds.is_new(notes.xmin));
        self.unsent.letter(mapper, row, notes.xmin, unread_until).map(|letter| letter.redriven)
    }
}
