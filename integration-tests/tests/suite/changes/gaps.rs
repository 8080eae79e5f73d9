//! An accepted gap is state: it has bounds, it shows, and it stays until it is repaired or dismissed.

use integration_tests::*;

use super::steps::{Rows::*, *};

/// Commits event `id` while `outbox` is out of the publication, and returns the transaction's id.
fn hide_event(scene: &Scene, id: i64) -> String {
    run_sql(scene, "ALTER PUBLICATION $NAME DROP TABLE outbox");
    let hidden = commit(scene, "outbox", id..=id, Kept);
    run_sql(scene, "ALTER PUBLICATION $NAME ADD TABLE outbox");
    hidden
}

/// Event 1 lies in an accepted gap.
fn with_a_gap(role: Role) -> Scene {
    let scene = role.scene(OUTBOX).begun();
    hide_event(&scene, 1);
    accept_gap(&scene);
    scene
}

#[test]
fn a_gap_shows_everywhere_and_outlives_restarts_until_it_is_dismissed_beside_the_relay() {
    let scene = with_a_gap(Role::LeastRights);
    let gaps = open_gaps(&scene);
    let [gap] = &gaps[..] else { panic!("there is not one gap: {gaps:?}") };
    let (id, cause) = (gap["id"].as_u64().unwrap().to_string(), gap["cause"].as_str().unwrap());
    assert_eq!(gap["outbox"], "public.outbox");
    assert!(cause.contains("publication") && gap["accepted_at"].is_string(), "{gap}");
    scene.relay(&[]).kill();

    let http = Endpoint::on_a_free_port();
    let relay = scene.relay(&["--http", &http.address]);
    assert_eq!(open_gaps(&scene), gaps);
    scene.walpost(&["gaps", "list"]).exits(0).saying("public.outbox").saying(cause);
    assert_eq!(scene.walpost(&["status", "--json"]).exits(0).json()["gaps"].as_array(), Some(&gaps));
    scene.walpost(&["status"]).exits(0).saying(cause);
    eventually("the metric and the page show the gap", || {
        http.metric("walpost_open_gaps") == Some(1.0)
            && http.get("/").1.contains(&cause.replace('"', "&quot;"))
    });

    scene.walpost(&["gaps", "dismiss", "999"]).exits(2);
    scene.walpost(&["gaps", "dismiss", &id]).exits(0);
    assert_no_gap(&scene);
    eventually("the metric and the page show no gap", || {
        http.metric("walpost_open_gaps") == Some(0.0)
            && !http.get("/").1.contains(&cause.replace('"', "&quot;"))
    });
    commit(&scene, "outbox", 2..=2, Kept);
    assert!(!delivers(&scene, Some(relay)).stderr.contains("trying again"));
    scene.drain(&[]);
    assert_no_gap(&scene);
    assert_eq!(scene.ids(), [2]);
}

#[test]
fn dismissing_a_gap_closes_no_other_then_or_later() {
    let scene = with_a_gap(Role::Owner);
    let second = hide_event(&scene, 2);
    accept_gap(&scene);
    let ids: Vec<_> = open_gaps(&scene).iter().map(|gap| gap["id"].to_string()).collect();
    assert_eq!(ids.len(), 2);
    scene.walpost(&["gaps", "dismiss", &ids[0]]).exits(0);
    assert_eq!(gaps_around(&scene, &second), ["public.outbox"]);
    scene.walpost(&["gaps", "dismiss", &ids[1]]).exits(0);

    let third = hide_event(&scene, 3);
    accept_gap(&scene);
    assert_eq!(open_gaps(&scene).len(), 1);
    assert_eq!(gaps_around(&scene, &third), ["public.outbox"]);
}

#[test]
fn only_a_whole_repair_closes_a_gap() {
    each(Relay::BOTH, |state| {
        let scene = with_a_gap(Role::Owner);
        let relay = state.begin(&scene);
        scene.walpost(&["verify"]).exits(1);
        scene.walpost(&["verify", "--repair", "--where", "id <> 1"]).exits(1);
        assert!(scene.ids().is_empty());
        assert_eq!(open_gaps(&scene).len(), 1);
        repairs_to(&scene, 1..=1);
        delivers(&scene, relay);
        assert_no_gap(&scene);
    });
}

#[test]
fn a_repair_that_cannot_send_a_row_exits_1_and_leaves_the_gap_open() {
    let scene = with_a_gap(Role::Owner);
    scene.db.run("UPDATE outbox SET aggregatetype = NULL");
    scene.walpost(&["verify", "--repair"]).exits(1);
    assert_eq!(open_gaps(&scene).len(), 1);
    scene.db.run("UPDATE outbox SET aggregatetype = DEFAULT");
    repairs_to(&scene, 1..=1);
}

#[test]
fn a_gap_is_no_wider_than_its_cause() {
    each(Relay::BOTH, |state| {
        let scene = Scene::new(&two_tables()).with_config(BOTH);
        let relay = state.begin(&scene);
        let before = commit(&scene, "outbox", 1..=1, Kept);
        if state == Relay::Running {
            // A running relay's lower bound trails its deliveries by a look.
            scene.caught_up();
            commit(&scene, "later", -1..=-1, Kept);
            scene.caught_up();
        } else {
            scene.drain(&[]);
        }
        let hidden = hide_event(&scene, 2);
        halts(&scene, relay);
        accept_gap(&scene);
        let after = commit(&scene, "outbox", 3..=3, Kept);
        scene.drain(&[]);

        assert_eq!(gaps_around(&scene, &hidden), ["public.outbox"]);
        assert!(gaps_around(&scene, &before).is_empty());
        assert!(gaps_around(&scene, &after).is_empty());
        let gap = &open_gaps(&scene)[0];
        let [from, until] = ["from", "until"].map(|bound| parse_lsn(gap[bound]["lsn"].as_str().unwrap()));
        assert!(from < until && gap["from"]["time"].is_string() && gap["until"]["time"].is_string(), "{gap}");
    });
}

#[test]
fn a_lost_slot_is_a_gap_of_every_outbox_that_holds_a_transaction_which_was_open_at_the_stop() {
    let scene = on_its_own_server(&two_tables()).with_config(BOTH);
    let relay = scene.relay(&[]);
    let writer = scene.postgres.db(&scene.name);
    let open = writer.text("BEGIN; INSERT INTO later (id) VALUES (2); SELECT pg_current_xact_id()");
    let delivered = commit(&scene, "outbox", 1..=1, Kept);
    delivers(&scene, Some(relay));
    writer.run("COMMIT");
    scene.drop_slot();
    halts(&scene, None);
    accept_gap(&scene);
    assert_eq!(gaps_around(&scene, &open), ["public.later", "public.outbox"]);
    assert!(gaps_around(&scene, &delivered).is_empty());
    scene.drain(&[]);
    repairs_to(&scene, 1..=2);
}

#[test]
fn a_gap_whose_rows_are_in_a_table_that_was_swapped_away_stays_open() {
    let scene = with_a_gap(Role::Owner);
    scene.db.run("ALTER TABLE outbox RENAME TO former; CREATE TABLE outbox (LIKE former INCLUDING ALL)");
    accept_gap(&scene);
    scene.walpost(&["verify", "--repair"]).exits(1).saying("gaps dismiss");
    assert_eq!(open_gaps(&scene).iter().map(|gap| &gap["id"]).collect::<Vec<_>>(), [1]);
}

#[test]
fn a_gap_that_is_closed_beside_the_relay_is_no_doubt_once_the_checkpoint_is_lost() {
    let scene = with_a_gap(Role::Owner);
    let relay = scene.relay(&[]);
    repairs_to(&scene, 1..=1);
    let is_whole = "SELECT bool_or(description ~ '\"whole\"') FROM pg_description WHERE classoid = 'pg_largeobject'::regclass";
    eventually("the mark says so", || scene.db.holds(is_whole));
    relay.stop();
}
