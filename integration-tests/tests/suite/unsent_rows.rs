//! Clean-up leaves a row that was never sent, also when the relay goes over old ground.

use integration_tests::*;

use crate::changes::steps::{Rows::*, *};

fn ids_in(scene: &Scene, table: &str) -> Vec<String> {
    scene.db.column(&format!("SELECT id FROM {table} ORDER BY id"))
}

/// Has a relay deliver `insert` and kills it. The slot ends up behind the checkpoint, as if the kill
/// had come before any confirmation.
fn kill_before_confirming(scene: &Scene, insert: &str) {
    run_sql(scene, "SELECT pg_copy_logical_replication_slot('$NAME', '$NAME_before')");
    let relay = scene.relay(&[]);
    scene.db.run(insert);
    eventually("the events have come", || !scene.ids().is_empty());
    relay.kill();
    scene.drop_slot();
    run_sql(scene, "SELECT pg_copy_logical_replication_slot('$NAME_before', '$NAME')");
    scene.drop_slot_named(&format!("{}_before", scene.name));
}

#[test]
fn a_filter_that_is_widened_while_the_slot_is_behind_takes_no_unsent_row_along() {
    let config = "[[outbox]]\nafter_delivery = 'delete'";
    let mut scene =
        Scene::new(OUTBOX).with_config(&format!("{config}\nfilter = \"type <> 'Private'\"")).begun();
    kill_before_confirming(&scene, "INSERT INTO outbox (type) VALUES ('Private'), (DEFAULT)");
    scene.configure(config);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [2]);
    assert!(scene.db.holds("SELECT count(*) = 1 FROM outbox WHERE type = 'Private'"));
}

#[test]
fn a_dead_letters_row_is_left_after_a_kill_although_its_event_could_now_be_sent() {
    let scene = Scene::new(OUTBOX)
        .with_config("[[outbox]]\nafter_delivery = 'delete'\non_bad_event = 'dead-letter'")
        .begun();
    scene.kafka.create_topic(&scene.topic(), 1, &[("max.message.bytes", "2000")]);
    kill_before_confirming(
        &scene,
        "INSERT INTO outbox (aggregatetype, payload)
        VALUES (NULL, DEFAULT), (DEFAULT, repeat('x', 5000)), (DEFAULT, DEFAULT)",
    );
    scene.kafka.configure_topic(&scene.topic(), &[]);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [3]);
    assert_eq!(ids_in(&scene, "outbox"), ["1", "2"]);
}

#[test]
fn old_receipts_spare_reused_keys_after_a_lost_checkpoint_or_an_outboxs_absence() {
    #[derive(Debug)]
    enum Loss {
        Checkpoint,
        Outbox,
    }
    let config = |age| format!("{BOTH}\nbackfill = 'none'\nafter_delivery = {{ delete_after = '{age}' }}");
    each([Loss::Checkpoint, Loss::Outbox], |loss| {
        let mut scene = Scene::new(&two_tables()).with_config(&config("1h")).begun();
        commit(&scene, "later", 1..=3, Kept);
        scene.drain(&[]);
        let reuse = "TRUNCATE later; INSERT INTO later (id, payload) SELECT generate_series(1, 3), 'unsent'";
        match loss {
            Loss::Checkpoint => {
                scene.db.run(reuse);
                scene.drop_slot();
                scene.kafka.delete_topic(&scene.own_topic("checkpoint"));
            }
            Loss::Outbox => {
                scene.configure("[[outbox]]");
                accept_gap(&scene);
                scene.drain(&[]);
                scene.db.run(reuse);
                scene.drain(&[]);
            }
        }
        scene.configure(&config("1ms"));
        accept_gap(&scene);
        scene.drain(&[]);
        scene.drain(&[]);
        assert_eq!(scene.ids(), [1, 2, 3]);
        assert_eq!(ids_in(&scene, "later"), ["1", "2", "3"]);
    });
}
