//! Outboxes that are added, renamed, mapped anew, removed and brought back.

use integration_tests::*;

use super::steps::{Relay::*, Role::*, Rows::*, *};

const PUBLISH: &str = "ALTER PUBLICATION $NAME ADD TABLE later";

#[test]
fn a_new_outbox_gets_all_that_the_slot_holds_for_it_whatever_the_backfill_choice() {
    for rows in [DeletedAtOnce, Kept] {
        let cases: [(_, &[&str]); 3] =
            [(Owner, &[]), (LeastRights, &["--backfill", "all"]), (Owner, &["--backfill", "none"])];
        each(cases, |(role, flags)| {
            let mut scene = role.scene(&two_tables()).begun();
            run_sql(&scene, PUBLISH);
            commit(&scene, "later", 1..=100, rows);
            scene.configure(BOTH);
            scene.drain(flags);
            assert_eq!(scene.ids(), Vec::from_iter(1..=100), "with rows {rows:?}");
        });
    }
}

#[test]
fn only_the_rows_that_the_slot_lacks_need_a_backfill_choice() {
    each([("all", 1), ("none", 6)], |(choice, first)| {
        let mut scene = Scene::new(&two_tables()).begun();
        commit(&scene, "later", 1..=5, Kept);
        run_sql(&scene, PUBLISH);
        commit(&scene, "later", 6..=10, Kept);
        commit(&scene, "later", 11..=15, DeletedAtOnce);
        scene.configure(BOTH);
        scene.walpost(&["run", "--drain"]).exits(2).saying("already holds 5 rows").saying("--backfill");
        scene.drain(&["--backfill", choice]);
        assert_eq!(scene.ids(), Vec::from_iter(first..=15));
    });
}

#[test]
fn inserts_that_the_relay_passed_over_are_a_gap_once_their_table_is_added() {
    each([(Owner, Running, DeletedAtOnce), (LeastRights, Running, Kept), (Owner, Down, Kept)], |case| {
        let (role, state, rows) = case;
        let mut scene = role.scene(&two_tables());
        let relay = state.begin(&scene);
        run_sql(&scene, PUBLISH);
        let passed_over = commit(&scene, "later", 1..=100, rows);
        delivers(&scene, relay);
        commit(&scene, "later", 101..=101, rows);

        scene.configure(BOTH);
        scene.walpost(&["run", "--drain", "--backfill", "all"]).exits(3).saying("public.later");
        accept_gap(&scene);
        assert_eq!(gaps_around(&scene, &passed_over), ["public.later"]);
        scene.drain(&["--backfill", "all"]);
        let first = if rows == Kept { 1 } else { 101 };
        assert_eq!(scene.ids(), Vec::from_iter(first..=101));
    });
}

#[test]
fn messages_that_the_relay_passed_over_are_a_gap_once_their_prefix_is_added() {
    let mut scene = Scene::new(OUTBOX).begun();
    let emit = |scene: &Scene, id: i64| {
        scene.db.text(&format!(
            "SELECT pg_current_xact_id(), pg_logical_emit_message(true, 'events', json_build_object(
                'id', {id}, 'aggregatetype', current_database(), 'aggregateid', 'k', 'payload', 'p')::text)"
        ))
    };
    let passed_over = emit(&scene, 1);
    scene.drain(&[]);
    scene.configure("[[outbox]]\n[[outbox]]\nmessage_prefix = 'events'");
    halts(&scene, None);
    accept_gap(&scene);
    assert_eq!(gaps_around(&scene, &passed_over), ["message:events"]);
    emit(&scene, 2);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [2]);
}

#[test]
fn a_table_that_was_published_early_and_had_no_inserts_is_added_without_an_alarm() {
    let mut scene = LeastRights.scene(&two_tables());
    let relay = Running.begin(&scene);
    run_sql(&scene, PUBLISH);
    commit(&scene, "outbox", 1..=1, Kept);
    delivers(&scene, relay);
    commit(&scene, "later", 2..=2, DeletedAtOnce);
    scene.configure(BOTH);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1, 2]);
}

#[test]
fn a_renamed_outbox_raises_no_alarm_and_loses_nothing() {
    let renames = [
        ("ALTER TABLE outbox RENAME TO events", "events"),
        ("CREATE SCHEMA sales; ALTER TABLE outbox SET SCHEMA sales", "sales.outbox"),
    ];
    for ((rename, table), role) in renames.into_iter().zip(Role::BOTH) {
        // The last says whether the config follows at once.
        each([(Down, true), (Down, false), (Running, false)], |(state, follows)| {
            let mut scene = role.scene(OUTBOX);
            let renamed = format!("[[outbox]]\ntable = '{table}'");
            let relay = state.begin(&scene);
            commit(&scene, "outbox", 1..=20, DeletedAtOnce);
            scene.db.run(rename);
            commit(&scene, table, 21..=40, DeletedAtOnce);
            if follows {
                scene.configure(&renamed);
            }
            delivers(&scene, relay);

            commit(&scene, table, 41..=41, Kept);
            scene.configure(&renamed);
            scene.drain(&[]);
            assert_eq!(scene.ids(), Vec::from_iter(1..=41), "after {rename}");
        });
    }
}

#[test]
fn a_name_that_no_table_has_is_a_mistake_in_the_config_and_no_loss() {
    let mut scene = Scene::new(OUTBOX).begun();
    commit(&scene, "outbox", 1..=1, DeletedAtOnce);
    scene.db.run("ALTER TABLE outbox RENAME TO events");
    scene.configure("[[outbox]]\ntable = 'evnets'");
    scene.walpost(&["run", "--drain"]).exits(2).saying("public.evnets").saying(r#"table = "public.events""#);
    scene.walpost(&["recover", "--accept-gap"]).exits(2);
    scene.configure("[[outbox]]\ntable = 'events'");
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1]);
}

#[test]
fn clean_up_follows_a_renamed_outbox() {
    each(Relay::BOTH, |state| {
        let scene = Scene::new(OUTBOX).with_config("[[outbox]]\nafter_delivery = 'delete'");
        let relay = state.begin(&scene);
        commit(&scene, "outbox", 1..=2, Kept);
        scene.db.run("ALTER TABLE outbox RENAME TO events");
        commit(&scene, "events", 3..=4, Kept);
        delivers(&scene, relay);
        assert_eq!(scene.ids(), [1, 2, 3, 4]);
        assert_eq!(scene.db.number("SELECT count(*) FROM events"), 0);
    });
}

#[test]
fn a_default_in_a_template_serves_the_events_that_are_older_than_its_column() {
    let config = |tenant| format!("[[outbox]]\nheaders = {{ id = '{{id}}', tenant = \"{tenant}\" }}");
    let mut scene = Scene::new(OUTBOX).begun();
    commit(&scene, "outbox", 1..=1, DeletedAtOnce);
    scene.db.run("ALTER TABLE outbox ADD tenant text DEFAULT 'acme'");
    commit(&scene, "outbox", 2..=2, DeletedAtOnce);

    scene.configure(&config("{tenant}"));
    let halted = halts(&scene, None);
    assert!(scene.ids().is_empty());
    scene.configure(&config("{tenant ?? 'none'}"));
    scene.drain(&[]);
    let headers: Vec<_> = scene.records().iter().map(Received::headers_text).collect();
    assert_eq!(headers, ["id=1,tenant=none", "id=2,tenant=acme"]);
    halted.saying("??");

    // A default does not hide a column that the table lacks today.
    scene.configure(&config("{tennant ?? 'none'}"));
    scene.walpost(&["run", "--drain"]).exits(2).saying("tennant");
}

#[test]
fn a_removed_outbox_that_is_put_back_at_the_halt_loses_nothing() {
    let mut scene = Scene::new(&two_tables()).with_config(BOTH).begun();
    commit(&scene, "later", 1..=10, DeletedAtOnce);
    scene.configure("");
    halts(&scene, None).saying("public.later");
    scene.configure(BOTH);
    scene.drain(&[]);
    assert_eq!(scene.ids(), Vec::from_iter(1..=10));
}

#[test]
fn removing_an_outbox_records_a_gap_for_what_it_had_not_delivered() {
    let mut scene = Scene::new(&two_tables()).with_config(BOTH).begun();
    let delivered = commit(&scene, "later", 1..=1, DeletedAtOnce);
    scene.drain(&[]);
    let undelivered = commit(&scene, "later", 2..=2, DeletedAtOnce);
    commit(&scene, "outbox", 3..=3, DeletedAtOnce);
    scene.configure("");
    halts(&scene, None);
    accept_gap(&scene);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1, 3]);
    assert_eq!(gaps_around(&scene, &undelivered), ["public.later"]);
    assert!(gaps_around(&scene, &delivered).is_empty());
}

/// `later` had events 1 to 3 backfilled, and was then removed. `meanwhile` follows, and it is put back.
fn brought_back<T>(meanwhile: impl FnOnce(&Scene) -> T) -> (Scene, T) {
    let both = format!("{BOTH}\nbackfill = 'all'");
    let mut scene = Scene::new(&two_tables()).with_config(&both);
    commit(&scene, "later", 1..=3, Kept);
    scene.drain(&[]);
    scene.configure("");
    accept_gap(&scene);
    let outcome = meanwhile(&scene);
    scene.drain(&[]);
    scene.configure(&both);
    (scene, outcome)
}

#[test]
fn an_outbox_that_is_brought_back_is_not_backfilled_again() {
    let (scene, ()) = brought_back(|_| ());
    commit(&scene, "later", 4..=4, DeletedAtOnce);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1, 2, 3, 4]);
}

#[test]
fn an_outbox_that_is_brought_back_has_a_gap_for_what_it_missed() {
    each([true, false], |stays_published| {
        let (scene, missed) = brought_back(|scene| {
            if !stays_published {
                run_sql(scene, "ALTER PUBLICATION $NAME DROP TABLE later");
            }
            commit(scene, "later", 4..=4, Kept)
        });
        halts(&scene, None).saying("public.later");
        accept_gap(&scene);
        assert_eq!(gaps_around(&scene, &missed), ["public.later"]);
        commit(&scene, "later", 5..=5, Kept);
        scene.drain(&[]);
        assert_eq!(scene.ids(), [1, 2, 3, 5]);
        repairs_to(&scene, 1..=5);
    });
}

#[test]
fn an_outbox_that_is_brought_back_has_a_gap_for_a_slot_that_was_lost_meanwhile() {
    let (scene, missed) = brought_back(|scene| {
        let missed = commit(scene, "later", 4..=4, Kept);
        scene.drop_slot();
        accept_gap(scene);
        missed
    });
    halts(&scene, None).saying("public.later");
    accept_gap(&scene);
    assert_eq!(gaps_around(&scene, &missed), ["public.later", "public.outbox"]);
    repairs_to(&scene, 1..=4);
}

#[test]
fn a_table_that_was_published_when_the_slot_was_lost_has_a_gap_once_it_is_added() {
    let mut scene = Scene::new(&two_tables()).begun();
    run_sql(&scene, PUBLISH);
    let missed = commit(&scene, "later", 1..=3, DeletedAtOnce);
    scene.drop_slot();
    accept_gap(&scene);
    scene.drain(&[]);
    scene.configure(BOTH);
    halts(&scene, None).saying("public.later");
    accept_gap(&scene);
    assert_eq!(gaps_around(&scene, &missed), ["public.later", "public.outbox"]);
}

#[test]
fn outboxes_that_trade_names_halt_the_relay() {
    let scene = Scene::new(&two_tables()).with_config(BOTH).begun();
    commit(&scene, "later", 1..=3, Kept);
    scene.db.run(
        "ALTER TABLE outbox RENAME TO x; ALTER TABLE later RENAME TO outbox; ALTER TABLE x RENAME TO later",
    );
    halts(&scene, None).saying("swapped");
    assert!(scene.ids().is_empty());
    accept_gap(&scene);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1, 2, 3]);
}
