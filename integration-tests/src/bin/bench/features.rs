//! Each feature's drain through the binary, at the usual size and at ten times that.

use integration_tests::{Scene, connect};
use serde_json::json;

use crate::{
    measure::{Runs, grouped, heading},
    rig::{Backlog, Rig, TABLE},
};

pub const COLUMNS: &str =
    "Job | Events | Seconds | Ten times as many: seconds | Events/s | CPU an event | Peak memory";
/// The larger is written first, since a drain also reads the WAL that follows its own.
const SIZES: [u64; 2] = [200_000, 20_000];

/// Other data than the drain was tuned on: nested, with text that needs escapes, of about 400 bytes.
pub const DOCUMENT: &str = r#"'user/' || n * 7919 % 50021, jsonb_build_object('account', jsonb_build_object('id', n, 'name', 'Zoë "' || md5(n::text) || '"'),
    'tags', to_jsonb(string_to_array(sha256(n::text::bytea)::text, 'a')), 'score', n / 3.0::float8, 'text', repeat(md5((-n)::text), 5))"#;

pub fn run(rig: &Rig) {
    heading(COLUMNS);
    for (bytes, events) in [(100, 20_000), (10_000, 2_000), (1_000_000, 20)] {
        let values = format!("n, to_jsonb(left(repeat(md5(n::text), {bytes} / 32 + 1), {bytes}))");
        let backlogs = [events * 10, events].map(|events| rig.backlog(TABLE, events, 10, &values));
        row(&format!("Payloads of {bytes} B"), backlogs.each_ref().map(drains));
    }

    let mut documents = SIZES.map(|events| {
        rig.backlog(
            &format!("{TABLE}; ALTER TABLE outbox ADD PRIMARY KEY (id), ADD sent bool"),
            events,
            10,
            DOCUMENT,
        )
    });
    let mut with_config = |name: &str, config: &dyn Fn(&Scene) -> String| {
        documents.iter_mut().for_each(|backlog| backlog.scene.configure(&config(&backlog.scene)));
        row(name, documents.each_ref().map(drains));
    };
    let headers: Vec<_> = (0..20).map(|n| format!("h{n} = '{{aggregateid}}'")).collect();
    for (name, settings) in [
        ("The default mapping", String::new()),
        ("20 headers", format!("headers = {{ {} }}", headers.join(", "))),
        (
            "Three JSON paths",
            "key = '{payload.account.id}'\nvalue = '{payload.text}'\nheaders = { tag = '{payload.tags.0}' }"
                .into(),
        ),
        ("CloudEvents, binary", "cloudevents = { source = '/shop' }".into()),
        ("CloudEvents, structured", "cloudevents = { source = '/shop', mode = 'structured' }".into()),
    ] {
        with_config(name, &|_| format!("[[outbox]]\n{settings}"));
    }
    for codec in ["lz4", "snappy", "zstd", "gzip"] {
        with_config(&format!("Compression: {codec}"), &|_| {
            format!("kafka.properties.'compression.type' = '{codec}'")
        });
    }
    let json = |schemas, expand| json!({ "value.converter": connect::JSON_CONVERTER, "value.converter.schemas.enable": schemas, "transforms.outbox.table.expand.json.payload": expand });
    for (name, overrides) in [
        ("string", json!({})),
        ("JSON", json("false", "false")),
        ("JSON with schemas", json("true", "false")),
        ("expanded JSON", json("false", "true")),
        ("expanded JSON with schemas", json("true", "true")),
    ] {
        let imported = |scene: &Scene| {
            connect::import(&connect::connector(scene, overrides.clone()).to_string(), &[]).exits(0).stdout
        };
        with_config(&format!("Debezium: {name}"), &imported);
    }
    for (name, setting) in
        [("mark", "{ mark = 'sent' }"), ("delete_after", "{ delete_after = '7d' }"), ("delete", "'delete'")]
    {
        documents
            .iter_mut()
            .for_each(|backlog| backlog.scene.configure(&format!("[[outbox]]\nafter_delivery = {setting}")));
        // A second run would find nothing left to clean up.
        row(
            &format!("Clean-up: {name}"),
            documents.each_ref().map(|backlog| Runs::one(backlog.events, backlog.relay(&[]))),
        );
    }

    documents.iter_mut().for_each(|backlog| {
        backlog.scene.configure("[kafka]\nallowed_topics = []\n[[outbox]]\non_bad_event = 'dead-letter'")
    });
    row(
        "Dead letters",
        documents.each_ref().map(|backlog| {
            let letters = |slot: &str| format!("walpost.{}.{slot}.dead-letters", backlog.scene.name);
            Runs::of(backlog.events, || backlog.relay_to(&[], letters, backlog.events))
        }),
    );

    row("1,000 topics", many_topics(rig));
    let emit = format!(
        "PERFORM pg_logical_emit_message(true, 'outbox', jsonb_build_object('aggregatetype', current_database(), 'aggregateid', k, 'payload', p)::text) FROM (SELECT {DOCUMENT} $EACH) AS events (k, p)"
    );
    let messages = SIZES.map(|events| {
        Backlog::new(rig.scene(TABLE).with_config("[[outbox]]\nmessage_prefix = 'outbox'"), events, 10, &emit)
    });
    row("Logical messages", messages.each_ref().map(drains));
    let sparse = format!(
        "INSERT INTO other SELECT {DOCUMENT} FROM generate_series(1, 99) n; INSERT INTO outbox (aggregateid, payload) SELECT {DOCUMENT} $EACH"
    );
    let sparse = [5_000, 500].map(|events| {
        Backlog::new(
            rig.scene(&format!("{TABLE}; CREATE TABLE other (key text, payload jsonb)")),
            events,
            1,
            &sparse,
        )
    });
    row("An outbox that is 1% of the WAL", sparse.each_ref().map(drains));
}

fn many_topics(rig: &Rig) -> [Runs; 2] {
    let topics: Vec<_> = (0..1000).map(|n| format!("outbox.event.many{n}")).collect();
    rig.kafka.create_topics(&topics, 1, &[]);
    let insert = format!(
        "INSERT INTO outbox (aggregatetype, aggregateid, payload) SELECT 'many' || n % 1000, {DOCUMENT} $EACH"
    );
    let results = SIZES.map(|events| {
        let backlog = Backlog::new(rig.scene(TABLE), events, 10, &insert);
        // Reading a thousand topics back would take longer than all the rest.
        Runs::of(events, || backlog.relay_to(&[], |_| topics[999].clone(), events / 1000))
    });
    rig.kafka.delete_topics(&topics);
    results
}

fn drains(backlog: &Backlog) -> Runs {
    Runs::of(backlog.events, || backlog.relay(&[]))
}

pub fn row(name: &str, [large, usual]: [Runs; 2]) {
    println!(
        "| {name} | {} | {:.2} | {:.2} | {} |",
        grouped(usual.events as f64),
        usual.seconds(),
        large.seconds(),
        large.cells()
    );
}
