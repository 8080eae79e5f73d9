//! The relay's own topics keep all that it stores there.

use integration_tests::*;

use crate::changes::steps::each;

const DEAD_LETTER: &str = "[[outbox]]\non_bad_event = 'dead-letter'\nbackfill = 'all'";

#[test]
fn a_topic_made_in_advance_that_can_drop_records_is_refused() {
    let cases = [("checkpoint", "delete"), ("checkpoint", "compact,delete"), ("dead-letters", "delete")];
    each(cases, |(suffix, policy)| {
        let scene = Scene::new(OUTBOX).with_config(DEAD_LETTER);
        let topic = scene.own_topic(suffix);
        scene.kafka.create_topic(&topic, 1, &[("cleanup.policy", policy), ("retention.ms", "604800000")]);
        scene.walpost(&["run", "--drain"]).exits(2).saying("can drop records").saying(&topic);
    });
}

#[test]
fn a_second_backfilled_dead_letter_for_a_reused_key_is_kept() {
    let scene = Scene::new(OUTBOX).with_config(DEAD_LETTER);
    // A topic that was made in advance outlives a teardown.
    scene.kafka.create_topic(&scene.own_topic("dead-letters"), 1, &[("retention.ms", "-1")]);
    let backfill_a_bad_row = |payload: &str| {
        scene.db.run(&format!(
            "TRUNCATE outbox; INSERT INTO outbox (id, aggregatetype, payload) VALUES (1, NULL, '{payload}')"
        ));
        scene.drain(&[]);
    };
    backfill_a_bad_row("first");
    scene.walpost(&["teardown", "--yes"]).exits(0);
    eventually("the checkpoint is gone", || !scene.kafka.topics().contains(&scene.own_topic("checkpoint")));
    backfill_a_bad_row("second");

    scene.walpost(&["dead-letters", "redrive", "--to-topic", &scene.topic()]).exits(0);
    assert_eq!(Vec::from_iter(scene.records().iter().map(Received::value_text)), ["first", "second"]);
}
