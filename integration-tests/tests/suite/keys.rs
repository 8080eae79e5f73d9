//! Keys and orders that are unusual, or that change under a backfill or a clean-up.

use integration_tests::*;

use crate::changes::steps::{each, halts, sorted_ids};

/// Has the first start's backfill halt at row 41 of 100, and mends that row.
fn interrupt_backfill(scene: &Scene) {
    scene.insert(100);
    scene.db.run("UPDATE outbox SET aggregatetype = NULL WHERE id = 41");
    halts(scene, None);
    assert_eq!(scene.ids().len(), 40);
    scene.db.run("UPDATE outbox SET aggregatetype = DEFAULT WHERE id = 41");
}

#[test]
fn keys_that_are_arrays_or_composites_serve_a_resumed_backfill_and_clean_up() {
    let keys = [("bigint[]", "ARRAY[nextval('places'), 1]"), ("pair", r#"ROW(nextval('places'), 'a "b,')"#)];
    each(keys, |(sql_type, value)| {
        let mut scene = Scene::new(&format!(
            "CREATE TYPE pair AS (number bigint, name text); CREATE SEQUENCE places; {};
            ALTER TABLE outbox ADD sent bool, ADD place {sql_type} PRIMARY KEY DEFAULT {value}",
            OUTBOX.replace("PRIMARY KEY", "")
        ))
        .with_config("[[outbox]]\nbackfill = 'all'\nafter_delivery = { mark = 'sent' }");
        interrupt_backfill(&scene);
        scene.drain(&[]);
        scene.configure("[[outbox]]\nafter_delivery = 'delete'");
        scene.insert(2);
        scene.drain(&[]);
        assert_eq!(sorted_ids(&scene), Vec::from_iter(1..=102));
        assert_eq!(scene.db.column("SELECT id FROM outbox WHERE sent IS NULL"), [""; 0]);
    });
}

#[test]
fn a_backfill_that_resumes_after_rows_moved_across_its_cursor_sends_each_once() {
    let scene = Scene::new(&format!("{OUTBOX}; ALTER TABLE outbox ADD at bigserial"))
        .with_config("[[outbox]]\nbackfill = 'all'\norder_by = 'at'");
    interrupt_backfill(&scene);
    scene.db.run("UPDATE outbox SET at = 1000 WHERE id = 10; UPDATE outbox SET at = 0 WHERE id = 90");
    scene.drain(&[]);
    assert_eq!(sorted_ids(&scene), Vec::from_iter(1..=100));
}

#[test]
fn a_key_whose_type_changed_under_waiting_receipts_stops_nothing() {
    let config = |age| format!("[[outbox]]\nafter_delivery = {{ delete_after = '{age}' }}");
    let mut scene = Scene::new(OUTBOX).with_config(&config("1h")).begun();
    scene.insert(1);
    scene.drain(&[]);
    scene.db.run(
        "ALTER TABLE outbox ALTER id DROP DEFAULT, ALTER id TYPE uuid USING gen_random_uuid();
        INSERT INTO outbox (id, type) VALUES (gen_random_uuid(), 'Later')",
    );
    scene.configure(&config("1ms"));
    // The first drain writes a receipt, and the second deletes by it.
    scene.drain(&[]);
    scene.drain(&[]);
    assert_eq!(scene.records().len(), 2);
    assert_eq!(scene.db.column("SELECT type FROM outbox"), ["Happened"]);
}
