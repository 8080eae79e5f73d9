//! The commands that run when the server's disk is short do not spool the slot's backlog onto it.

use integration_tests::*;

use super::steps::*;
use crate::changes::steps::{Rows::*, *};

/// Leaves far more in the slot than fits into `work_mem`, and nothing in the table.
fn write_backlog(scene: &Scene) {
    commit(scene, "outbox", 1001..=4000, DeletedAtOnce);
    run_sql(scene, "ALTER DATABASE $NAME SET work_mem = '64kB'");
}

#[track_caller]
fn assert_no_temporary_file(scene: &Scene) {
    // A backend reports its files when it ends, at the latest.
    eventually("walpost's backends have ended", || {
        scene.db.holds(
            "SELECT count(*) = 1 FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type IN ('client backend', 'walsender')",
        )
    });
    let bytes = scene.db.number("SELECT temp_bytes FROM pg_stat_database WHERE datname = current_database()");
    assert_eq!(bytes, 0, "bytes of temporary files");
}

#[test]
fn verify_finds_the_pending_rows_without_a_temporary_file() {
    let scene = scene("").begun();
    write_backlog(&scene);
    commit(&scene, "outbox", 1..=3, Kept);
    assert_counts(&verify(&scene, &[], 0), &[("pending", 3)]);
    assert_no_temporary_file(&scene);
}

#[test]
fn recover_writes_no_temporary_file() {
    let scene = scene("").begun();
    write_backlog(&scene);
    run_sql(&scene, "ALTER PUBLICATION $NAME DROP TABLE outbox");
    run_sql(&scene, "ALTER PUBLICATION $NAME ADD TABLE outbox");
    accept_gap(&scene);
    assert_no_temporary_file(&scene);
}

#[test]
fn a_resumed_backfill_writes_no_temporary_file() {
    let scene = scene("backfill = 'all'");
    scene.db.run("INSERT INTO outbox (aggregatetype) VALUES (DEFAULT), (NULL), (DEFAULT)");
    halts(&scene, None).saying("id=2");
    write_backlog(&scene);
    scene.db.run("UPDATE outbox SET aggregatetype = DEFAULT WHERE id = 2");
    scene.drain(&[]);
    assert_eq!(scene.ids(), Vec::from_iter((1..=3).chain(1001..=4000)));
    assert_no_temporary_file(&scene);
}
