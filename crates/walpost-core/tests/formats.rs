//! The stored state and the mark: each format is read whole, and what cannot be read is refused.

#[path = "formats/log.rs"]
mod log;
#[path = "formats/mark.rs"]
mod mark;

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};
use walpost_core::{
    Commit, Lsn, Position, Transaction,
    formats::{
        checkpoint::{Checkpoint, History, Made, Server},
        log::{CHECKPOINT_KEY, StateReader, StateRecord, StateWriter, Stored, Unreadable, close_gap},
        state::{BackfillProgress, OutboxState, Phase, State},
    },
    outbox::Backfill,
    publication::{Membership, Publication},
};

/// What the first release stored. Every later one must read it.
const VERSION_1: &str = include_str!("formats/checkpoint-1.json");
/// A topic's records, oldest first: one commit, and then a gap's closure.
const VERSION_2: &str = include_str!("formats/checkpoint-2.json");

fn read(topic: &[StateRecord]) -> (Stored, StateWriter) {
    let mut reader = StateReader::default();
    for (key, value) in topic.iter().rev() {
        reader.read(key, value.as_deref());
    }
    reader.finish()
}

fn state_of(topic: &[StateRecord]) -> State {
    read(topic).0.expect("there is a state").expect("it is readable")
}

fn record(key: &str, value: impl Into<Vec<u8>>) -> StateRecord {
    (key.into(), Some(value.into()))
}

fn version_2() -> Vec<StateRecord> {
    let records: Vec<Value> = serde_json::from_str(VERSION_2).unwrap();
    records.iter().map(|json| record(json["key"].as_str().unwrap(), json["value"].to_string())).collect()
}

/// The state of version 2 before the closure.
fn example() -> State {
    state_of(version_2().split_last().unwrap().1)
}

/// Changes a byte or a few, often to ones that leave the JSON valid.
fn damage(bytes: &mut Vec<u8>, rng: &mut Rng) {
    for _ in 0..rng.usize(1..3) {
        let at = rng.usize(..bytes.len());
        let byte = if rng.bool() { rng.u8(..) } else { *rng.choice(b"0199-:/,e").unwrap() };
        match rng.u8(..3) {
            0 => bytes[at] = byte,
            1 => bytes.insert(at, byte),
            _ => drop(bytes.remove(at)),
        }
    }
}

#[test]
fn each_field_of_the_released_checkpoint_arrives() {
    let checkpoint = Checkpoint {
        history: History {
            system: "7591234567890123456".into(),
            timeline: 2,
            database: "shop".into(),
            slot: "walpost".parse().unwrap(),
        },
        server: Server { started: "2026-03-01T10:00:00.123456+00:00".into(), version: 180_001 },
        starting: false,
        sent: Some(Commit {
            transaction: Transaction {
                commit_lsn: Lsn(0x16_B374_D848),
                xid: 771,
                commit_time: 1772359200123456,
            },
            ordinal: 3,
        }),
        idle: Lsn(0x16_B374_D878),
        resumed_from: Lsn(0),
        sent_below: 0,
        sent_runs: Vec::new(),
        whole: None,
        delivered_until: Some("2026-03-01T10:00:01Z".parse().unwrap()),
        writer: "process 7 on relay-0".into(),
        made: Made {
            slot: true,
            publication: true,
            checkpoint_topic: true,
            dead_letter_topic: false,
            receipt_topic: true,
        },
        undecodable_until: Some(Lsn(0x16_B310_0000)),
        former_slot: None,
        former_name: None,
        last_gap: 0,
        last_foreign_gap: 0,
        retry_from: 0,
        uncleaned: 0,
        last_unhashed: Some(771),
    };
    let publication = Publication {
        name: "walpost".into(),
        oid: 16400,
        xmin: 760,
        owner: 10,
        insert: true,
        update: false,
        delete: false,
        truncate: false,
        via_root: true,
        versions: Vec::new(),
        vacuumed: 0,
    };
    let outbox = OutboxState {
        id: "public.outbox".into(),
        name: "public.outbox".into(),
        membership: Some(Membership { table: 16390, entries: vec![16401], traces: None }),
        phase: Phase::Backfilling(BackfillProgress {
            rows: Backfill::Pending,
            order: vec!["created_at".into(), "id".into()],
            sent: Some(vec![None, Some("900".into())]),
            cleaned: Some(vec![None, Some("800".into())]),
            began: None,
        }),
        begins: Some(Position::before(Lsn(0x16_B300_0000))),
        held: None,
        selection: None,
        owed_from: None,
        mapping: None,
        mapped_from: Some(0),
        mark: None,
        had_gap: false,
        swept: 1200,
        damage: None,
    };
    let expected = State {
        checkpoint,
        publication: Some(publication),
        outboxes: vec![outbox],
        passed_over: BTreeMap::new(),
        lacks_passed_over: true,
        gaps: Vec::new(),
    };
    assert_eq!(state_of(&[record(CHECKPOINT_KEY, VERSION_1)]), expected);

    let starting = VERSION_1.replace(r#""starting": false"#, r#""starting": true"#);
    assert!(state_of(&[record(CHECKPOINT_KEY, starting)]).checkpoint.starting);
}

#[test]
fn a_released_outbox_gets_its_phase_from_its_backfill_and_its_progress() {
    let phase = |backfill: Value, has_progress: bool| {
        let mut released: Value = serde_json::from_str(VERSION_1).unwrap();
        released["outboxes"][0]["backfill"] = backfill;
        if !has_progress {
            released["outboxes"][0]["progress"] = Value::Null;
        }
        state_of(&[record(CHECKPOINT_KEY, released.to_string())]).outboxes.remove(0).phase
    };
    assert_eq!(phase(json!("all"), false), Phase::Streaming);
    assert_eq!(phase(json!("none"), true), Phase::Streaming);
    assert_eq!(phase(Value::Null, false), Phase::Streaming);
    assert_eq!(phase(Value::Null, true), Phase::Undecided);
}

#[test]
fn the_first_commit_after_the_released_checkpoint_stores_all_of_it() {
    let mut topic = vec![record(CHECKPOINT_KEY, VERSION_1)];
    let (released, mut writer) = (state_of(&topic), read(&topic).1);
    assert!(writer.is_new() && writer.has_changes(&released));
    topic.extend(writer.write(&released));
    assert_eq!(state_of(&topic[1..]), State { lacks_passed_over: false, ..released });
}

#[test]
fn version_2_is_written_back_as_it_was_read() {
    let mut written = StateWriter::default().write(&example());
    written.push(close_gap(1));
    let as_json = |(key, value): StateRecord| json!({ "key": key, "value": serde_json::from_slice::<Value>(&value.unwrap()).unwrap() });
    let written: Vec<_> = written.into_iter().map(as_json).collect();
    assert_eq!(written, serde_json::from_str::<Vec<Value>>(VERSION_2).unwrap());
}

#[test]
fn a_closed_gap_is_left_out_and_the_next_leader_removes_its_entry() {
    let mut expected = example();
    assert_eq!(expected.gaps.remove(0).id, 1);
    let (stored, mut writer) = read(&version_2());
    assert_eq!(stored, Some(Ok(expected.clone())));
    assert_eq!(writer.write(&expected)[0], ("gap:1".into(), None));
}

#[test]
fn a_later_version_is_refused_whatever_else_it_holds() {
    let mut topic = version_2();
    topic.push(record(CHECKPOINT_KEY, r#"{"version":3,"idle":[]}"#));
    assert_eq!(read(&topic).0, Some(Err(Unreadable::Version(3))));
}

#[test]
fn a_missing_or_truncated_record_is_refused() {
    let refused = Some(Err(Unreadable::Damaged));
    let mut commit = version_2();
    commit.pop();
    for at in 0..commit.len() {
        let mut topic = commit.clone();
        while topic[at].1.as_mut().unwrap().pop().is_some() {
            assert_eq!(read(&topic).0, refused, "{:?}", topic[at]);
        }
        let (key, _) = topic.remove(at);
        assert_eq!(read(&topic).0, refused.clone().filter(|_| key != CHECKPOINT_KEY), "without {key}");
    }
    let released = VERSION_1.trim_end().as_bytes();
    let others = ["null", "[]", "{}", r#"{"version":0}"#, r#"{"version":1}"#, r#"{"version":2}"#];
    for value in (0..released.len()).map(|end| &released[..end]).chain(others.map(str::as_bytes)) {
        assert_eq!(read(&[record(CHECKPOINT_KEY, value)]).0, refused, "{}", value.escape_ascii());
    }
}

#[test]
fn damaged_bytes_are_refused_or_give_a_state_that_can_be_stored_again() {
    let topics = [vec![record(CHECKPOINT_KEY, VERSION_1)], version_2()];
    let (mut refused, mut accepted) = (0, 0);
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let mut topic = rng.choice(&topics).unwrap().clone();
        let at = rng.usize(..topic.len());
        damage(topic[at].1.as_mut().unwrap(), &mut rng);
        let (stored, mut writer) = read(&topic);
        match stored.expect("damage is never taken for a first start") {
            Ok(state) => {
                topic.extend(writer.write(&state));
                assert_eq!(state_of(&topic), State { lacks_passed_over: false, ..state }, "seed {seed}");
                accepted += 1;
            }
            Err(_) => refused += 1,
        }
    }
    assert!(refused >= 1000 && accepted >= 300, "{refused} were refused and {accepted} accepted");
}
