//! A checkpoint that is lost, and how much a commit stores.

use integration_tests::*;

use super::steps::{Rows::*, *};

const BACKFILL: &str = "[[outbox]]\nbackfill = 'all'";

/// Deletes the checkpoint's topic, and demands that the next start halts.
#[track_caller]
fn lose_checkpoint(scene: &Scene) {
    scene.kafka.delete_topic(&scene.own_topic("checkpoint"));
    halts(scene, None).saying("Kafka has no checkpoint");
}

#[test]
fn a_lost_checkpoint_halts_every_role_and_starts_no_second_backfill() {
    each(Role::BOTH, |role| {
        let scene = role.scene(OUTBOX).with_config(BACKFILL);
        scene.insert(10);
        scene.drain(&[]);
        scene.insert(1);
        lose_checkpoint(&scene);
        scene.walpost(&["recover"]).exits(0);
        scene.drain(&[]);
        assert_eq!(scene.ids(), Vec::from_iter(1..=11));
        assert_no_gap(&scene);
    });
}

#[test]
fn a_checkpoint_that_is_lost_during_a_backfill_leaves_a_gap_with_no_lower_bound() {
    each(Role::BOTH, |role| {
        let scene = role.scene(OUTBOX).with_config(BACKFILL);
        let written = commit(&scene, "outbox", 1..=100, Kept);
        scene.db.run("UPDATE outbox SET aggregatetype = NULL WHERE id = 41");
        halts(&scene, None);
        assert_eq!(scene.ids().len(), 40);
        scene.db.run("UPDATE outbox SET aggregatetype = DEFAULT WHERE id = 41");

        lose_checkpoint(&scene);
        scene.walpost(&["recover"]).exits(3).saying("--accept-gap");
        scene.walpost(&["recover", "--accept-gap"]).exits(0);
        assert!(open_gaps(&scene)[0]["from"].is_null());
        assert_eq!(gaps_around(&scene, &written), ["public.outbox"]);
        scene.drain(&[]);
        repairs_to(&scene, 1..=100);
    });
}

#[test]
fn a_lost_checkpoint_hides_neither_an_open_gap_nor_damage_to_the_catalog() {
    each([(Role::Owner, true), (Role::LeastRights, true), (Role::LeastRights, false)], |(role, accepted)| {
        let scene = role.scene(OUTBOX).begun();
        run_sql(&scene, "ALTER PUBLICATION $NAME DROP TABLE outbox");
        let hidden = commit(&scene, "outbox", 1..=1, Kept);
        run_sql(&scene, "ALTER PUBLICATION $NAME ADD TABLE outbox");
        if accepted {
            accept_gap(&scene);
        }
        lose_checkpoint(&scene);
        accept_gap(&scene);
        assert_eq!(gaps_around(&scene, &hidden), ["public.outbox"]);
        scene.drain(&[]);
        repairs_to(&scene, 1..=1);
    });
}

#[test]
fn a_commit_stores_under_2_kb_with_500_outboxes() {
    let columns =
        "id int, aggregatetype name DEFAULT current_database(), aggregateid int, type int, payload int";
    let tables: String = (0..500).map(|n| format!("CREATE TABLE outbox{n} ({columns});")).collect();
    let config: String = (0..500).map(|n| format!("[[outbox]]\ntable = 'outbox{n}'\n")).collect();
    let scene = Scene::new(&tables).with_config(&config);
    let topic = scene.own_topic("checkpoint");
    let relay = scene.relay(&["--backfill", "none"]);
    scene.caught_up();
    let start = scene.kafka.offsets_used(&topic);
    for round in 0..3 {
        let inserts = (0..100).map(|n| format!("INSERT INTO outbox{} (id) VALUES (1);", round * 100 + n));
        scene.db.run(&inserts.collect::<String>());
        scene.caught_up();
    }
    relay.stop();
    assert_eq!(scene.ids().len(), 300);

    let mut records = scene.kafka.read_settled(&topic);
    records.retain(|record| record.offset >= start);
    // A transaction's marker takes the offset that follows its records.
    let commits = records.chunk_by(|one, next| one.offset + 1 == next.offset);
    let size = |record: &Received| record.key.iter().chain(&record.value).map(Vec::len).sum::<usize>();
    let sizes: Vec<usize> = commits.map(|commit| commit.iter().map(size).sum()).collect();
    assert!(sizes.len() >= 3 && sizes.iter().all(|bytes| *bytes < 2000), "the commits' bytes: {sizes:?}");
}
