//! Whose slot it is: a changed slot or name, a second service, and slots that walpost cannot use.

use integration_tests::*;

use super::steps::{Relay::*, Role::*, Rows::*, *};

/// Leaves events 1 to 10 in Kafka, most likely unconfirmed, and 11 to 100 in the slot alone.
fn kill_with_a_backlog(scene: &Scene, flags: &[&str]) {
    let relay = scene.relay(flags);
    commit(scene, "outbox", 1..=10, Kept);
    eventually("Kafka has the events", || scene.ids().len() == 10);
    relay.kill();
    eventually("the slot is free", || {
        scene
            .db
            .holds("SELECT NOT bool_or(active) FROM pg_replication_slots WHERE database = current_database()")
    });
    commit(scene, "outbox", 11..=100, DeletedAtOnce);
}

#[test]
fn a_changed_slot_is_refused_and_recover_moves_it_with_no_loss_or_duplicate() {
    let cases = [
        (Owner, ""),
        (Owner, "name = '$NAME'"),
        (LeastRights, "postgres.publication = '$NAME'"),
        (LeastRights, "name = '$NAME'\npostgres.publication = '$NAME'"),
    ];
    each(cases, |(role, config)| {
        let scene = role.scene(OUTBOX).with_config(config);
        let [old, new] = ["old", "new"].map(|which| format!("{which}_{}", scene.name));
        kill_with_a_backlog(&scene, &["--slot", &old]);

        let refused = scene.walpost(&["run", "--drain", "--backfill", "none", "--slot", &new]);
        let refused = refused.exits(2).saying(&old).saying("walpost recover");
        assert_eq!(slot_names(&scene), [old.as_str()]);
        let mut moved = vec!["--slot", &new];
        if role == Owner {
            refused.saying(&format!("publication = \"{old}\""));
            scene.walpost(&["recover", "--slot", &new]).exits(3).saying(&format!("publication = \"{old}\""));
            moved.extend(["--publication", &old]);
        }
        scene.walpost(&[&["recover"], &moved[..]].concat()).exits(0);
        assert_eq!(slot_names(&scene), [new.as_str()]);

        commit(&scene, "outbox", 101..=101, Kept);
        scene.drain(&moved);
        assert_eq!(scene.ids(), Vec::from_iter(1..=101));
        let gaps = scene.walpost(&[&["gaps", "list", "--json"], &moved[..]].concat()).exits(0);
        assert_eq!(gaps.json(), serde_json::json!([]));
    });
}

#[test]
fn a_config_from_before_a_move_is_refused_and_can_be_moved_back_to() {
    each([false, true], |named| {
        let scene = Scene::new(OUTBOX).with_config("postgres.publication = '$NAME'");
        let [old, new] = ["old", "new"].map(|which| format!("{which}_{}", scene.name));
        let flags = |slot| if named { vec!["--slot", slot, "--name", slot] } else { vec!["--slot", slot] };
        let (old_flags, new_flags) = (flags(&old), flags(&new));
        let walpost = |command: &[&str], flags: &[&str]| scene.walpost(&[command, flags].concat());
        scene.drain(&old_flags);
        walpost(&["recover"], &new_flags).exits(0);

        let relay = scene.relay(&new_flags);
        commit(&scene, "outbox", 1..=10, Kept);
        eventually("Kafka has the events", || scene.ids().len() == 10);
        walpost(&["run", "--drain"], &old_flags).exits(2).saying(&new);
        relay.stop();

        commit(&scene, "outbox", 11..=20, DeletedAtOnce);
        walpost(&["recover"], &old_flags).exits(0);
        scene.drain(&old_flags);
        assert_eq!(scene.ids(), Vec::from_iter(1..=20));
        assert_eq!(slot_names(&scene), [old.as_str()]);
    });
}

#[test]
fn a_changed_slot_or_name_that_is_put_back_loses_nothing() {
    each(["--slot", "--name"], |flag| {
        let scene = Scene::new(OUTBOX).begun();
        commit(&scene, "outbox", 1..=100, DeletedAtOnce);
        scene.walpost(&["run", "--drain", flag, &format!("new_{}", scene.name)]).exits(2);
        scene.drain(&[]);
        assert_eq!(scene.ids(), Vec::from_iter(1..=100));
    });
}

#[test]
fn a_changed_name_is_refused_and_recover_carries_the_checkpoint_over() {
    each(Role::BOTH, |role| {
        let mut scene = role.scene(OUTBOX).with_config("[[outbox]]\nbackfill = 'all'");
        kill_with_a_backlog(&scene, &[]);
        scene.configure("name = 'new_$NAME'\n[[outbox]]\nbackfill = 'all'");
        let owner = format!("slot {0} belongs to relay {0}.{0}", scene.name);
        scene.walpost(&["run", "--drain"]).exits(2).saying(&owner).saying("walpost recover");
        scene.walpost(&["recover"]).exits(0);
        commit(&scene, "outbox", 101..=101, Kept);
        scene.drain(&[]);
        assert_eq!(scene.ids(), Vec::from_iter(1..=101));
        assert_no_gap(&scene);

        scene.configure("");
        scene.walpost(&["run", "--drain"]).exits(2).saying(&format!("belongs to relay new_{}", scene.name));
    });
}

#[test]
fn open_dead_letters_follow_the_relay_to_a_new_name() {
    let mut scene = Scene::new(OUTBOX).with_config("[[outbox]]\non_bad_event = 'dead-letter'").begun();
    scene.db.run("INSERT INTO outbox (aggregatetype) VALUES (NULL); DELETE FROM outbox");
    scene.drain(&[]);
    scene.configure("name = 'new_$NAME'");
    scene.walpost(&["recover"]).exits(0);
    scene.walpost(&["dead-letters", "redrive", "--to-topic", &scene.topic()]).exits(0);
    assert_eq!(scene.ids(), [1]);
}

#[test]
fn a_second_service_is_refused_the_first_ones_slot_and_works_with_its_own() {
    each([(Owner, Running), (Owner, Down), (LeastRights, Running), (LeastRights, Down)], |(role, state)| {
        let mut scene = role.scene(&two_tables());
        if role == LeastRights {
            scene.db.run("CREATE PUBLICATION everything FOR ALL TABLES WITH (publish = 'insert')");
            scene.configure("postgres.publication = 'everything'");
        }
        let relay = state.begin(&scene);
        commit(&scene, "outbox", 1..=1, DeletedAtOnce);

        let name = format!("second_{}", scene.name);
        let second = ["run", "--name", &name, "--table", "later"];
        let owner = format!("slot {0} belongs to relay {0}.{0}", scene.name);
        for flags in [&["--drain"][..], &[]] {
            let refused = scene.walpost(&[&second, flags].concat()).exits(2).saying(&owner).saying("--slot");
            assert!(!refused.stderr.contains("walpost recover"), "{}", refused.stderr);
        }

        let with_its_own_slot = [&second[..], &["--drain", "--slot", &name]].concat();
        scene.walpost(&with_its_own_slot).exits(0);
        commit(&scene, "later", 2..=2, DeletedAtOnce);
        scene.walpost(&with_its_own_slot).exits(0);
        delivers(&scene, relay);
        assert_eq!(sorted_ids(&scene), [1, 2]);
    });
}

#[test]
fn a_second_service_with_the_first_ones_name_is_told_to_take_its_own_slot() {
    let scene = Scene::new(&two_tables()).begun();
    commit(&scene, "outbox", 1..=1, DeletedAtOnce);
    for command in [&["run", "--drain"][..], &["recover"]] {
        scene.walpost(&[command, &["--table", "later"]].concat()).exits(3).saying("its own --slot");
    }
    scene.walpost(&["teardown", "--yes", "--table", "later"]).exits(2).saying("another service");
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1]);
}

#[test]
fn the_mark_of_a_role_that_may_not_replicate_counts_for_nothing() {
    let scene = Scene::new(OUTBOX).begun();
    run_sql(
        &scene,
        r#"CREATE ROLE $NAME; SET ROLE $NAME;
        DO $$ BEGIN
            EXECUTE format('COMMENT ON LARGE OBJECT %s IS %L', lo_create(0),
                (SELECT replace(replace(description, 'relay $NAME.', 'relay other.'), '"serial":', '"serial":9')
                FROM pg_description WHERE classoid = 'pg_largeobject'::regclass AND objoid >= 16384));
        END $$;
        RESET ROLE"#,
    );
    scene.insert(1);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1]);
}

#[test]
fn a_second_relay_on_the_same_table_starts_only_with_its_own_name_and_the_first_at_work() {
    let scene = Scene::new(OUTBOX).begun();
    let name = format!("second_{}", scene.name);
    let second = ["run", "--drain", "--slot", &name, "--name", &name];
    scene.walpost(&second).exits(2);
    let relay = scene.relay(&[]);
    scene.walpost(&second[..4]).exits(2);
    scene.walpost(&second).exits(0);
    scene.insert(1);
    delivers(&scene, Some(relay));
    scene.walpost(&second).exits(0);
    assert_eq!(scene.ids(), [1, 1]);
}

#[test]
fn a_backfill_on_an_adopted_slot_needs_the_flag_where_the_role_owns_nothing() {
    let scene = LeastRights.scene(OUTBOX).with_config("[[outbox]]\nbackfill = 'all'");
    scene.insert(2);
    scene.db.run("SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput')");
    scene.insert(1);
    scene.walpost(&["run", "--drain"]).exits(2).saying("--backfill");
    assert!(scene.ids().is_empty());
    scene.drain(&["--backfill", "all"]);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1, 2, 3]);
}

#[test]
fn teardown_frees_an_adopted_slot_for_another_relay() {
    let scene = LeastRights.scene(OUTBOX);
    scene.db.run("SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput')");
    scene.drain(&[]);
    scene.insert(1);
    let name = format!("next_{}", scene.name);
    scene.walpost(&["run", "--drain", "--name", &name]).exits(2);
    scene.walpost(&["teardown", "--yes"]).exits(0);
    assert_eq!(scene.db.number("SELECT count(*) FROM pg_largeobject_metadata"), 0);
    scene.drain(&["--name", &name]);
    assert_eq!(scene.ids(), [1]);
}

/// Demands that every command refuses the scene's slot for `reason`.
#[track_caller]
fn assert_unusable(scene: &Scene, reason: &str) {
    let status = scene.walpost(&["status", "--json"]).json();
    assert!(status["problems"].to_string().contains(reason), "{status}");
    assert!(status["lag_bytes"].is_null() && status["lag_seconds"].is_null(), "{status}");
    scene.walpost(&["check"]).exits(1).saying(reason);
    scene.walpost(&["run", "--drain"]).exits(2).saying(reason);
    scene.walpost(&["recover", "--accept-gap"]).exits(2).saying(reason);
}

#[test]
fn a_slot_of_another_database_is_refused_and_named_as_that_ones() {
    let (scene, other) = (Scene::new(OUTBOX), Scene::new(OUTBOX));
    run_sql(&scene, "CREATE PUBLICATION $NAME FOR TABLE outbox");
    other.db.run(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", scene.name));
    assert_unusable(&scene, &other.name);
    assert_eq!(slot_names(&other), [scene.name.as_str()]);
}

#[test]
fn a_two_phase_slot_is_refused_at_start() {
    let scene = Scene::new(OUTBOX);
    run_sql(&scene, "CREATE PUBLICATION $NAME FOR TABLE outbox");
    scene.db.run("SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput', false, true)");
    assert_unusable(&scene, "phase");
}

#[test]
fn init_proposes_a_slot_that_no_other_database_has() {
    let mut scene = on_its_own_server(OUTBOX);
    scene.postgres.db("postgres").run("SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')");
    let without_a_slot = |scene: &Scene, arguments: &[&str]| {
        Process::spawn(scene.command(arguments).env_remove("WALPOST_SLOT")).wait().exits(0)
    };
    scene.configure(&without_a_slot(&scene, &["init"]).stdout);
    without_a_slot(&scene, &["run", "--drain"]);
    scene.insert(1);
    without_a_slot(&scene, &["run", "--drain"]);
    assert_eq!(scene.ids(), [1]);
}
