//! Where a gap's bounds cannot place a row, Kafka decides. If it cannot either, the operator does.

use integration_tests::*;

use super::steps::*;
use crate::changes::steps::{Rows::*, *};

/// Why the bounds are of no use.
#[derive(Clone, Copy, Debug)]
enum Doubt {
    TableRewritten,
    NoLowerBound,
}

const DOUBTS: [Doubt; 2] = [Doubt::TableRewritten, Doubt::NoLowerBound];

fn with_a_gap(doubt: Doubt) -> Scene {
    let scene = delivered("");
    commit(&scene, "outbox", LOST, Kept);
    match doubt {
        Doubt::TableRewritten => {
            lose_slot(&scene);
            scene.db.run("ALTER TABLE outbox ALTER aggregateid TYPE varchar(9)");
        }
        Doubt::NoLowerBound => {
            scene.kafka.delete_topic(&scene.own_topic("checkpoint"));
            lose_slot(&scene);
            assert!(open_gaps(&scene)[0]["from"]["snapshot"].is_null());
        }
    }
    scene
}

#[test]
fn a_topic_that_has_dropped_nothing_decides_what_the_bounds_cannot() {
    each(DOUBTS, |doubt| drop(repair_sends(&with_a_gap(doubt), &[], LOST)));
}

#[test]
fn rows_that_nothing_decides_keep_the_gap_open_until_they_are_sent_on_request() {
    each(DOUBTS, |doubt| {
        let scene = with_a_gap(doubt);
        scene.kafka.expire(&scene.topic(), 0, 7);
        let report = verify(&scene, &["--repair"], 1);
        assert_counts(&report, &[("unknown", 17), ("missing", 0)]);
        assert_eq!(scene.ids(), Vec::from_iter(8..=20));
        assert_eq!(open_gaps(&scene).len(), 1);

        let log = scene.walpost(&["verify", "--repair", "--include-unknown"]).exits(0).stderr;
        assert!(
            log.split_whitespace().any(|word| word.trim_matches(['(', ')', ',', ':', '.']) == "17"),
            "the count is not in:\n{log}"
        );
        assert_eq!(scene.ids(), Vec::from_iter((8..=20).chain(1..=7).chain(LOST)));
        assert_no_gap(&scene);
    });
}

#[test]
fn a_row_of_a_gap_that_reuses_an_id_and_is_then_updated_keeps_the_gap_open() {
    let scene = delivered("");
    scene.db.run("TRUNCATE outbox; INSERT INTO outbox (id, payload) VALUES (1, 'new')");
    lose_slot(&scene);
    scene.db.run("UPDATE outbox SET sent = false");
    scene.walpost(&["verify", "--repair"]).exits(1).saying("id=1 may lie in a gap");
    scene.walpost(&["verify", "--repair", "--include-unknown"]).exits(0);
    assert_eq!(scene.records().last().unwrap().value_text(), "new");
}

#[test]
fn a_mark_that_walpost_did_not_set_hides_no_row_of_a_gap() {
    each([("true", true), ("NULL", false)], |(default, expires)| {
        let scene = delivered("after_delivery = { mark = 'sent' }");
        scene.db.run(&format!("ALTER TABLE outbox ALTER sent SET DEFAULT {default}"));
        scene.db.run("INSERT INTO outbox (id, sent) VALUES (21, true)");
        lose_slot(&scene);
        if expires {
            expire_all(&scene);
        }
        scene.walpost(&["verify", "--repair"]);
        assert_eq!(scene.ids().last(), Some(&21));
    });
}

#[test]
fn verify_fails_while_a_possible_loss_is_not_accepted() {
    let scene = delivered("");
    expire_all(&scene);
    run_sql(&scene, "ALTER PUBLICATION $NAME DROP TABLE outbox");
    scene.walpost(&["verify"]).exits(1).saying("taken out of the publication").saying("--accept-gap");
}
