//! Templates and filters whose outcome is known, as they are written and with one character changed.

use proptest::{collection::vec, prelude::*, sample::select};
use walpost_core::{
    Mapper, Record,
    mapping::{Filter, Template},
    outbox::{Outbox, OutboxConfig},
    row::{Column, OwnedRow, types},
};

use crate::{Mutation, percent_reaching};

/// Maps one row, whose cells [`expression`] knows. `None` if the filter leaves it out or it fails.
fn record_of(value: Template, filter: Option<Filter>) -> Option<Record> {
    let config = OutboxConfig {
        topic: "events".parse().ok(),
        key: "".parse().ok(),
        headers: serde_json::from_str("{}").ok(),
        value: Some(value),
        filter,
        ..OutboxConfig::default()
    };
    let columns = ["a", "Odd \"} name", "nothing", "doc"].map(|name| Column::new(name, types::TEXT));
    let row = OwnedRow::from_iter([Some("1"), Some("é"), None, Some(r#"{"b": ["x", null]}"#)]);
    let mut mapper = Mapper::new(&Outbox::try_from(config).unwrap(), columns.into(), &[]);
    let mut record = Record::default();
    (mapper.map(&row.row(None), &mut record) == Ok(true)).then_some(record)
}

/// An expression's text, and its value.
fn expression() -> impl Strategy<Value = (String, Option<String>)> {
    let operand = select(vec![
        ("a", Some("1")),
        ("A", Some("1")),
        (r#""Odd ""} name""#, Some("é")),
        ("nothing", None),
        ("doc.b.0", Some("x")),
        ("doc.b.1", None),
        ("doc.absent", None),
        ("'it''s }'", Some("it's }")),
        ("$xid", None),
    ]);
    let conversion = select(vec!["", "|text", " | nonempty", " | text | json"]);
    (vec(operand, 1..4), " ?[?]{2} ?", conversion).prop_map(|(operands, separator, conversion)| {
        let texts: Vec<_> = operands.iter().map(|(text, _)| *text).collect();
        let mut value = operands.iter().find_map(|(_, value)| value.map(String::from));
        if conversion.ends_with("json") {
            value = Some(serde_json::to_string(&value).unwrap());
        }
        (texts.join(&separator) + conversion, value)
    })
}

/// A template's text, and its value.
fn template() -> impl Strategy<Value = (String, Option<String>)> {
    let text = "[a{}'?é]{1,3}".prop_map(|text| (text.replace('{', "{{").replace('}', "}}"), Some(text)));
    let braced = expression().prop_map(|(text, value)| (format!("{{{text}}}"), value));
    vec(prop_oneof![text, braced], 1..4).prop_map(|pieces| {
        let (texts, values): (String, Vec<_>) = pieces.into_iter().unzip();
        (texts, values.into_iter().collect())
    })
}

/// A filter's text, and its outcome; `None` is SQL's unknown.
fn filter() -> impl Strategy<Value = (String, Option<bool>)> {
    let comparison = (expression(), 0..6).prop_map(|((text, value), kind)| match kind {
        0 => (format!("{text} IS NULL"), Some(value.is_none())),
        1 => (format!("{text} is not null"), Some(value.is_some())),
        2 => (format!("{text} = 1"), value.map(|value| value == "1")),
        3 => (format!("{text}<>'é'"), value.map(|value| value != "é")),
        4 => (format!("{text} IN ('x', 1)"), value.map(|value| value == "x" || value == "1")),
        _ => (format!("{text} NOT IN ('it''s }}')"), value.map(|value| value != "it's }")),
    });
    // In this order AND is the least of its parts, and OR the greatest.
    let rank = |outcome: &Option<bool>| outcome.map_or(1, |holds| 2 * u8::from(holds));
    comparison.prop_recursive(3, 8, 3, move |part| {
        prop_oneof![
            part.clone().prop_map(|(text, outcome)| (format!("NOT ({text})"), outcome.map(|holds| !holds))),
            (part.clone(), part.clone(), part).prop_map(move |((a, first), (b, second), (c, third))| {
                let both = std::cmp::min_by_key(second, third, rank);
                (format!("({a} OR ({b}) and ({c}))"), std::cmp::max_by_key(first, both, rank))
            }),
        ]
    })
}

#[test]
fn a_template_gives_the_value_that_it_spells() {
    let not_null = percent_reaching(template(), |(text, expected)| {
        let record = record_of(text.parse().unwrap(), None);
        assert_eq!(
            record.as_ref().and_then(|record| record.value.get()),
            expected.as_deref().map(str::as_bytes)
        );
        expected.is_some()
    });
    assert!((50..95).contains(&not_null), "{not_null}%");
}

#[test]
fn a_filter_passes_a_row_as_sql_would() {
    let passed = percent_reaching(filter(), |(text, expected)| {
        let passes = record_of("{a}".parse().unwrap(), Some(Filter::try_from(text).unwrap())).is_some();
        assert_eq!(passes, expected == Some(true));
        passes
    });
    assert!((25..75).contains(&passed), "{passed}%");
}

fn mutated(valid: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
    let mutation = Mutation::any(select("{}a.?|'\"$é() =,".chars().collect::<Vec<_>>()));
    (valid, mutation)
        .prop_map(|(text, mutation)| mutation.apply(text.chars().collect()).into_iter().collect())
}

#[test]
fn a_mutated_template_or_filter_is_refused_or_runs_and_never_panics() {
    let templates = percent_reaching(mutated(template().prop_map(|(text, _)| text)), |text| {
        text.parse().is_ok_and(|template| record_of(template, None).is_some())
    });
    assert!((15..70).contains(&templates), "{templates}%");
    let filters = percent_reaching(mutated(filter().prop_map(|(text, _)| text)), |text| {
        let Ok(filter) = Filter::try_from(text) else { return false };
        record_of("{a}".parse().unwrap(), Some(filter));
        true
    });
    assert!((15..70).contains(&filters), "{filters}%");
}
