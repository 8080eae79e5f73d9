//! What the released binary (commit e059a92) stored goes on under this one, with no step by hand.
//!
//! Each JSON file here holds that binary's own bytes: the publication's comment, and the relay's topics as
//! a `read_committed` consumer read them, with only the last record of each key in the checkpoint's.
//! They were recorded with the kit on PostgreSQL 15, with `WALPOST_BINARY` naming the release build:
//!
//! - `streaming.json`: with the config of [`streaming`], `run --drain`, then [`EVENTS`], then `run --drain`.
//! - `streaming-least-rights.json`: the same with a role that owns nothing, and so leaves no comment.
//! - `backfilling.json`: `run --drain` with [`BACKFILL`] on 100 rows, which halted at a bad row 41.
//!
//! Never record them with a later binary.

mod recording;

use integration_tests::*;
use recording::Recording;

use crate::changes::steps::{Role, Rows, accept_gap, commit, each, halts, run_sql};

/// Events 1 and 3 were delivered and have a receipt, and 2 is a dead letter.
const EVENTS: &str = "INSERT INTO outbox (id, aggregatetype) VALUES (1, DEFAULT), (2, NULL), (3, DEFAULT)";
const BACKFILL: &str = "[[outbox]]\nbackfill = 'all'";

fn delete_after(age: &str) -> String {
    format!("[[outbox]]\nafter_delivery = {{ delete_after = '{age}' }}\non_bad_event = 'dead-letter'")
}

/// As the released binary left it, less the events' records, and with [`EVENTS`] still in the slot
/// as after a crash.
fn streaming(role: Role) -> Scene {
    let scene = role.scene(OUTBOX).with_config(&delete_after("1h"));
    let recording = match role {
        Role::Owner => Recording::new(include_str!("streaming.json"), &scene),
        Role::LeastRights => {
            run_sql(&scene, "GRANT DELETE ON outbox TO $NAME");
            Recording::new(include_str!("streaming-least-rights.json"), &scene)
        }
    };
    recording.set_up_postgres();
    let xid = scene.db.text(&format!("{EVENTS}; SELECT pg_current_xact_id()"));
    recording.set_up_kafka(Some(&xid));
    scene
}

fn letters(scene: &Scene) -> Vec<serde_json::Value> {
    scene.walpost(&["dead-letters", "list", "--json"]).exits(0).json().as_array().unwrap().clone()
}

fn rows(scene: &Scene) -> Vec<String> {
    scene.db.column("SELECT id FROM outbox ORDER BY id")
}

#[test]
fn the_stream_goes_on_from_a_released_checkpoint_with_no_loss_or_duplicate() {
    each(Role::BOTH, |role| {
        let scene = streaming(role);
        commit(&scene, "outbox", 4..=5, Rows::DeletedAtOnce);
        scene.walpost(&["check"]).saying("a relay could start");
        assert_eq!(scene.walpost(&["status", "--json"]).exits(0).json()["problems"], serde_json::json!([]));
        scene.drain(&[]);
        commit(&scene, "outbox", 6..=6, Rows::DeletedAtOnce);
        scene.drain(&[]);
        assert_eq!(scene.ids(), [4, 5, 6]);
        assert_eq!(letters(&scene).len(), 1);
        assert_eq!(rows(&scene), ["1", "2", "3"]);
    });
}

#[test]
fn a_released_checkpoint_still_shows_damage_from_before_the_upgrade() {
    let scene = streaming(Role::Owner);
    run_sql(&scene, "ALTER PUBLICATION $NAME DROP TABLE outbox");
    run_sql(&scene, "ALTER PUBLICATION $NAME ADD TABLE outbox");
    halts(&scene, None);
    scene.walpost(&["recover", "--accept-gap"]).exits(0);
    commit(&scene, "outbox", 4..=4, Rows::Kept);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [4]);
}

#[test]
fn a_table_that_was_published_under_the_released_binary_is_a_gap_whenever_it_is_added() {
    each([false, true], |upgraded_earlier| {
        let mut scene = streaming(Role::Owner);
        run_sql(
            &scene,
            "CREATE TABLE later (LIKE outbox INCLUDING ALL); ALTER PUBLICATION $NAME ADD TABLE later",
        );
        if upgraded_earlier {
            scene.drain(&[]);
        }
        scene.configure(&format!("{}\n[[outbox]]\ntable = 'later'", delete_after("1h")));
        halts(&scene, None).saying("public.later");
        scene.walpost(&["recover", "--accept-gap"]).exits(0);
        commit(&scene, "later", 4..=4, Rows::DeletedAtOnce);
        scene.drain(&[]);
        assert_eq!(scene.ids(), [4]);
    });
}

#[test]
fn a_released_backfill_goes_on_from_its_cursor() {
    let scene = Scene::new(OUTBOX).with_config(BACKFILL);
    scene.insert(100);
    let recording = Recording::new(include_str!("backfilling.json"), &scene);
    recording.set_up_postgres();
    recording.set_up_kafka(None);
    scene.insert(2);
    scene.drain(&[]);
    assert_eq!(scene.ids(), Vec::from_iter(41..=102));
}

#[test]
fn a_released_dead_letter_is_listed_and_redriven_once() {
    let mut scene = streaming(Role::Owner);
    scene.drain(&[]);
    assert_eq!(letters(&scene)[0]["event"], "id=2");
    scene.walpost(&["dead-letters", "show", "id=2"]).exits(0).saying("Happened");
    for _ in 0..2 {
        scene.walpost(&["dead-letters", "redrive", "--to-topic", &scene.topic()]).exits(0);
    }
    let headers: Vec<_> = scene.records().iter().map(Received::headers_text).collect();
    assert_eq!(headers, ["id=2,type=Happened,walpost.late=redrive"]);
    assert!(letters(&scene).is_empty());

    scene.configure(&delete_after("1ms"));
    scene.drain(&[]);
    assert!(rows(&scene).is_empty());
}

#[test]
fn released_receipts_delete_their_rows_and_no_other() {
    // The second case has this binary store its own checkpoint before the receipts are due.
    each([false, true], |upgraded_earlier| {
        let mut scene = streaming(Role::Owner);
        if upgraded_earlier {
            scene.drain(&[]);
        }
        scene.configure(&delete_after("1ms"));
        scene.drain(&[]);
        assert_eq!(rows(&scene), ["2"]);
    });
}

#[test]
fn released_receipts_stop_counting_after_a_gap_a_truncate_or_a_new_table() {
    #[derive(Debug)]
    enum Break {
        Gap,
        Truncate,
        NewTable,
    }
    each([Break::Gap, Break::Truncate, Break::NewTable], |case| {
        let mut scene = streaming(Role::Owner);
        scene.drain(&[]);
        // It has a receipt's key and is never sent: it lies in a gap, or else becomes a dead letter.
        let reuse = "INSERT INTO outbox (id, aggregatetype) VALUES (1, NULL)";
        match case {
            Break::Gap => {
                scene.db.run(&format!("DELETE FROM outbox; {reuse}"));
                scene.drop_slot();
                accept_gap(&scene);
            }
            Break::Truncate => scene.db.run(&format!("TRUNCATE outbox; {reuse}")),
            Break::NewTable => {
                scene.db.run(&format!("DROP TABLE outbox; {OUTBOX}; {reuse}"));
                accept_gap(&scene);
            }
        }
        scene.configure(&delete_after("1ms"));
        scene.drain(&[]);
        assert_eq!(rows(&scene), ["1"]);
    });
}

#[test]
fn a_released_comment_gives_away_a_lost_checkpoint() {
    let scene = Scene::new(OUTBOX).with_config(BACKFILL);
    Recording::new(include_str!("backfilling.json"), &scene).set_up_postgres();
    halts(&scene, None).saying("Kafka has no checkpoint");
    scene.walpost(&["recover", "--accept-gap"]).exits(0);
    scene.insert(1);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1]);
}

#[test]
fn teardown_removes_what_the_released_binary_made() {
    let scene = streaming(Role::Owner);
    scene.drain(&[]);
    scene.walpost(&["teardown", "--yes"]).exits(0);
    assert_eq!(scene.confirmed(), None);
    assert_eq!(scene.db.number("SELECT count(*) FROM pg_publication"), 0);
    eventually("its topics are gone", || {
        !scene.kafka.topics().iter().any(|topic| topic.starts_with(&scene.own_topic("")))
    });
}
