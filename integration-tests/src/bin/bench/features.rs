//! Each feature's drain through the binary, at the usual size and at ten times that.

use std::{fs, process::Command, time::Duration};

use integration_tests::{Kafka, Postgres, Proxy, Scene, connect, scratch};
use serde_json::json;

use crate::{
    measure::{Runs, grouped, heading},
    rig::{Backlog, Rig, TABLE},
};

pub const COLUMNS: &str =
    "Job | Events | Seconds | Ten times as many: seconds | Events/s | CPU an event | Peak memory";
const SIZES: [u64; 2] = [20_000, 200_000];

/// Other data than the drain was tuned on: nested, with text that needs escapes, of about 400 bytes.
const DOCUMENT: &str = r#"'user/' || n * 7919 % 50021, jsonb_build_object('account', jsonb_build_object('id', n, 'name', 'Zoë "' || md5(n::text) || '"'),
    'tags', to_jsonb(string_to_array(sha256(n::text::bytea)::text, 'a')), 'score', n / 3.0::float8, 'text', repeat(md5((-n)::text), 5))"#;

pub fn run(rig: &Rig) {
    heading(COLUMNS);
    for (bytes, events) in [(100, 20_000), (10_000, 2_000), (1_000_000, 20)] {
        let values = format!("n, to_jsonb(left(repeat(md5(n::text), {bytes} / 32 + 1), {bytes}))");
        let backlogs = [events, events * 10].map(|events| rig.backlog(TABLE, events, 10, &values));
        row(&format!("Payloads of {bytes} B"), backlogs.each_ref().map(once));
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
        row(name, documents.each_ref().map(once));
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
    with_config("Clean-up: mark", &|_| "[[outbox]]\nafter_delivery = { mark = 'sent' }".into());
    with_config("Clean-up: delete", &|_| "[[outbox]]\nafter_delivery = 'delete'".into());

    documents.iter_mut().for_each(|backlog| {
        backlog.scene.configure("[kafka]\nallowed_topics = []\n[[outbox]]\non_bad_event = 'dead-letter'")
    });
    row(
        "Dead letters",
        documents.each_ref().map(|backlog| {
            let letters = |slot: &str| format!("walpost.{}.{slot}.dead-letters", backlog.scene.name);
            Runs::one(backlog.events, backlog.relay_to(&[], letters, backlog.events))
        }),
    );

    row("1,000 topics", many_topics(rig));
    let emit = format!(
        "PERFORM pg_logical_emit_message(true, 'outbox', jsonb_build_object('aggregatetype', current_database(), 'aggregateid', k, 'payload', p)::text) FROM (SELECT {DOCUMENT} $EACH) AS events (k, p)"
    );
    let messages = SIZES.map(|events| {
        Backlog::new(rig.scene(TABLE).with_config("[[outbox]]\nmessage_prefix = 'outbox'"), events, 10, &emit)
    });
    row("Logical messages", messages.each_ref().map(once));
    let sparse = format!(
        "INSERT INTO other SELECT {DOCUMENT} FROM generate_series(1, 99) n; INSERT INTO outbox (aggregateid, payload) SELECT {DOCUMENT} $EACH"
    );
    let sparse = [500, 5_000].map(|events| {
        Backlog::new(
            rig.scene(&format!("{TABLE}; CREATE TABLE other (key text, payload jsonb)")),
            events,
            1,
            &sparse,
        )
    });
    row("An outbox that is 1% of the WAL", sparse.each_ref().map(once));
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
        Runs::one(events, backlog.relay_to(&[], |_| topics[999].clone(), events / 1000))
    });
    rig.kafka.delete_topics(&topics);
    results
}

/// TLS, and a round trip's delay, to both servers.
pub fn networks(_: &Rig) {
    heading(COLUMNS);
    let (key, certificate) = (scratch("key"), scratch("certificate"));
    let mut openssl = Command::new("openssl");
    openssl.args([
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=localhost",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]);
    assert!(
        openssl.arg("-keyout").arg(&key).arg("-out").arg(&certificate).output().unwrap().status.success()
    );
    let both = scratch("pem");
    fs::write(&both, [fs::read(&key).unwrap(), fs::read(&certificate).unwrap()].concat()).unwrap();

    let postgres = Postgres::init(
        None,
        &["autovacuum = off", "ssl = on", "ssl_cert_file = '../password'", "ssl_key_file = '../password'"],
    );
    // This file already has the owner that PostgreSQL demands of a key.
    fs::write(postgres.dir.join("password"), fs::read(&both).unwrap()).unwrap();
    assert!(Command::new("chmod").arg("600").arg(postgres.dir.join("password")).status().unwrap().success());
    let keystore = format!("ssl.keystore.location={}", both.display());
    let protocols = "listener.security.protocol.map=PLAIN:PLAINTEXT,PROXIED:SSL,CONTROLLER:PLAINTEXT";
    let rig = Rig {
        postgres: postgres.started(),
        kafka: Kafka::start_with(1, true, &[protocols, "ssl.keystore.type=PEM", &keystore]),
    };

    let to_postgres = Proxy::to(rig.postgres.port);
    let backlogs = SIZES.map(|events| {
        let mut backlog = rig.backlog(TABLE, events, 10, DOCUMENT);
        backlog.scene.url =
            rig.postgres.url_at(&[to_postgres.port], &backlog.scene.name) + "?sslmode=require";
        backlog.scene.configure(&format!(
            "kafka.properties = {{ security.protocol = 'SSL', ssl.ca.location = '{}' }}",
            certificate.display()
        ));
        backlog
    });
    (0..2).for_each(|_warm_up| drop(once(&backlogs[1])));
    for (name, round_trip) in [
        ("TLS to both servers, through proxies", 0),
        ("The same with 2 ms of round trip", 2),
        ("The same with 20 ms", 20),
    ] {
        [&to_postgres, &rig.kafka.proxies[0]]
            .into_iter()
            .for_each(|proxy| proxy.delay(Duration::from_millis(round_trip) / 2));
        row(name, backlogs.each_ref().map(once));
    }
}

fn once(backlog: &Backlog) -> Runs {
    Runs::one(backlog.events, backlog.relay(&[]))
}

pub fn row(name: &str, [usual, large]: [Runs; 2]) {
    println!(
        "| {name} | {} | {:.2} | {:.2} | {} |",
        grouped(usual.events as f64),
        usual.seconds(),
        large.seconds(),
        large.cells()
    );
}
