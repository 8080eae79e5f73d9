//! A backfill beside the stream, and beside the application's open transactions and DDL.

use integration_tests::*;

use super::steps::{Rows::*, *};

/// A session with an open transaction that has an id.
struct OpenTransaction {
    db: Db,
    pid: String,
}

impl OpenTransaction {
    fn begin(scene: &Scene) -> Self {
        let db = scene.postgres.db(&scene.name);
        let pid = db.text("BEGIN; SELECT pg_backend_pid(), pg_current_xact_id()");
        Self { db, pid }
    }

    #[track_caller]
    fn await_waiter(&self, scene: &Scene) {
        let sql = format!("SELECT bool_or({} = ANY (pg_blocking_pids(pid))) FROM pg_stat_activity", self.pid);
        eventually("the relay waits for the transaction", || scene.db.holds(&sql));
    }

    fn commit(self) {
        self.db.run("COMMIT");
    }
}

#[test]
fn an_open_transaction_holds_up_only_the_outbox_that_is_being_added() {
    let mut scene = on_its_own_server(&two_tables()).begun();
    commit(&scene, "later", 1..=3, Kept);
    let open = OpenTransaction::begin(&scene);
    scene.configure(BOTH);
    let relay = scene.spawn(&["run", "--backfill", "all"]);
    open.await_waiter(&scene);

    commit(&scene, "later", 4..=4, DeletedAtOnce);
    commit(&scene, "outbox", 100..=100, DeletedAtOnce);
    eventually("the first outbox's event has come", || scene.ids().contains(&100));
    open.commit();
    eventually("all events have come", || scene.ids().len() >= 5);
    delivers(&scene, Some(relay));
    assert_eq!(scene.ids(), [100, 1, 2, 3, 4]);
}

#[test]
fn other_outboxes_stream_during_a_backfill_and_its_own_events_follow_it() {
    each([false, true], |killed| {
        let mut scene = Scene::new(&two_tables()).begun();
        commit(&scene, "later", 1..=100, Kept);
        scene.configure(&format!("{BOTH}\nbackfill = 'pending'\npending = '{WAITS}'"));
        block(&scene);
        let relay = scene.spawn(&["run"]);
        blocked(&scene, WAITS);

        commit(&scene, "later", 101..=101, DeletedAtOnce);
        commit(&scene, "later", 102..=102, Kept);
        commit(&scene, "outbox", -1..=-1, DeletedAtOnce);
        eventually("the first outbox's event has come", || scene.ids().contains(&-1));
        if killed {
            relay.kill();
            unblock(&scene);
            scene.drain(&[]);
        } else {
            unblock(&scene);
            delivers(&scene, Some(relay));
        }
        let (of_later, of_outbox): (Vec<_>, Vec<_>) = scene.ids().into_iter().partition(|id| *id > 0);
        assert_eq!(of_later, Vec::from_iter(1..=102));
        assert_eq!(of_outbox, [-1]);
    });
}

#[test]
fn the_backfill_flag_for_a_new_outbox_does_not_end_anothers_backfill() {
    let first = format!("[[outbox]]\npending = '{WAITS}'");
    let mut scene = Scene::new(&two_tables()).with_config(&first);
    commit(&scene, "outbox", 1..=100, Kept);
    commit(&scene, "later", 101..=110, Kept);
    block(&scene);
    let relay = scene.spawn(&["run", "--backfill", "pending"]);
    blocked(&scene, WAITS);
    relay.kill();
    unblock(&scene);

    scene.configure(&format!("{first}\n[[outbox]]\ntable = 'later'"));
    scene.drain(&["--backfill", "none"]);
    assert_eq!(scene.ids(), Vec::from_iter(1..=100));
}

#[test]
fn a_transaction_that_is_open_while_its_table_is_published_has_each_row_sent_once() {
    let mut scene = on_its_own_server(&two_tables()).begun();
    let open = OpenTransaction::begin(&scene);
    open.db.run("INSERT INTO later (id) VALUES (1)");
    scene.configure(BOTH);
    let drain = scene.spawn(&["run", "--drain", "--backfill", "all"]);
    open.await_waiter(&scene);
    open.db.run("INSERT INTO later (id) VALUES (2)");
    open.commit();
    drain.wait().exits(0);
    scene.drain(&[]);
    assert_eq!(sorted_ids(&scene), [1, 2]);
}

/// A rewritten table looks empty to a snapshot from before the rewrite's commit.
#[test]
fn a_table_that_is_rewritten_between_a_backfills_snapshot_and_its_scan_loses_nothing() {
    let scene = on_its_own_server(OUTBOX);
    scene.insert(100);
    // A new slot waits for two rounds of open transactions, and not for those that begin in the second.
    let first = OpenTransaction::begin(&scene);
    let drain = scene.spawn(&["run", "--drain", "--backfill", "all"]);
    first.await_waiter(&scene);
    let second = OpenTransaction::begin(&scene);
    first.commit();
    second.await_waiter(&scene);
    let rewrite = OpenTransaction::begin(&scene);
    // The relay may keep the rewrite out with a lock.
    let alter = "SET lock_timeout = '2s'; ALTER TABLE outbox ALTER aggregateid TYPE varchar(9)";
    let rewritten = rewrite.db.try_rows(alter).is_ok();
    second.commit();
    if rewritten {
        rewrite.await_waiter(&scene);
    }
    rewrite.commit();

    drain.wait().exits(0);
    assert_eq!(scene.ids(), Vec::from_iter(1..=100));
}

#[test]
fn a_table_that_is_rewritten_while_another_is_backfilled_loses_nothing() {
    let config = format!(
        "[[outbox]]\nbackfill = 'pending'\npending = '{WAITS}'\n[[outbox]]\ntable = 'later'\nbackfill = 'all'"
    );
    let scene = on_its_own_server(&two_tables()).with_config(&config);
    commit(&scene, "outbox", 1..=100, Kept);
    commit(&scene, "later", 101..=200, Kept);
    block(&scene);
    let drain = scene.spawn(&["run", "--drain"]);
    blocked(&scene, WAITS);
    std::thread::scope(|scope| {
        let rewrite = scope.spawn(|| {
            scene.postgres.db(&scene.name).run("ALTER TABLE later ALTER aggregateid TYPE varchar(9)")
        });
        // The relay may keep the rewrite out with a lock.
        eventually("the rewrite is done or waits", || {
            rewrite.is_finished()
                || scene
                    .db
                    .holds("SELECT bool_or(NOT granted) FROM pg_locks WHERE relation = 'later'::regclass")
        });
        unblock(&scene);
    });
    drain.wait().exits(0);
    assert_eq!(sorted_ids(&scene), Vec::from_iter(1..=200));
}
