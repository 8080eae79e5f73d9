//! What reaches Kafka, in which order, and when the slot moves.

use std::{
    collections::HashMap,
    fs::File,
    time::{Duration, SystemTime},
};

use integration_tests::*;
use nix::sys::signal::Signal;
use rdkafka::{Message, message::Headers};

#[test]
fn the_usual_table_needs_no_config() {
    let scene = Scene::new(
        "CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL,
            aggregateid varchar(255) NOT NULL, type varchar(255) NOT NULL, payload jsonb);
        CREATE TABLE orders (id int)",
    )
    .begun();
    let id = "00000000-0000-4000-8000-000000000001";
    scene.db.run(&format!(
        r#"INSERT INTO outbox VALUES ('{id}', current_database(), '7', 'Placed', '{{"a":"é"}}')"#
    ));
    let sent_after = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    scene.drain(&[]);

    let [record] = &scene.records()[..] else { panic!("expected one record") };
    assert_eq!((record.key_text(), record.value_text()), ("7", r#"{"a": "é"}"#));
    assert_eq!(record.headers_text(), format!("id={id},type=Placed"));
    assert!(record.timestamp >= sent_after);
    assert_eq!(scene.db.column("SELECT tablename FROM pg_publication_tables"), ["outbox"]);
    assert!(scene.db.holds(
        "SELECT pubinsert AND pubviaroot AND NOT (pubupdate OR pubdelete OR pubtruncate) FROM pg_publication"
    ));
}

#[test]
fn each_committed_insert_is_one_record_and_nothing_else_is() {
    let scene = Scene::new(&format!(
        "{OUTBOX}; CREATE TABLE other (id int PRIMARY KEY); CREATE PUBLICATION wide FOR ALL TABLES"
    ));
    let flags = ["--publication", "wide"];
    scene.drain(&flags);
    for sql in [
        "INSERT INTO outbox (id) VALUES (1); DELETE FROM outbox",
        "BEGIN; INSERT INTO outbox (id) VALUES (2); ROLLBACK",
        "BEGIN; INSERT INTO outbox (id) VALUES (3); SAVEPOINT s; INSERT INTO outbox (id) VALUES (4); ROLLBACK TO s; COMMIT",
        "INSERT INTO other VALUES (1); UPDATE outbox SET id = 30, payload = 'changed'",
        "INSERT INTO outbox (id) VALUES (30) ON CONFLICT (id) DO UPDATE SET payload = 'again'",
        "TRUNCATE outbox",
        "SELECT pg_replication_origin_create(current_database()); SELECT pg_replication_origin_session_setup(current_database())",
        "SELECT pg_replication_origin_xact_setup('0/1', now()); INSERT INTO outbox (id) VALUES (5)",
    ] {
        scene.db.run(sql);
    }
    scene.drain(&flags);
    assert_eq!(scene.ids(), [1, 3, 5]);
}

#[test]
fn values_keep_their_bytes_across_changes_of_the_table() {
    let scene =
        Scene::new(&format!("{OUTBOX}; CREATE DOMAIN blob AS bytea; CREATE TYPE mood AS ENUM ('glad')"))
            .begun();
    let toasted: String = std::iter::repeat_with(fastrand::alphanumeric).take(300_000).collect();
    scene.db.run(&format!(
        r#"INSERT INTO outbox (payload) VALUES ('{toasted}'), (''), (NULL); DELETE FROM outbox;
        ALTER TABLE outbox DROP payload, ADD extra mood DEFAULT 'glad', ADD payload json;
        INSERT INTO outbox (payload) VALUES ('{{ "b" : 1.10, "a":2}}');
        ALTER TABLE outbox DROP payload, ADD payload bytea;
        INSERT INTO outbox (payload) VALUES ('\x00ff5c');
        ALTER TABLE outbox DROP payload, ADD payload blob;
        INSERT INTO outbox (payload) VALUES ('\x0102')"#
    ));
    scene.drain(&[]);
    let expected: [Option<&[u8]>; 6] = [
        Some(toasted.as_bytes()),
        Some(b""),
        None,
        Some(br#"{ "b" : 1.10, "a":2}"#),
        Some(b"\x00\xff\\"),
        Some(b"\x01\x02"),
    ];
    assert!(scene.records().iter().map(|record| record.value.as_deref()).eq(expected));
}

#[test]
fn keys_land_where_the_java_producer_puts_them() {
    let scene = Scene::new(OUTBOX).begun();
    let java_topic = format!("{}.java", scene.name);
    [&scene.topic(), &java_topic].into_iter().for_each(|topic| scene.kafka.create_topic(topic, 12, &[]));
    scene.db.run("INSERT INTO outbox (aggregateid) SELECT repeat('k', n % 9) || nullif(n, 0) FROM generate_series(1, 200) n UNION SELECT ''");
    scene.drain(&[]);

    let input = scratch("keys");
    std::fs::write(&input, scene.db.text("SELECT string_agg(aggregateid || E'\tv\n', '') FROM outbox"))
        .unwrap();
    let mut producer = stack("kafka-run");
    producer.args([
        "org.apache.kafka.tools.ConsoleProducer",
        "--bootstrap-server",
        &scene.brokers,
        "--topic",
        &java_topic,
    ]);
    Process::spawn(producer.args(["--reader-property", "parse.key=true"]).stdin(File::open(input).unwrap()))
        .wait()
        .exits(0);

    let places = |records: Vec<Received>| {
        records.into_iter().map(|record| (record.key, record.partition)).collect::<HashMap<_, _>>()
    };
    let java = places(scene.kafka.read(&java_topic));
    assert_eq!(java.len(), 201);
    assert_eq!(places(scene.records()), java);
}

#[test]
fn events_go_in_commit_order_and_not_in_the_order_of_their_rows() {
    let scene = Scene::new(OUTBOX).begun();
    scene.kafka.create_topic(&scene.topic(), 1, &[]);
    let slow = scene.postgres.db(&scene.name);
    slow.run("BEGIN; INSERT INTO outbox (id, aggregateid) VALUES (1, 'a')");
    scene.db.run("INSERT INTO outbox (id, aggregateid) VALUES (2, 'b')");
    scene.drain(&[]);
    slow.run("INSERT INTO outbox (id, aggregateid) VALUES (3, 'c'); COMMIT");
    scene.drain(&[]);
    assert_eq!(scene.ids(), [2, 1, 3]);
}

fn survives_twenty_kills(mode: Mode) {
    let scene = Scene::new(OUTBOX).begun();
    let workload = Workload::start(&scene, &scene.url, 1, true);
    let mut rng = fastrand::Rng::with_seed(1);
    for kill in 0..20 {
        let relay = if kill % 5 == 4 {
            scene.spawn(&[&["run"], &mode.flags()[..]].concat())
        } else {
            scene.relay(&mode.flags())
        };
        workload.advance(rng.u64(1..60));
        relay.kill();
    }
    let written = workload.finish();
    scene.drain(&mode.flags());
    written.check(&scene, mode);
}

#[test]
fn twenty_kills_lose_and_double_nothing() {
    survives_twenty_kills(Mode::ExactlyOnce);
}

#[test]
fn twenty_kills_lose_nothing_at_least_once() {
    survives_twenty_kills(Mode::AtLeastOnce);
}

/// The id of the last event of each transaction that the slot holds.
fn last_ids_in_slot(scene: &Scene) -> Vec<i64> {
    let slot = &scene.name;
    let idle = format!("SELECT NOT active FROM pg_replication_slots WHERE slot_name = '{slot}'");
    eventually("the slot is free", || scene.db.holds(&idle));
    // An Insert's first cell follows 13 bytes, of which the last is its length.
    let sql = format!(
        "SELECT max(encode(substr(data, 14, get_byte(data, 12)), 'escape')::int8)
        FROM pg_logical_slot_peek_binary_changes('{slot}', NULL, NULL, 'proto_version', '1', 'publication_names', '{slot}')
        WHERE get_byte(data, 0) = ascii('I') GROUP BY xid::text"
    );
    scene.db.column(&sql).iter().map(|id| id.parse().unwrap()).collect()
}

#[test]
fn sigterm_drains_so_that_no_mode_sends_a_duplicate() {
    let scene = Scene::new(OUTBOX).begun();
    let workload = Workload::start(&scene, &scene.url, 2, true);
    for mode in [Mode::BOTH; 3].concat() {
        let relay = scene.relay(&mode.flags());
        workload.advance(30);
        relay.stop();
        let delivered = scene.ids();
        let unconfirmed = last_ids_in_slot(&scene);
        assert!(
            unconfirmed.iter().all(|id| !delivered.contains(id)),
            "the slot still holds a transaction that Kafka has whole"
        );
    }
    let written = workload.finish();
    let end = scene.db.wal_end();
    scene.drain(&[]);
    assert!(scene.confirmed() >= Some(end));
    written.check(&scene, Mode::ExactlyOnce);
}

#[test]
fn drain_includes_asynchronous_commits_and_leaves_the_work_to_a_running_leader() {
    let scene = Scene::new(OUTBOX).begun();
    scene.db.run("SET synchronous_commit = off");
    scene.insert(1);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1]);

    let leader = scene.relay(&[]);
    scene.insert(1);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1, 2]);
    leader.stop();
}

#[test]
fn a_quiet_outbox_beside_a_busy_table_holds_no_wal() {
    let scene = Scene::on(
        Postgres::start_with(&[]),
        Kafka::shared(),
        &format!("{OUTBOX}; CREATE TABLE busy (filler text)"),
    );
    let relay = scene.relay(&[]);
    scene.db.run("INSERT INTO busy SELECT repeat('x', 500) FROM generate_series(1, 50000)");
    scene.postgres.db("postgres").run("CREATE TABLE elsewhere AS SELECT generate_series(1, 50000)");
    let end = scene.db.text("SELECT pg_current_wal_lsn()");
    eventually("the slot lets go of that WAL", || {
        scene.db.run("CHECKPOINT");
        scene.db.holds(&format!("SELECT restart_lsn >= '{end}' FROM pg_replication_slots"))
    });
    relay.stop();
}

#[test]
fn the_slot_stands_still_while_the_broker_is_frozen_and_both_servers_may_restart() {
    let postgres = Postgres::start_with(&["wal_sender_timeout = 2s"]);
    let kafka = Kafka::start_with(1, false, &[]);
    let scenes = Mode::BOTH.map(|_| Scene::on(postgres.clone(), kafka.clone(), OUTBOX).begun());
    let relays = [0, 1].map(|at| scenes[at].relay(&Mode::BOTH[at].flags()));
    let workloads = scenes.each_ref().map(|scene| Workload::start(scene, &scene.url, 3, true));
    workloads.iter().for_each(|workload| workload.advance(30));

    kafka.signal(0, Signal::SIGSTOP);
    let frozen_at = scenes[0].db.wal_end();
    let walsenders = || scenes[0].db.column("SELECT pid FROM pg_stat_replication ORDER BY 1");
    let before = walsenders();
    throughout(Duration::from_secs(7), "the slots stand still, on the same connections", || {
        scenes.iter().all(|scene| scene.confirmed().unwrap() <= frozen_at) && walsenders() == before
    });
    kafka.kill(0);
    kafka.start(0);
    scenes.iter().for_each(Scene::caught_up);

    for mode in ["fast", "immediate"] {
        postgres.stop(mode);
        postgres.start();
        workloads.iter().for_each(|workload| workload.advance(30));
        scenes.iter().for_each(Scene::caught_up);
    }
    for (((scene, workload), relay), mode) in scenes.iter().zip(workloads).zip(relays).zip(Mode::BOTH) {
        let written = workload.finish();
        scene.caught_up();
        relay.stop();
        written.check(scene, mode);
    }
}

#[test]
fn a_transaction_of_two_million_events_survives_a_kill_in_bounded_memory() {
    const EVENTS: usize = 2_000_000;
    let scene =
        Scene::on(Postgres::start_with(&[]), Kafka::shared(), &OUTBOX.replace("PRIMARY KEY", "")).begun();
    let rows = format!("SELECT n, n % 100, repeat('x', 100) FROM generate_series(1, {EVENTS}) n");
    scene.db.run(&format!(
        "COPY ({rows}) TO '{0}/rows'; COPY outbox (id, aggregateid, payload) FROM '{0}/rows'",
        scene.postgres.dir.display()
    ));

    let first = scene.relay(&[]);
    eventually("a part is in Kafka", || scene.kafka.offsets_used(&scene.topic()) > 700_000);
    let mut peak = first.peak_memory().unwrap();
    first.kill();
    assert!(scene.kafka.offsets_used(&scene.topic()) < EVENTS as i64, "the kill came too late");
    let second = scene.relay(&[]);
    scene.caught_up();
    peak = peak.max(second.peak_memory().unwrap());
    second.stop();
    assert!(peak < 100_000_000, "the relay took {peak} bytes");

    let mut next: Vec<usize> = (0..100).map(|key| if key == 0 { 100 } else { key }).collect();
    scene.kafka.settle(&scene.topic());
    scene.kafka.each(&scene.topic(), "read_committed", |message| {
        let id: usize =
            str::from_utf8(message.headers().unwrap().get(0).value.unwrap()).unwrap().parse().unwrap();
        assert_eq!(id, next[id % 100]);
        next[id % 100] += 100;
    });
    assert!(next.iter().all(|&id| id > EVENTS));
    scene.kafka.delete_topic(&scene.topic());
}
