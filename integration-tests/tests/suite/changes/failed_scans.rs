//! A scan that ends with the server's error is never taken for one that has reached its last row.

use std::time::Duration;

use integration_tests::*;

use super::steps::*;

/// Makes a scan fail at row 50.
const CASTS: &str = "payload::jsonb IS NOT NULL";

/// 100 rows, behind a proxy that lets a batch fall due between an error and its ReadyForQuery.
fn behind_a_proxy() -> (Scene, Proxy) {
    let mut scene = Scene::new(OUTBOX);
    scene.insert(100);
    scene.db.run("UPDATE outbox SET payload = 'no JSON' WHERE id = 50");
    let proxy = Proxy::to(scene.postgres.port);
    proxy.hold_ready_for_query(Duration::from_secs(1));
    scene.url = scene.postgres.url_at(&[proxy.port], &scene.name);
    (scene, proxy)
}

/// Runs a command whose scan has the condition [`WAITS`], and cancels that scan once.
fn with_a_cancelled_scan(scene: &Scene, arguments: &[&str]) -> Finished {
    block(scene);
    let command = scene.spawn(arguments);
    scene.db.run(&format!("SELECT pg_cancel_backend({})", blocked(scene, WAITS)));
    unblock(scene);
    command.wait()
}

#[test]
fn a_backfill_whose_scan_is_cancelled_tries_again_and_sends_every_row() {
    let (mut scene, _proxy) = behind_a_proxy();
    scene.configure(&format!("[[outbox]]\npending = '{WAITS}'"));
    with_a_cancelled_scan(&scene, &["run", "--drain", "--backfill", "pending"]).exits(0);
    assert_eq!(scene.ids(), Vec::from_iter(1..=100));
}

#[test]
fn a_backfill_whose_condition_fails_on_a_row_stops_and_goes_on_once_that_is_mended() {
    let (mut scene, _proxy) = behind_a_proxy();
    scene.configure(&format!("[[outbox]]\nbackfill = 'pending'\npending = '{CASTS}'"));
    scene.walpost(&["run", "--drain"]).exits(2).saying("invalid input syntax");
    scene.db.run("UPDATE outbox SET payload = DEFAULT WHERE id = 50");
    scene.drain(&[]);
    assert_eq!(scene.ids(), Vec::from_iter(1..=100));
}

#[test]
fn a_replay_whose_scan_fails_tries_again_or_stops() {
    let (scene, _proxy) = behind_a_proxy();
    scene.drain(&["--backfill", "none"]);
    with_a_cancelled_scan(&scene, &["replay", "--where", WAITS]).exits(0);
    assert_eq!(scene.ids(), Vec::from_iter(1..=100));
    scene.walpost(&["replay", "--where", CASTS]).exits(2).saying("invalid input syntax");
}
