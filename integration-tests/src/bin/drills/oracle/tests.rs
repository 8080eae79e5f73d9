//! Each rule of the oracle fails a journal that breaks it, and allows the exceptions that it should.

use super::judge;
use crate::{history::Id, journal::*};

const SECOND: Time = 1_000_000;

/// Event N has the xid N, is committed in second N, and is sent in second N + 1.
fn three_delivered_events() -> Journal {
    let event = |uid| Event {
        uid,
        outbox: Id::Alpha,
        key: "key".into(),
        kind: 'x',
        pending: false,
        deleted_at_once: false,
        bad: false,
        attached: false,
        transaction: Transaction { xid: uid, began: uid * SECOND, ended: uid * SECOND + 1, lsn: uid },
    };
    let record = |uid| Record {
        uid,
        key: "key".into(),
        value: format!("event {uid}"),
        partition: 0,
        offset: uid as i64,
        sent: (uid + 1) * SECOND,
        backfilled: false,
        late: false,
    };
    Journal {
        events: (1..=3).map(event).collect(),
        records: (1..=3).map(record).collect(),
        runs: vec![Run { ended: 9 * SECOND, filters: [(Id::Alpha, None)].into(), ..Run::default() }],
        owed: [(Id::Alpha, Owed { stream_from: Some(0), ..Owed::default() })].into(),
        ..Journal::default()
    }
}

fn gap(from: &str, until: &str) -> Gap {
    let (from, until) = (Snapshot::parse(from), Snapshot::parse(until).unwrap());
    Gap { outbox: Id::Alpha, from, until, text: String::new(), earliest: 0, latest: Time::MAX }
}

fn verdict(journal: &Journal) -> &'static str {
    judge(journal).map_or_else(|failure| failure.kind, |()| "passed")
}

#[test]
fn a_missing_event_needs_a_gap_around_it_even_if_it_was_repaired() {
    let mut journal = three_delivered_events();
    journal.records[1].late = true;
    let lost = "an event is lost outside any gap";
    for (gap, expected) in [
        (gap("2:2:", "3:3:"), "passed"),
        (gap("2:4:2", "4:4:"), "passed"),
        (gap("3:3:", "4:4:"), lost),
        (gap("1:1:", "2:4:2"), lost),
        (Gap { outbox: Id::Beta, ..gap("1:1:", "4:4:") }, lost),
    ] {
        journal.gaps = vec![gap];
        assert_eq!(verdict(&journal), expected, "{:?}", journal.gaps);
    }
}

#[test]
fn a_gap_reaches_neither_before_its_cause_nor_past_recover() {
    let mut journal = three_delivered_events();
    let wide = "a gap is wider than its cause";
    for (gap, expected) in
        [(gap("2:2:", "3:3:"), "passed"), (gap("1:1:", "3:3:"), wide), (gap("2:2:", "4:4:"), wide)]
    {
        journal.gaps = vec![Gap { earliest: SECOND + 2, latest: 2 * SECOND + 2, ..gap }];
        assert_eq!(verdict(&journal), expected, "{:?}", journal.gaps);
    }
}

#[test]
fn a_duplicate_needs_a_broken_run_at_least_once_or_a_lost_checkpoint() {
    let mut journal = three_delivered_events();
    journal.records.push(Record { offset: 4, sent: 8 * SECOND, ..journal.records[1].clone() });
    journal.runs[0].at_least_once = true;
    journal.rereads.push(Reread { confirmed: 3, until: None });
    assert_eq!(verdict(&journal), "an event came twice");
    journal.rereads[0].confirmed = 2;
    assert_eq!(verdict(&journal), "passed");
    journal.rereads.clear();
    journal.runs[0].broken = true;
    assert_eq!(verdict(&journal), "passed");
    journal.runs[0].at_least_once = false;
    assert_eq!(verdict(&journal), "an event came twice");
}

#[test]
fn only_a_backfilled_record_may_be_out_of_order() {
    let mut journal = three_delivered_events();
    journal.records[0].offset = 9;
    assert_eq!(verdict(&journal), "a key's events are out of order");
    journal.records[0].backfilled = true;
    assert_eq!(verdict(&journal), "passed");
}

#[test]
fn a_row_is_cleaned_up_only_after_its_event_is_sent() {
    let mut journal = three_delivered_events();
    journal.cleaned = vec![(1, 2 * SECOND)];
    assert_eq!(verdict(&journal), "passed");
    journal.cleaned = vec![(2, 2 * SECOND)];
    assert_eq!(verdict(&journal), "a row was cleaned up without its event being delivered");
}

#[test]
fn a_later_filter_excuses_only_events_that_were_not_dealt_with() {
    let mut journal = three_delivered_events();
    journal.records.pop();
    let filters = [(Id::Alpha, Some('x'))].into();
    journal.runs.push(Run { began: 10 * SECOND, ended: 11 * SECOND, filters, ..Run::default() });
    assert_eq!(verdict(&journal), "passed");
    journal.runs[0].caught_up.insert(Id::Alpha, 8 * SECOND);
    assert_eq!(verdict(&journal), "an event is lost outside any gap");
}

#[test]
fn a_retained_row_of_a_gap_must_come_and_only_a_forced_repair_may_double_one() {
    let mut journal = three_delivered_events();
    journal.gaps = vec![gap("2:2:", "3:3:")];
    let repaired = Record { late: true, sent: 20 * SECOND, ..journal.records.remove(1) };
    assert_eq!(verdict(&journal), "passed");
    journal.retained = [2].into();
    assert_eq!(verdict(&journal), "a retained row is not in Kafka after its repair");
    journal.records.push(repaired.clone());
    assert_eq!(verdict(&journal), "passed");

    journal.records.push(Record { sent: 30 * SECOND, ..repaired });
    assert_eq!(verdict(&journal), "a repair added a second copy");
    journal.repairs =
        vec![Repair { began: 29 * SECOND, ended: 31 * SECOND, filters: [].into(), is_forced: true }];
    assert_eq!(verdict(&journal), "passed");
}
