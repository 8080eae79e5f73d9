//! Outboxes of every shape, logical messages, and what the bytes may not depend on.

use std::collections::BTreeSet;

use cloudevents::{
    AttributesReader, Data, Event,
    event::SpecVersion,
    message::{self, BinaryDeserializer, BinarySerializer, MessageAttributeValue},
};
use integration_tests::*;

/// Each record of the topic as `key|value|headers`.
fn lines(scene: &Scene, topic: &str) -> Vec<String> {
    let line = |record: &Received| {
        format!("{}|{}|{}", record.key_text(), record.value_text(), record.headers_text())
    };
    scene.kafka.read_settled(topic).iter().map(line).collect()
}

#[test]
fn outboxes_of_different_shapes_share_a_slot_and_its_order() {
    let scene = Scene::new(
        r#"CREATE SCHEMA "Sales"; CREATE TABLE "Sales"."Out Box" ("Id" int, "Event Body" jsonb, meta json, part smallint, at timestamp);
        CREATE TABLE audit (kind text, wanted bool, body bytea, names text[], vals text[], tracingspancontext text)"#,
    )
    .with_config(
        r#"[[outbox]]
        table = '"Sales"."Out Box"'
        topic = "$NAME"
        key = '{"Event Body".order.id}'
        value = '{"Event Body".data | base64}'
        headers = { id = "{Id}", first = '{"Event Body".lines.0.sku ?? "Event Body".none}', gone = '{"Event Body".none}' }
        headers_from = "meta"
        partition = "{part}"
        timestamp = "{at}"

        [[outbox]]
        table = "audit"
        topic = "$NAME"
        key = "{kind ?? 'unknown'}"
        value = "{body}"
        headers = {}
        headers_from = { names = "names", values = "vals" }
        partition = "1"
        filter = "wanted = true AND (kind IS NULL OR kind NOT IN ('noise', 'it''s'))""#,
    )
    .begun();
    scene.kafka.create_topic(&scene.name, 2, &[]);
    scene.db.run(
        r#"INSERT INTO audit VALUES (NULL, true, '\x00000000076869', '{a,"b c"}', '{"x,\"y",NULL}', E'#note\ntraceparent=00-ab-01\ntracestate=v\\=1');
        INSERT INTO "Sales"."Out Box" VALUES (1, '{"order": {"id": "é7"}, "data": "aGk=", "lines": [{"sku": 1.50}]}',
            '{"traceparent": "00-cd-01", "n": {"a": 1}}', 1, '2026-03-01 10:00:00.123456');
        INSERT INTO audit (kind, wanted) VALUES ('noise', true), ('it''s', true), ('real', false), ('real', NULL), ('real', true)"#,
    );
    scene.drain(&[]);
    assert_eq!(
        lines(&scene, &scene.name),
        [
            "unknown|\0\0\0\0\x07hi|a=x,\"y,b c=NULL,traceparent=00-ab-01,tracestate=v=1",
            r#"é7|hi|id=1,first=1.50,traceparent=00-cd-01,n={"a": 1}"#,
            "real|NULL|",
        ]
    );
    let second = &scene.kafka.read(&scene.name)[1];
    assert_eq!((second.partition, second.timestamp), (1, 1_772_359_200_123));
}

#[test]
fn the_commit_is_at_hand_in_templates() {
    let config =
        "[[outbox]]\nheaders = { at = '{$commit_time | millis}', position = '{$position}', xid = '{$xid}' }";
    let scene = Scene::new(&format!("{OUTBOX}; ALTER TABLE outbox ADD traceparent text DEFAULT 'tp'"))
        .with_config(config)
        .begun();
    let now = || scene.db.number("SELECT floor(extract(epoch FROM now()) * 1000)");
    let before = now();
    scene.insert(2);
    let after = now();
    scene.drain(&[]);
    let [first, second] = &scene.records()[..] else { panic!("expected two records") };
    assert_eq!(first.header("xid").unwrap(), scene.db.text("SELECT xmin FROM outbox"));
    assert!((before..=after).contains(&first.header("at").unwrap().parse().unwrap()));
    assert!(first.header("position") < second.header("position"));
    assert_eq!(first.header("traceparent"), Some("tp"));
    scene.walpost(&["verify"]).exits(0).saying("2 in Kafka");
}

#[test]
fn transactional_messages_go_in_order_with_rows_and_no_others_do() {
    let scene = Scene::new(OUTBOX).with_config("[[outbox]]\n[[outbox]]\nmessage_prefix = 'outbox'").begun();
    let fields = "'aggregatetype', current_database(), 'aggregateid', 'k', 'type', 'Said'";
    let emit = |transactional, prefix, id| {
        format!(
            "SELECT pg_logical_emit_message({transactional}, '{prefix}', json_build_object('id', {id}, {fields}, 'payload', json_build_object('n', {id}))::text)"
        )
    };
    scene.db.run(&format!(
        "{}; INSERT INTO outbox (id) VALUES (2); {}",
        emit(true, "outbox", 1),
        emit(true, "outbox2", -1)
    ));
    scene.db.run(&format!("BEGIN; {}; {}; ROLLBACK", emit(true, "outbox", -2), emit(false, "outbox", -3)));
    scene.db.run(&format!(r"SELECT pg_logical_emit_message(true, 'outbox' || json_build_object('id', 3, {fields}), '\x00ff'::bytea)"));
    scene.drain(&[]);
    assert_eq!(
        lines(&scene, &scene.topic()),
        [r#"k|{"n" : 1}|id=1,type=Said"#, "k|{}|id=2,type=Happened", "k|BINARY|id=3,type=Said"]
    );
    assert_eq!(scene.records()[2].value.as_deref(), Some(&b"\x00\xff"[..]));
}

#[test]
fn messages_need_no_table_at_all() {
    let scene = Scene::new("")
        .with_config("[[outbox]]\nmessage_prefix = 'raw'\ntopic = '$NAME'\nkey = ''\nheaders = {}")
        .begun();
    scene.db.run("SELECT pg_logical_emit_message(true, 'raw', 'plain text')");
    scene.drain(&[]);
    assert_eq!(lines(&scene, &scene.name), ["NULL|plain text|"]);
}

#[test]
fn the_bytes_never_depend_on_the_servers_settings_or_on_the_way_a_row_is_read() {
    let ddl = "CREATE TABLE outbox (id serial PRIMARY KEY, note text, at timestamptz DEFAULT '2026-03-01 10:00+02', day date DEFAULT '2026-03-01',
        span interval DEFAULT '1 day 2 hours', share float8 DEFAULT 0.1::float8 + 0.2, raw bytea DEFAULT 'a\\134')";
    let config = "[[outbox]]\ntopic = '$NAME'\nkey = 'k'\nvalue = '{note}'\nheaders = { all = '{at} {day} {span} {share} {raw}' }\nbackfill = 'all'";
    for (encoding, note, expected) in [
        ("UTF8", "chr(233)", "é".as_bytes()),
        ("LATIN1", "chr(233)", "é".as_bytes()),
        ("SQL_ASCII", r"E'\377'", b"\xff"),
    ] {
        let scene =
            Scene::with_database(Postgres::shared(), Kafka::shared(), &format!("ENCODING '{encoding}'"), ddl)
                .with_config(config);
        for setting in [
            "DateStyle = 'German'",
            "TimeZone = 'Asia/Tokyo'",
            "bytea_output = escape",
            "IntervalStyle = postgres_verbose",
            "extra_float_digits = -5",
            "statement_timeout = 5",
        ] {
            scene.db.run(&format!("ALTER DATABASE {} SET {setting}", scene.name));
        }
        for _backfilled_and_then_streamed in 0..2 {
            scene.db.run(&format!("INSERT INTO outbox (note) VALUES ({note})"));
            scene.drain(&[]);
        }
        let records = scene.kafka.read_settled(&scene.name);
        let distinct: BTreeSet<_> = records
            .iter()
            .map(|record| (record.value.as_deref().unwrap(), record.header("all").unwrap()))
            .collect();
        assert_eq!(
            (records.len(), distinct),
            (2, [(expected, "2026-03-01 08:00:00+00 2026-03-01 P1DT2H 0.30000000000000004 a\\")].into())
        );
    }
}

/// Reads a record with the official SDK, by the Kafka protocol binding.
fn cloud_event(record: &Received) -> Event {
    if record.header("content-type") == Some("application/cloudevents+json") {
        return serde_json::from_slice(record.value.as_ref().unwrap()).unwrap();
    }
    Binary(record).into_event().unwrap()
}

struct Binary<'a>(&'a Received);

impl BinaryDeserializer for Binary<'_> {
    fn deserialize_binary<R, V: BinarySerializer<R>>(self, visitor: V) -> message::Result<R> {
        let Binary(record) = self;
        let mut visitor = visitor.set_spec_version(record.header("ce_specversion").unwrap().try_into()?)?;
        for (header, _) in record.headers.iter().filter(|(header, _)| header != "ce_specversion") {
            if let Some(name) =
                header.strip_prefix("ce_").or((header == "content-type").then_some("datacontenttype"))
            {
                visitor = visitor.set_attribute(
                    name,
                    MessageAttributeValue::String(record.header(header).unwrap().into()),
                )?;
            }
        }
        visitor.end_with_data(record.value.clone().unwrap())
    }
}

#[test]
fn cloudevents_are_read_by_the_official_sdk_in_both_modes() {
    let json = || Data::Json(serde_json::json!({ "a": 1 }));
    for (mode, column, value, data, content_type) in [
        ("binary", "jsonb", r#"{"a":1}"#, Data::Binary(br#"{"a": 1}"#.into()), "application/json"),
        ("structured", "jsonb", r#"{"a":1}"#, json(), "application/json"),
        ("structured", "text", "say \"é\"", Data::String("say \"é\"".into()), "text/plain"),
        ("structured", "bytea", r"\x00ff", Data::Binary(vec![0, 255]), "application/octet-stream"),
    ] {
        let config = format!(
            "[[outbox]]\ncloudevents = {{ mode = '{mode}', source = '/shop', subject = '{{aggregateid}}' }}"
        );
        let scene = Scene::new(&format!("{OUTBOX}; ALTER TABLE outbox DROP payload, ADD payload {column}"))
            .with_config(&config)
            .begun();
        scene.db.run(&format!("INSERT INTO outbox (payload) VALUES ('{value}')"));
        scene.drain(&[]);
        let event = cloud_event(&scene.records()[0]);
        assert_eq!(
            (event.specversion(), event.id(), event.source().as_str(), event.ty()),
            (SpecVersion::V10, "1", "/shop", "Happened")
        );
        assert_eq!(
            (event.subject(), event.datacontenttype(), event.data()),
            (Some("k"), Some(content_type), Some(&data))
        );
        assert!(event.time().is_some());
        scene.walpost(&["verify"]).exits(0).saying("1 in Kafka");
    }
}
