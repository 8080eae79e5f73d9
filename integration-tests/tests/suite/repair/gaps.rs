//! A repair sends each retained row of a gap once, oldest first, and no row from outside it.

use integration_tests::*;

use super::steps::*;
use crate::changes::steps::{Rows::*, *};

#[test]
fn a_lost_slot_is_repaired_whatever_the_topic_has_dropped() {
    #[derive(Debug)]
    enum Topic {
        PartlyExpired,
        Expired,
        Compacted,
    }
    each([Topic::PartlyExpired, Topic::Expired, Topic::Compacted], |topic| {
        let scene = delivered("");
        lose_events(&scene);
        match topic {
            Topic::PartlyExpired => scene.kafka.expire(&scene.topic(), 0, 10),
            Topic::Expired => expire_all(&scene),
            Topic::Compacted => scene.kafka.configure_topic(&scene.topic(), &[("cleanup.policy", "compact")]),
        }
        repair_sends(&scene, &[], LOST);
        assert_eq!(verify(&scene, &["--repair"], 0)["repaired"], 0);
    });
}

#[test]
fn a_lost_slot_is_repaired_with_each_kind_of_clean_up() {
    each(["'delete'", "{ mark = 'sent' }", "{ delete_after = '1h' }"], |after_delivery| {
        let mut scene = delivered(&format!("after_delivery = {after_delivery}"));
        lose_events(&scene);
        expire_all(&scene);
        repair_sends(&scene, &[], LOST);
        if after_delivery.contains("1h") {
            scene.configure("[[outbox]]\nafter_delivery = { delete_after = '1ms' }");
            scene.drain(&[]);
        }
        assert_eq!(scene.db.column("SELECT id FROM outbox WHERE sent IS NULL AND id > 20"), [""; 0]);
    });
}

#[test]
fn a_slot_that_is_lost_after_a_kill_is_repaired_beside_the_next_relay() {
    let scene = scene("");
    let relay = scene.relay(&[]);
    commit(&scene, "outbox", OLD, Kept);
    scene.caught_up();
    relay.kill();
    lose_events(&scene);
    expire_all(&scene);

    let relay = scene.relay(&[]);
    commit(&scene, "outbox", 31..=35, Kept);
    eventually("the later events have come", || scene.ids().len() == 5);
    expire_all(&scene);
    repair_sends(&scene, &[], LOST);
    assert!(!relay.stop().stderr.contains("trying again"));
}

#[test]
fn an_open_gap_fails_verify_and_its_repair_says_that_deleted_rows_stay_lost() {
    let scene = delivered("");
    commit(&scene, "outbox", LOST, DeletedAtOnce);
    lose_slot(&scene);
    assert_eq!(verify(&scene, &[], 1)["open_gaps"].as_array().unwrap().len(), 1);
    scene.walpost(&["verify", "--repair"]).exits(0).saying("deleted");
    verify(&scene, &[], 0);
    assert_eq!(scene.ids(), Vec::from_iter(OLD));
}

#[test]
fn a_repair_since_a_time_closes_the_gap_only_if_it_leaves_no_row_out() {
    let scene = delivered("order_by = 'at'");
    // The highest id is the oldest.
    scene
        .db
        .run("INSERT INTO outbox (id, at) SELECT n, date '2026-03-31' - n FROM generate_series(21, 30) n");
    lose_slot(&scene);
    expire_all(&scene);

    verify(&scene, &["--repair", "--since", "2026-03-06"], 1);
    assert_eq!(scene.ids(), [25, 24, 23, 22, 21]);
    assert_eq!(open_gaps(&scene).len(), 1);
    repair_sends(&scene, &["--since", "2026-02-01"], [30, 29, 28, 27, 26]);
}

/// Leaves events 1 to 10 and 21 to 30 in the slot, and 11 to 20 in an open gap.
fn unpublished_for_a_while() -> Scene {
    let scene = scene("").begun();
    commit(&scene, "outbox", 1..=10, Kept);
    run_sql(&scene, "ALTER PUBLICATION $NAME DROP TABLE outbox");
    commit(&scene, "outbox", 11..=20, Kept);
    run_sql(&scene, "ALTER PUBLICATION $NAME ADD TABLE outbox");
    commit(&scene, "outbox", 21..=30, Kept);
    accept_gap(&scene);
    scene
}

#[test]
fn rows_that_the_slot_brought_around_an_unpublished_time_are_not_sent_again_once_expired() {
    each(Relay::BOTH, |relay| {
        let scene = unpublished_for_a_while();
        let relay = relay.begin(&scene);
        eventually("the slot's events have come", || scene.ids().len() == 20);
        expire_all(&scene);
        repair_sends(&scene, &[], 11..=20);
        delivers(&scene, relay);
        assert_eq!(scene.ids(), Vec::from_iter(11..=20));
    });
}

#[test]
fn rows_that_still_wait_in_the_slot_are_left_to_the_relay() {
    let scene = unpublished_for_a_while();
    repair_sends(&scene, &[], 11..=20);
    scene.drain(&[]);
    assert_eq!(sorted_ids(&scene), Vec::from_iter(1..=30));
}

#[test]
fn rows_that_the_backfill_choice_left_are_not_sent_with_a_gap() {
    let scene = scene("backfill = 'none'");
    commit(&scene, "outbox", OLD, Kept);
    scene.drain(&[]);
    lose_events(&scene);
    repair_sends(&scene, &[], LOST);
}

#[test]
fn a_delivered_row_that_is_updated_during_a_gap_is_not_sent_again() {
    let scene = delivered("");
    scene.db.run("UPDATE outbox SET at = now() WHERE id = 5");
    lose_events(&scene);
    repair_sends(&scene, &[], LOST);
}

#[test]
fn rows_of_a_gap_that_reuse_delivered_ids_are_sent() {
    let scene = delivered("");
    scene.db.run("TRUNCATE outbox RESTART IDENTITY");
    scene.db.run("INSERT INTO outbox (payload) SELECT 'new' FROM generate_series(1, 5)");
    lose_slot(&scene);
    repair_sends(&scene, &[], 1..=5);
    assert!(scene.records()[20..].iter().all(|record| record.value_text() == "new"));
}
