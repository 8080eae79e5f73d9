//! The parsers read back what was written, and never panic on anything else.

#[path = "parsers/mapping.rs"]
mod mapping;
#[path = "parsers/pgoutput.rs"]
mod pgoutput;

use std::cell::Cell;

use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed, TestRunner},
};
use walpost_core::{
    Lsn, Mapper,
    formats::{
        letter::{Body, Letter},
        receipt::{Receipt, Receipts},
    },
    json,
    mapping::{Filter, text},
    outbox::{Outbox, OutboxConfig},
    pgoutput::{Message, decode},
    row::{Column, OwnedRow, Spans, types},
};

/// What the first release stored. Every later one must read it.
const RECEIPT_V1: &str = include_str!("formats/receipt-1.json");
const LETTER_V1: &str = include_str!("formats/letter-1.json");

const CASES: u32 = 1000;

fn config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(CASES) }
}

/// Runs `check`, which says whether a case has reached the branch of interest, and returns the
/// percentage that have. A property that no case reaches proves nothing.
fn percent_reaching<S: Strategy>(cases: S, check: impl Fn(S::Value) -> bool) -> u32 {
    let reached = Cell::new(0);
    let outcome = TestRunner::new(config()).run(&cases, |case| {
        reached.set(reached.get() + u32::from(check(case)));
        Ok(())
    });
    outcome.unwrap();
    reached.get() * 100 / CASES
}

#[derive(Clone, Debug)]
enum Mutation<T> {
    Replace(Index, T),
    Insert(Index, T),
    Remove(Index),
}

impl<T: Clone + std::fmt::Debug> Mutation<T> {
    fn any(item: impl Strategy<Value = T> + Clone) -> impl Strategy<Value = Self> {
        prop_oneof![
            4 => (any::<Index>(), item.clone()).prop_map(|(at, item)| Self::Replace(at, item)),
            1 => (any::<Index>(), item).prop_map(|(at, item)| Self::Insert(at, item)),
            1 => any::<Index>().prop_map(Self::Remove),
        ]
    }

    fn apply(self, mut items: Vec<T>) -> Vec<T> {
        let length = items.len();
        match self {
            Self::Replace(at, item) => items[at.index(length)] = item,
            Self::Insert(at, item) => items.insert(at.index(length + 1), item),
            Self::Remove(at) => drop(items.remove(at.index(length))),
        }
        items
    }
}

#[test]
fn a_memo_finds_what_a_fresh_reading_finds() {
    let valid = r#"\{("(a|\\u0061|b)":(1|\{"a":2\}|\[3\]),){0,3}"b":0\}"#;
    let documents = vec(prop_oneof![4 => valid, 1 => r#"\[1,2\]|\{"a":1,"b":0x"#], 1..3);
    let lookups = vec((any::<Index>(), vec("[ab]|[ab0]", 0..3)), 4..16);
    let found_twice = percent_reaching((documents, lookups), |(documents, lookups)| {
        let (memo, mut found) = (json::Memo::default(), 0);
        for (document, path) in lookups {
            let document = document.get(&documents).as_bytes();
            let fresh = json::at(document, &path);
            assert_eq!(memo.at(document, &path), fresh);
            found += usize::from(!path.is_empty() && matches!(fresh, Ok(Some(_))));
        }
        found >= 2
    });
    assert!(found_twice >= 25, "{found_twice}%");
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn an_lsn_is_read_back(lsn: u64) {
        prop_assert_eq!(Lsn(lsn).to_string().parse(), Ok(Lsn(lsn)));
    }

    #[test]
    fn a_quoted_array_is_read_back(elements in vec(option::of("[a\"\\\\,{} é]{0,5}"), 0..5)) {
        let quote = |element: &Option<String>| element.as_ref().map_or("NULL".into(), |text| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")));
        let literal = format!("{{{}}}", elements.iter().map(quote).collect::<Vec<_>>().join(","));
        prop_assert_eq!(text::array(literal.as_bytes()), Some(elements.into_iter().map(|element| element.map(String::into_bytes)).collect()));
    }
}

#[test]
fn an_unchanged_toast_value_or_an_unknown_message_is_refused_and_a_stray_abort_is_not() {
    let spans = &mut Spans::new();
    assert!(decode(b"I\0\0\0\x07N\0\x01u", spans).is_err());
    assert!(decode(b"Z", spans).is_err());
    assert_eq!(decode(b"A\0\0\0\x01\0\0\0\x02", spans), Ok(Message::Other));
}

#[test]
fn deep_nesting_is_refused_in_a_filter_and_takes_no_stack_in_a_payload() {
    assert!(Filter::try_from("(".repeat(100_000)).unwrap_err().contains("nested"));
    let deep = format!(r#"{{"a":{}{},"b":1}}"#, "[".repeat(1_000_000), "]".repeat(1_000_000));
    assert_eq!(json::at(deep.as_bytes(), &["b"]), Ok(Some(&b"1"[..])));
}

#[test]
fn a_receipt_holds_each_rows_hash_and_is_refused_without_it() {
    let names = ["id", "aggregatetype", "aggregateid", "type", "payload", "unused"];
    let columns = names.map(|name| Column::new(name, types::TEXT)).into();
    let mapper = Mapper::new(&Outbox::try_from(OutboxConfig::default()).unwrap(), columns, &["id".into()]);
    let row = OwnedRow::from_iter([Some("7"), Some("order"), Some(""), None, Some("é"), Some("x")]);
    let mut receipts = Receipts::default();
    receipts.add("first", &mapper, &row.row(None));
    // The hash is the start of: printf '07\0000order\0000\0001\0000é\000' | sha256sum
    let stored = r#"{"version":2,"columns":["id"],"keys":[["7"]],"hashed":["aggregatetype","aggregateid","type","payload"],"hashes":["91a5060216611f67"]}"#;
    assert_eq!(receipts.into_records().collect::<Vec<_>>(), [("first".into(), stored.into())]);

    assert!(Receipt::decode(stored.as_bytes()).unwrap().has_hashes());
    assert!(!Receipt::decode(RECEIPT_V1.as_bytes()).unwrap().has_hashes());
    assert_eq!(Receipt::decode(stored.replace(r#"[["7"]]"#, r#"[["7"],["8"]]"#).as_bytes()), None);
    assert_eq!(Receipt::decode(stored.replace(":2,", ":3,").as_bytes()), None);
}

#[test]
fn the_receipts_and_dead_letters_of_version_1_are_read_whole() {
    let as_value = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
    let receipt: Receipt = serde_json::from_str(RECEIPT_V1).unwrap();
    assert_eq!(serde_json::to_value(receipt).unwrap(), as_value(RECEIPT_V1.as_bytes()));

    let (letter, body): (Letter, Body) = serde_json::from_str(LETTER_V1).unwrap();
    let cells = body.row().unwrap();
    assert_eq!(
        (0..3).map(|at| cells.row(None).cell(at)).collect::<Vec<_>>(),
        [Some(&b"7"[..]), None, Some(b"\xff")]
    );
    let mapper = Mapper::new(
        &Outbox::try_from(OutboxConfig::default()).unwrap(),
        vec![Column::new("id", types::INT8)],
        &["id".into()],
    );
    assert_eq!(mapper.fingerprint(&OwnedRow::from_iter([Some("7")]).row(None)), letter.row);
}
