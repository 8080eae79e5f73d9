//! Damage that must stop the relay, changes that must not, and the ways back.

use std::{fs::File, time::Duration};

use integration_tests::*;

/// Does `damage` under a running relay and under a stopped one. Each must stop with `alarm` before it
/// confirms past the damage, and go on after `recover`. Event 2 falls into the gap.
fn stops_and_recovers(damage: &str, alarm: &str) {
    for running in [true, false] {
        let scene = Scene::new(OUTBOX).begun();
        let relay = running.then(|| scene.relay(&[]));
        scene.db.run("INSERT INTO outbox (id) VALUES (1)");
        relay.iter().for_each(|_| scene.caught_up());
        let damage =
            damage.replace("$NAME", &scene.name).replace("$LOST", "INSERT INTO outbox (id) VALUES (2)");
        scene.db.run(&damage);
        let damaged = scene.db.wal_end();
        // No look at the catalog need fall between the damage and this event's arrival.
        scene.db.run("INSERT INTO outbox (id) VALUES (3)");

        let stopped = relay.unwrap_or_else(|| scene.spawn(&["run"])).wait().exits(3);
        stopped.saying(alarm).saying("may be missing").saying("walpost recover --accept-gap");
        assert!(scene.confirmed().unwrap() < damaged);
        assert_eq!(scene.ids(), if running { vec![1] } else { vec![] });

        scene.walpost(&["recover"]).exits(3).saying("nothing was changed");
        scene.walpost(&["recover", "--accept-gap"]).exits(0).saying(alarm).saying("verify --repair");
        scene.db.run("INSERT INTO outbox (id) VALUES (4)");
        scene.drain(&[]);
        scene.walpost(&["verify", "--repair"]).exits(0);
        let mut ids = scene.ids();
        ids.sort_unstable();
        assert_eq!(ids, [1, 2, 3, 4]);
    }
}

#[test]
fn a_dropped_publication_stops_the_relay() {
    stops_and_recovers("DROP PUBLICATION $NAME; $LOST", "publication");
}

#[test]
fn a_recreated_publication_stops_the_relay() {
    stops_and_recovers("DROP PUBLICATION $NAME; $LOST; CREATE PUBLICATION $NAME FOR TABLE outbox", "dropped");
}

#[test]
fn a_publication_without_inserts_stops_the_relay() {
    stops_and_recovers(
        "ALTER PUBLICATION $NAME SET (publish = 'truncate'); $LOST",
        "no longer publishes inserts",
    );
}

#[test]
fn a_publication_that_was_narrowed_for_a_moment_stops_the_relay() {
    let there_and_back = "ALTER PUBLICATION $NAME SET (publish = 'truncate'); $LOST; ALTER PUBLICATION $NAME SET (publish = 'insert')";
    stops_and_recovers(there_and_back, "was altered and looks as before");
}

#[test]
fn a_table_that_left_the_publication_for_a_moment_stops_the_relay() {
    let there_and_back =
        "ALTER PUBLICATION $NAME DROP TABLE outbox; $LOST; ALTER PUBLICATION $NAME ADD TABLE outbox";
    stops_and_recovers(there_and_back, "taken out of the publication");
}

#[test]
fn a_table_that_was_swapped_by_a_rename_stops_the_relay() {
    stops_and_recovers(
        "ALTER TABLE outbox RENAME TO old; CREATE TABLE outbox (LIKE old INCLUDING ALL); $LOST",
        "swapped",
    );
}

#[test]
fn a_recreated_table_stops_the_relay() {
    stops_and_recovers(&format!("DROP TABLE outbox; {OUTBOX}; $LOST"), "was recreated");
}

#[test]
fn a_new_row_filter_or_an_unlogged_partition_stops_the_relay() {
    let postgres = Postgres::init(Some(18), &[]).started();
    let ddl = format!("{OUTBOX} PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF outbox DEFAULT");
    for (damage, alarm) in [
        ("ALTER PUBLICATION $NAME SET TABLE outbox WHERE (id > 5)", "row filter"),
        ("CREATE UNLOGGED TABLE quick PARTITION OF outbox FOR VALUES IN (1)", "quick is unlogged"),
        ("ALTER PUBLICATION $NAME SET (publish_via_partition_root = false)", "publish_via_partition_root"),
    ] {
        let scene = Scene::on(postgres.clone(), Kafka::shared(), &ddl);
        let relay = scene.relay(&[]);
        scene.db.run(&damage.replace("$NAME", &scene.name));
        relay.wait().exits(3).saying(alarm);
    }
}

#[test]
fn a_publication_that_is_younger_than_its_slot_stops_the_relay() {
    let scene = Scene::new(OUTBOX);
    scene.db.run("SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput')");
    scene.insert(1);
    let before = scene.db.wal_end();
    scene.db.run(&format!("CREATE PUBLICATION {} FOR TABLE outbox", scene.name));
    scene.walpost(&["run"]).exits(3).saying("did not exist for part of the WAL");
    assert!(scene.confirmed().unwrap() < before);
    scene.walpost(&["recover", "--accept-gap"]).exits(0);
    scene.insert(1);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [2]);
}

#[test]
fn a_slot_that_was_dropped_recreated_or_advanced_stops_the_relay() {
    let (drop, create) = (
        "pg_drop_replication_slot(current_database())",
        "pg_create_logical_replication_slot(current_database(), 'pgoutput')",
    );
    let advance = "pg_replication_slot_advance(current_database(), pg_current_wal_lsn())";
    for (damage, alarm) in [
        (&[drop][..], "slot is gone"),
        (&[drop, create], "ahead of the checkpoint"),
        (&[advance], "ahead of the checkpoint"),
    ] {
        let scene = Scene::new(OUTBOX).begun();
        scene.insert(1);
        damage.iter().for_each(|call| scene.db.run(&format!("SELECT {call}")));
        let left = scene.confirmed();
        scene.walpost(&["run"]).exits(3).saying(alarm).saying("may be missing");
        scene.walpost(&["recover"]).exits(3);
        assert_eq!(scene.confirmed(), left);
        assert_eq!(scene.walpost(&["recover", "--accept-gap", "--json"]).exits(0).json()["gap"], true);
        scene.insert(1);
        scene.drain(&[]);
        assert_eq!(scene.ids(), [2]);
    }
}

#[test]
fn an_invalidated_slot_stops_the_relay() {
    let scene =
        Scene::on(Postgres::start_with(&["max_slot_wal_keep_size = 1MB"]), Kafka::shared(), OUTBOX).begun();
    eventually("the slot is lost", || {
        scene.db.run("INSERT INTO outbox DEFAULT VALUES; SELECT pg_switch_wal()");
        scene.db.run("CHECKPOINT");
        scene.db.holds("SELECT wal_status = 'lost' FROM pg_replication_slots")
    });
    scene.walpost(&["run"]).exits(3).saying("invalidated");
    scene.walpost(&["recover", "--accept-gap"]).exits(0).saying("created slot");
    scene.walpost(&["verify", "--repair"]).exits(0);
    scene.drain(&[]);
    assert_eq!(scene.ids().len() as i64, scene.db.number("SELECT count(*) FROM outbox"));
}

#[test]
fn a_deleted_or_unreadable_checkpoint_stops_the_relay_and_recovers_without_a_gap() {
    let scene = Scene::new(OUTBOX).begun();
    let topic = scene.own_topic("checkpoint");
    let write = |value: &str| {
        scene.kafka.produce(&[Received {
            topic: topic.clone(),
            key: Some(b"checkpoint".into()),
            value: Some(value.into()),
            ..Received::default()
        }])
    };
    let damages: [(&dyn Fn(), _); 2] = [
        (&|| scene.kafka.delete_topic(&topic), "Kafka has no checkpoint"),
        (&|| write("{\"vers"), "not a readable checkpoint"),
    ];
    for (damage, alarm) in damages {
        scene.insert(1);
        damage();
        scene.walpost(&["run"]).exits(3).saying(alarm).saying("walpost recover");
        scene.walpost(&["recover"]).exits(0).saying("kept slot");
        scene.drain(&[]);
    }
    assert_eq!(scene.ids(), [1, 2]);
    scene.walpost(&["recover"]).exits(0).saying("Nothing is wrong");

    write(r#"{"version": 99}"#);
    scene.walpost(&["recover", "--accept-gap"]).exits(3).saying("from a later release");
}

#[test]
fn another_kafka_cluster_stops_the_relay_and_gets_no_topic() {
    let scene = Scene::new(OUTBOX).begun();
    let other = Kafka::start_with(1, false, &[]);
    scene.walpost(&["run", "--kafka", &other.brokers]).exits(3).saying("another cluster");
    assert!(other.topics().iter().all(|topic| topic.starts_with("__")));
}

#[test]
fn an_outbox_that_drops_out_of_the_config_stops_the_relay() {
    let mut scene =
        Scene::new(OUTBOX).with_config("[[outbox]]\n[[outbox]]\nmessage_prefix = 'events'").begun();
    scene.configure("");
    scene.walpost(&["run"]).exits(3).saying("message:events is in the checkpoint but not in the config");
    scene.walpost(&["recover", "--accept-gap"]).exits(0);
    scene.drain(&[]);
}

#[test]
fn harmless_changes_stop_nothing_and_the_application_can_still_update_and_delete() {
    let scene = Scene::new(&format!("{}; CREATE TABLE other (id int)", OUTBOX.replace("PRIMARY KEY", "")));
    let mut relay = scene.relay(&[]);
    let changes = [
        "VACUUM FULL",
        "VACUUM FREEZE ANALYZE",
        "ALTER TABLE outbox ADD extra int DEFAULT 1",
        "ALTER TABLE outbox ALTER aggregateid TYPE varchar(9)",
        "UPDATE outbox SET extra = 2; DELETE FROM outbox; TRUNCATE outbox",
        "ALTER PUBLICATION $NAME ADD TABLE other; INSERT INTO other VALUES (1)",
        "ALTER PUBLICATION $NAME SET TABLE outbox",
        "ALTER PUBLICATION $NAME SET (publish = 'insert, truncate')",
        "CREATE ROLE $NAME SUPERUSER; ALTER PUBLICATION $NAME OWNER TO $NAME",
    ];
    for change in changes {
        scene.db.run(&change.replace("$NAME", &scene.name));
        scene.insert(1);
        scene.caught_up();
        assert!(relay.is_running(), "after {change}");
    }
    assert!(!relay.stop().stderr.contains("trying again"));
    scene.drain(&[]);
    assert!(scene.ids().into_iter().eq(1..=changes.len() as i64));
}

#[test]
fn a_restored_database_stops_the_relay() {
    let scene = Scene::on(Postgres::start_with(&[]), Kafka::shared(), OUTBOX).begun();
    scene.postgres.stop("fast");
    let backup = scene.postgres.copy();
    scene.postgres.start();
    scene.insert(5000);
    scene.drain(&[]);

    let restored = scene.moved_to(backup.started());
    restored.walpost(&["run"]).exits(3).saying("before the checkpoint");
    // With more WAL than the original had, only the stream can tell.
    restored.db.run("INSERT INTO outbox (id) VALUES (-1)");
    restored.db.run("CREATE TABLE filler AS SELECT generate_series(1, 100000)");
    let before = restored.confirmed();
    restored.walpost(&["run"]).exits(3).saying("is not in this WAL");
    assert_eq!(restored.confirmed(), before);

    restored
        .walpost(&["recover", "--accept-gap"])
        .exits(0)
        .saying("Kafka may hold events that this database has lost");
    restored.drain(&[]);
    assert_eq!(restored.ids()[4999..], [5000, -1]);
}

#[test]
fn a_clone_or_a_namesake_never_disturbs_the_running_relay() {
    let scene = Scene::on(Postgres::start_with(&[]), Kafka::shared(), OUTBOX).begun();
    scene.postgres.stop("fast");
    let clone = scene.moved_to(scene.postgres.copy().started());
    scene.postgres.start();
    let relay = scene.relay(&[]);

    // Its history, its slot and its WAL all fit the checkpoint.
    clone.db.run("CREATE TABLE filler AS SELECT generate_series(1, 100000)");
    clone.insert(1);
    let name = format!("{0}.{0}", scene.name);
    let namesake = Scene::new(OUTBOX);
    let attempts = [clone.spawn(&["run"]), namesake.spawn(&["run", "--name", &name])];
    attempts.into_iter().for_each(|attempt| drop(attempt.wait().exits(3).saying("--name")));
    clone.walpost(&["recover", "--accept-gap"]).exits(3).saying("is at work");
    namesake.walpost(&["teardown", "--yes", "--name", &name]).exits(0).saying("nothing that walpost made");

    scene.db.run("INSERT INTO outbox (id) VALUES (7)");
    scene.caught_up();
    assert!(!relay.stop().stderr.contains("trying again"));
    assert_eq!(scene.ids(), [7]);
}

#[test]
fn teardown_asks_and_removes_only_what_walpost_made() {
    let scene = Scene::new(OUTBOX).with_config("[[outbox]]\non_bad_event = 'dead-letter'");
    let relay = scene.relay(&[]);
    scene.insert(1);
    scene.walpost(&["teardown", "--yes"]).exits(2).saying("a relay is at work");
    relay.stop();
    scene.walpost(&["teardown"]).exits(2).saying("Remove them?").saying("nothing was removed");
    assert!(scene.confirmed().is_some());

    let yes = scratch("answer");
    std::fs::write(&yes, "y\n").unwrap();
    Process::spawn(scene.command(&["teardown"]).stdin(File::open(yes).unwrap())).wait().exits(0);
    assert!(scene.confirmed().is_none() && scene.db.holds("SELECT count(*) = 0 FROM pg_publication"));
    let own_topics =
        || scene.kafka.topics().into_iter().filter(|topic| topic.starts_with(&scene.own_topic(""))).count();
    assert!(holds_within(Duration::from_secs(10), || own_topics() == 0));
    assert_eq!(scene.ids(), [1]);

    // The same again, with everything made in advance.
    scene.db.run(&format!(
        "CREATE PUBLICATION {0} FOR TABLE outbox; COMMENT ON PUBLICATION {0} IS 'ours'",
        scene.name
    ));
    scene.db.run("SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput')");
    scene.kafka.create_topic(&scene.own_topic("checkpoint"), 1, &[("cleanup.policy", "compact")]);
    scene.kafka.create_topic(&scene.own_topic("dead-letters"), 1, &[("retention.ms", "-1")]);
    scene.drain(&[]);
    scene.walpost(&["teardown", "--yes"]).exits(0).saying("pg_drop_replication_slot");
    assert!(scene.confirmed().is_some() && own_topics() == 2);
    assert_eq!(scene.db.text("SELECT obj_description(oid) FROM pg_publication"), "ours");
    scene.drain(&[]).saying("adopting slot");
}
