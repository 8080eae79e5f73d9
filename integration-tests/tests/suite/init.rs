//! From `walpost init` to the right records, for each table that it knows.

use integration_tests::*;

/// Runs `init`, and then a relay with nothing but the config that it printed. `$T` is the topic.
fn from_init(ddl: &str, origin: &str, insert: &str) -> (Scene, Received) {
    let mut scene = Scene::new(ddl);
    let config = scene.walpost(&["init"]).exits(0).saying(origin).stdout;
    assert!(!config.contains(&scene.postgres.password));
    let file = scratch("config");
    std::fs::write(&file, &config).unwrap();
    let drain = || {
        Process::spawn(
            binary()
                .args(["run", "--drain", "--config"])
                .arg(&file)
                .env("PGPASSWORD", &scene.postgres.password),
        )
        .wait()
        .exits(0)
    };
    drain();
    scene.db.run(&insert.replace("$T", &scene.topic()));
    drain();
    scene.configure(&config);
    let [record] = <[_; 1]>::try_from(scene.records()).unwrap();
    (scene, record)
}

fn line(record: &Received) -> String {
    format!("{}|{}|{}", record.key_text(), record.value_text(), record.headers_text())
}

const ID: &str = "00000000-0000-4000-8000-000000000001";

#[test]
fn debezium_in_both_spellings() {
    for columns in [
        "aggregatetype text, aggregateid text, type text",
        "aggregate_type text, aggregate_id text, event_type text",
    ] {
        let insert = format!("INSERT INTO outbox VALUES ('{ID}', current_database(), 'k', 'Placed', '[1]')");
        let (_, record) = from_init(
            &format!("CREATE TABLE outbox (id uuid NOT NULL, {columns}, payload jsonb)"),
            "Debezium's",
            &insert,
        );
        assert_eq!(line(&record), format!("k|[1]|id={ID},type=Placed"));
    }
}

#[test]
fn goharvest() {
    let ddl = "CREATE TABLE outbox (id bigserial PRIMARY KEY, create_time timestamptz NOT NULL, kafka_topic varchar(249) NOT NULL,
        kafka_key varchar(100) NOT NULL, kafka_value varchar(10000), kafka_header_keys text[] NOT NULL, kafka_header_values text[] NOT NULL, leader_id uuid)";
    let (scene, record) =
        from_init(ddl, "goharvest", "INSERT INTO outbox VALUES (1, now(), '$T', 'k', 'v', '{a,b}', '{1,2}')");
    // The CRC32 of "k" is 140662621, and the topic has three partitions.
    assert_eq!((line(&record).as_str(), record.partition), ("k|v|a=1,b=2", 140_662_621 % 3));
    assert!(scene.db.holds("SELECT count(*) = 0 FROM outbox"));
}

#[test]
fn tomorrow_one() {
    let ddl =
        "CREATE TABLE outbox_kafka (id bigint PRIMARY KEY, created timestamp NOT NULL, processed timestamp,
        topic varchar(128) NOT NULL, key varchar(128), value bytea NOT NULL, headers jsonb)";
    let (scene, record) = from_init(
        ddl,
        "tomorrow-one",
        r#"INSERT INTO outbox_kafka VALUES (65, now(), NULL, '$T', 'k', 'v', '{"a": "1"}')"#,
    );
    assert_eq!(line(&record), "k|v|x-sequence=\0\0\0\0\0\0\0A,x-source=walpost,a=1");
    assert!(scene.db.holds("SELECT processed IS NOT NULL FROM outbox_kafka"));
}

#[test]
fn inviqa() {
    let ddl = "CREATE TABLE kafka_outbox (id serial PRIMARY KEY, batch_id char(36), push_started_at timestamp, push_completed_at timestamp,
        topic varchar(255) NOT NULL, payload_json json NOT NULL, payload_headers json NOT NULL, push_attempts smallint NOT NULL DEFAULT 0,
        errored smallint NOT NULL DEFAULT 0, error_reason varchar(255) NOT NULL DEFAULT '', created_at timestamp,
        partition_key varchar(255) NOT NULL, key varchar(255) NOT NULL)";
    let insert = r#"INSERT INTO kafka_outbox (topic, payload_json, payload_headers, partition_key, key) VALUES ('$T', '{"a":1}', '{"h":2}', 'a', 'k')"#;
    let (scene, record) = from_init(ddl, "inviqa", insert);
    // Sarama takes the FNV-1a of "a" as a signed number, and drops the sign.
    assert_eq!(
        (line(&record).as_str(), record.partition),
        (r#"k|{"a":1}|h=2"#, (0xe40c_292c_u32 as i32).abs() % 3)
    );
    assert!(scene.db.holds("SELECT push_completed_at IS NOT NULL FROM kafka_outbox"));
}

#[test]
fn eventuate() {
    for kind in ["text", "json"] {
        let ddl = format!(
            "CREATE SCHEMA eventuate; CREATE TABLE eventuate.message (id varchar(1000) PRIMARY KEY, destination text NOT NULL,
            headers {kind} NOT NULL, payload {kind} NOT NULL, published smallint DEFAULT 0, message_partition smallint, creation_time bigint)"
        );
        let (scene, record) = from_init(
            &ddl,
            "Eventuate",
            r#"INSERT INTO eventuate.message VALUES ('m1', '$T', '{"PARTITION_ID":"7"}', '{"a":1}')"#,
        );
        assert_eq!(line(&record), r#"7|{"payload":"{\"a\":1}","headers":{"PARTITION_ID":"7"}}|"#);
        assert!(scene.db.holds("SELECT published = 1 FROM eventuate.message"));
    }
}

#[test]
fn watermill() {
    let ddl = r#"CREATE TABLE watermill_events ("offset" bigserial, uuid varchar(36) NOT NULL, created_at timestamp NOT NULL DEFAULT now(),
        payload json, metadata json, transaction_id xid8 NOT NULL DEFAULT pg_current_xact_id(), PRIMARY KEY (transaction_id, "offset"))"#;
    let insert = r#"INSERT INTO watermill_events (uuid, payload) VALUES ('outer',
        '{"destination_topic":"$T","uuid":"inner","payload":"aGk=","metadata":{"a":"1"}}')"#;
    assert_eq!(line(&from_init(ddl, "Watermill", insert).1), "NULL|hi|_watermill_message_uuid=inner,a=1");
}

#[test]
fn cap() {
    let table = r#"("Id" bigint PRIMARY KEY, "Version" varchar(20) NOT NULL, "Name" varchar(200) NOT NULL, "Content" text,
        "Retries" int NOT NULL, "Added" timestamp NOT NULL, "ExpiresAt" timestamp, "StatusName" varchar(50) NOT NULL)"#;
    let ddl =
        format!("CREATE SCHEMA cap; CREATE TABLE cap.published {table}; CREATE TABLE cap.received {table}");
    let insert = r#"INSERT INTO cap.published SELECT id, 'v1', '$T', '{"Headers":{"cap-kafka-key":"k"},"Value":{"a":1}}', 0, now(), NULL, status
        FROM (VALUES (1, 'Scheduled'), (2, 'Delayed')) AS rows (id, status)"#;
    let (scene, record) = from_init(&ddl, "CAP", insert);
    assert_eq!(line(&record), r#"k|{"a":1}|cap-kafka-key=k"#);
    assert_eq!(
        scene.db.column(r#"SELECT "StatusName" FROM cap.published ORDER BY "Id""#),
        ["Succeeded", "Delayed"]
    );
}

#[test]
fn eventferry_and_pg_transactional_outbox() {
    let ddl = "CREATE TABLE outbox (id serial PRIMARY KEY, message_id uuid, aggregate_type text, aggregate_id text, topic text, key text,
        payload jsonb, headers jsonb, processed_at timestamptz)";
    let insert =
        format!(r#"INSERT INTO outbox VALUES (1, '{ID}', 'a', 'k', '$T', NULL, '1', '{{"h": "2"}}')"#);
    assert_eq!(line(&from_init(ddl, "eventferry", &insert).1), format!("k|1|id={ID},h=2"));

    let ddl = "CREATE TABLE outbox (id uuid PRIMARY KEY, aggregate_type text, aggregate_id text, message_type text, payload jsonb,
        metadata jsonb, created_at timestamptz NOT NULL DEFAULT now(), processed_at timestamptz, abandoned_at timestamptz)";
    let insert = format!("INSERT INTO outbox VALUES ('{ID}', current_database(), 'k', 'Placed', '1')");
    assert_eq!(
        line(&from_init(ddl, "pg-transactional-outbox", &insert).1),
        format!("k|1|id={ID},type=Placed")
    );
}

#[test]
fn an_unknown_table_gets_a_guess() {
    let ddl = r#"CREATE TABLE "ShopOutbox" ("Id" serial PRIMARY KEY, "Topic" text, "Message Key" text, "Body" text, "SentAt" timestamptz)"#;
    let (scene, record) = from_init(ddl, "a guess", r#"INSERT INTO "ShopOutbox" VALUES (1, '$T', 'k', 'v')"#);
    assert_eq!(line(&record), "k|v|id=1");
    assert!(scene.db.holds(r#"SELECT "SentAt" IS NOT NULL FROM "ShopOutbox""#));
}

#[test]
fn with_no_table_the_sql_is_all_that_a_role_owning_nothing_needs() {
    let mut scene = Scene::new("");
    scene.walpost(&["init"]).exits(0).saying("CREATE TABLE public.outbox");
    scene.configure("[[outbox]]\nafter_delivery = 'delete'");
    let role = format!("{}_relay", scene.name);
    scene.db.run(&scene.walpost(&["init", "--sql", "--role", &role]).exits(0).stdout);
    scene.db.run(&format!("ALTER ROLE {role} PASSWORD 'p'"));
    scene.url = format!("postgres://{role}:p@127.0.0.1:{}/{}", scene.postgres.port, scene.name);
    scene.drain(&[]);
    scene
        .db
        .run("INSERT INTO outbox (aggregatetype, aggregateid, type) VALUES (current_database(), 'k', 't')");
    scene.drain(&[]);
    assert!(scene.records().len() == 1 && scene.db.holds("SELECT count(*) = 0 FROM outbox"));
}
