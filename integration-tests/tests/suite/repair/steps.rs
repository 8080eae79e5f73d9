//! The set-ups and the checks that the tests of repair share.

use std::ops::RangeInclusive;

use integration_tests::*;
use serde_json::Value;

use crate::changes::steps::{Rows::Kept, *};

/// The events that are delivered before anything goes wrong.
pub const OLD: RangeInclusive<i64> = 1..=20;
/// The events that a gap drops.
pub const LOST: RangeInclusive<i64> = 21..=30;

/// Before a first start. The topic has one partition, and the table a column to mark and a time.
pub fn scene(settings: &str) -> Scene {
    let ddl =
        format!("{OUTBOX}; ALTER TABLE outbox ADD sent bool, ADD at timestamp NOT NULL DEFAULT '2026-01-01'");
    let scene = Scene::new(&ddl).with_config(&format!("[[outbox]]\n{settings}"));
    scene.kafka.create_topic(&scene.topic(), 1, &[]);
    scene
}

/// A [`scene`] whose relay has delivered [`OLD`] and stopped.
pub fn delivered(settings: &str) -> Scene {
    let scene = scene(settings).begun();
    commit(&scene, "outbox", OLD, Kept);
    scene.drain(&[]);
    scene
}

/// Drops the slot with all that it holds, and accepts the gap.
#[track_caller]
pub fn lose_slot(scene: &Scene) {
    scene.drop_slot();
    scene.walpost(&["recover", "--accept-gap"]).exits(0);
}

/// Puts [`LOST`] into an open gap.
#[track_caller]
pub fn lose_events(scene: &Scene) {
    commit(scene, "outbox", LOST, Kept);
    lose_slot(scene);
}

pub fn expire_all(scene: &Scene) {
    scene.kafka.empty(&scene.topic());
}

/// Runs `verify --json`, demands the exit code, and returns the report.
#[track_caller]
pub fn verify(scene: &Scene, flags: &[&str], code: i32) -> Value {
    let report = scene.walpost(&[&["verify", "--json"], flags].concat()).exits(code).json();
    assert_eq!(report["passed"], code == 0, "{report}");
    report
}

#[track_caller]
pub fn assert_counts(report: &Value, counts: &[(&str, u64)]) {
    for (name, count) in counts {
        assert_eq!(report["outboxes"][0][name], *count, "{name} in {report}");
    }
}

/// Demands that a repair adds just `ids` to the topic, in this order, and closes the gap.
#[track_caller]
pub fn repair_sends(scene: &Scene, flags: &[&str], ids: impl IntoIterator<Item = i64>) -> Value {
    let (before, ids) = (scene.ids(), Vec::from_iter(ids));
    let report = verify(scene, &[&["--repair"], flags].concat(), 0);
    assert_eq!(scene.ids(), [&before[..], &ids].concat(), "{report}");
    assert_eq!(report["repaired"], ids.len(), "{report}");
    assert_eq!(report["closed_gaps"].as_array().unwrap().len(), 1, "{report}");
    assert_no_gap(scene);
    report
}
