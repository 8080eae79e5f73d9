//! A repair that meets a bad row or a kill doubles nothing when it is run again.

use integration_tests::*;

use super::steps::*;
use crate::changes::steps::*;

/// Puts [`LOST`] into an open gap. Event 26 has this `aggregatetype`.
fn lose_events_with_an_odd_one(scene: &Scene, aggregatetype: &str) {
    scene.db.run(&format!(
        "INSERT INTO outbox (id, aggregatetype)
        SELECT n, CASE n WHEN 26 THEN {aggregatetype} ELSE current_database() END FROM generate_series(21, 30) n"
    ));
    lose_slot(scene);
}

#[test]
fn a_repair_that_stops_at_a_bad_row_goes_on_although_its_first_records_have_expired() {
    let mut scene = delivered("");
    lose_events_with_an_odd_one(&scene, "NULL");
    assert_ne!(scene.walpost(&["verify", "--repair"]).saying("id=26").code, 0);
    assert_eq!(open_gaps(&scene).len(), 1);
    let sent = scene.ids();
    assert!(sent.starts_with(&Vec::from_iter(1..=25)), "{sent:?}");

    expire_all(&scene);
    scene.configure(r#"outbox = [{ topic = "outbox.event.{aggregatetype ?? '$NAME'}" }]"#);
    repair_sends(&scene, &[], LOST.filter(|id| !sent.contains(id)));
}

#[test]
fn a_repair_that_is_killed_goes_on_although_its_first_records_have_expired() {
    let scene = delivered("[kafka]\nproperties = { 'allow.auto.create.topics' = 'false' }");
    // The repair waits at event 26, whose topic does not exist.
    let late_topic = format!("{}.late", scene.topic());
    lose_events_with_an_odd_one(&scene, "current_database() || '.late'");
    let repair = scene.spawn(&["verify", "--repair"]);
    eventually("the first events are repaired", || scene.kafka.read(&scene.topic()).len() >= 25);
    repair.kill();
    assert_eq!(open_gaps(&scene).len(), 1);

    scene.kafka.expire(&scene.topic(), 0, scene.kafka.read(&scene.topic())[24].offset + 1);
    scene.kafka.create_topic(&late_topic, 1, &[]);
    verify(&scene, &["--repair"], 0);
    assert_eq!(scene.ids(), [27, 28, 29, 30]);
    assert_eq!(scene.kafka.count(&late_topic), 1);
    assert_no_gap(&scene);
}

#[test]
fn a_bad_row_of_a_gap_becomes_a_dead_letter_if_the_config_says_so() {
    let scene = delivered("on_bad_event = 'dead-letter'");
    lose_events_with_an_odd_one(&scene, "NULL");
    repair_sends(&scene, &[], LOST.filter(|id| *id != 26));
    let letters = scene.walpost(&["dead-letters", "list", "--json"]).exits(0).json();
    assert_eq!(letters.as_array().unwrap().len(), 1);
    assert_eq!(letters[0]["event"], "id=26");
    assert_counts(&verify(&scene, &[], 0), &[("present", 29), ("dead_letters", 1)]);
}
