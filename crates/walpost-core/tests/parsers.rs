//! The parsers read back what was written, and never panic on anything else.

use proptest::{
    collection::vec,
    option,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use walpost_core::{
    Lsn,
    checkpoint::{Checkpoint, Unreadable},
    letter::{Body, Letter},
    mapping::{Filter, Mapper, Template, json, text},
    outbox::{Outbox, OutboxConfig},
    pgoutput::{Message, decode},
    receipt::Receipt,
    row::{Column, OwnedRow, Row, Spans, types},
};

/// What the first release stored. Every later one must read it.
const CHECKPOINT_V1: &str = include_str!("formats/checkpoint-1.json");
const RECEIPT_V1: &str = include_str!("formats/receipt-1.json");
const LETTER_V1: &str = include_str!("formats/letter-1.json");

fn insert(cells: &[Option<Vec<u8>>]) -> Vec<u8> {
    let cell = |cell: &Option<Vec<u8>>| {
        cell.as_ref()
            .map_or(b"n".into(), |bytes| [b"t", &(bytes.len() as u32).to_be_bytes()[..], bytes].concat())
    };
    [b"I\0\0\0\x07N".into(), (cells.len() as u16).to_be_bytes().into()]
        .into_iter()
        .chain(cells.iter().map(cell))
        .collect::<Vec<_>>()
        .concat()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(1000) })]

    #[test]
    fn an_insert_is_read_back_and_any_part_of_it_is_refused(cells in vec(option::of(vec(any::<u8>(), 0..20)), 0..6)) {
        let (data, mut spans) = (insert(&cells), Spans::new());
        prop_assert_eq!(decode(&data, &mut spans), Ok(Message::Insert { relation: 7 }));
        let row = Row::new(&data, &spans, None);
        prop_assert!((0..row.width()).map(|at| row.cell(at)).eq(cells.iter().map(Option::as_deref)));
        for length in 0..data.len() {
            prop_assert!(decode(&data[..length], &mut spans).is_err());
        }
    }

    #[test]
    fn whatever_pgoutput_accepts_has_its_cells_inside_the_message(tag in "[BCRYIMUDTOA]", rest in vec(prop_oneof![Just(0), Just(1), Just(b't'), Just(b'N'), any::<u8>()], 0..40)) {
        let (data, mut spans) = ([tag.as_bytes(), &rest].concat(), Spans::new());
        if decode(&data, &mut spans).is_ok() {
            prop_assert!(spans.iter().flatten().all(|(start, end)| start <= end && *end <= data.len()));
        }
    }

    #[test]
    fn a_damaged_checkpoint_is_refused_or_written_back_as_it_was_read(at in 0..CHECKPOINT_V1.len(), byte: u8) {
        let mut bytes = CHECKPOINT_V1.as_bytes().to_vec();
        bytes[at] = byte;
        if let Ok(read) = Checkpoint::decode(&bytes) {
            prop_assert_eq!(Checkpoint::decode(&read.encode()), Ok(read));
        }
        prop_assert_eq!(Checkpoint::decode(&CHECKPOINT_V1.as_bytes()[..at.min(CHECKPOINT_V1.len() - 2)]), Err(Unreadable::Damaged));
    }

    #[test]
    fn a_memo_finds_what_a_fresh_reading_finds(
        documents in vec(r#"[{\[]("(a|\\u0061|b)":(1|\{"a":2\}|\[3\]),){0,3}"b":0[}x]"#, 1..3),
        lookups in vec((0..2usize, vec("[ab0]", 0..3)), 0..6),
    ) {
        let memo = json::Memo::default();
        for (document, path) in lookups {
            let document = documents[document % documents.len()].as_bytes();
            prop_assert_eq!(memo.at(document, &path), json::at(document, &path));
        }
    }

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

    #[test]
    fn a_bad_template_or_filter_gets_an_error_that_says_so(text in "[{}a.?|'\"$é() =,]{0,12}") {
        prop_assert!(text.parse::<Template>().err().is_none_or(|why| why.starts_with("in the template")));
        prop_assert!(Filter::try_from(text).err().is_none_or(|why| why.starts_with("in the filter")));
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
fn the_stored_formats_of_version_1_are_read_whole() {
    let as_value = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
    assert_eq!(
        as_value(&Checkpoint::decode(CHECKPOINT_V1.as_bytes()).unwrap().encode()),
        as_value(CHECKPOINT_V1.as_bytes())
    );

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
