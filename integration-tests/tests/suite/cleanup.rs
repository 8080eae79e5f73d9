//! Clean-up touches the very row whose event was delivered, and no other that has its key.

use integration_tests::*;

const DELETE: &str = "'delete'";
const MARK: &str = "{ mark = 'sent' }";
const DELETE_AFTER: &str = "{ delete_after = '1ms' }";
const DELETE_MUCH_LATER: &str = "{ delete_after = '1h' }";

fn config(after_delivery: &str, more: &str) -> String {
    format!("[[outbox]]\nafter_delivery = {after_delivery}\n{more}")
}

/// The usual table, with a column to mark.
fn scene(after_delivery: &str, more: &str) -> Scene {
    Scene::new(&format!("{OUTBOX}; ALTER TABLE outbox ADD sent bool"))
        .with_config(&config(after_delivery, more))
}

/// Delivers and cleans up all that is due, and returns the ids of the rows that are untouched.
fn untouched(scene: &Scene) -> Vec<String> {
    // The first drain writes receipts, and the second deletes by them.
    scene.drain(&[]);
    scene.drain(&[]);
    scene.db.column("SELECT id FROM outbox WHERE sent IS NULL ORDER BY id")
}

/// Starts a relay whose clean-up of one row waits for a lock, and commits `change` ahead of it.
fn change_under_clean_up(scene: &Scene, change: &str) -> Process {
    let statements = "FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'DELETE%'";
    scene.insert(1);
    let blocker = scene.postgres.db(&scene.name);
    blocker.run("BEGIN; LOCK outbox IN SHARE MODE");
    let relay = scene.relay(&[]);
    eventually("the clean-up waits", || {
        scene.db.holds(&format!("SELECT count(*) = 1 {statements} AND wait_event_type = 'Lock'"))
    });
    blocker.run(&format!("{change}; COMMIT"));
    eventually("the clean-up has ended", || {
        let uncommitted = "datname = current_database() AND backend_xid IS NOT NULL";
        scene.db.holds(&format!("SELECT count(*) = 0 {statements} AND state = 'active' OR {uncommitted}"))
    });
    relay
}

#[test]
fn a_filtered_row_that_reuses_a_delivered_key_is_left() {
    let truncate = "TRUNCATE outbox RESTART IDENTITY";
    let delete = "DELETE FROM outbox; ALTER SEQUENCE outbox_id_seq RESTART";
    for (after_delivery, reuse) in [(DELETE, truncate), (MARK, delete), (DELETE_AFTER, truncate)] {
        let scene = scene(after_delivery, "filter = \"audience = 'all'\"");
        scene.db.run("ALTER TABLE outbox ADD audience text DEFAULT 'all'");
        let scene = scene.begun();
        scene.insert(3);
        scene.db.run(reuse);
        scene.db.run(
            "INSERT INTO outbox (audience, payload) VALUES ('few', DEFAULT), ('all', 'new'), (NULL, DEFAULT)",
        );
        assert_eq!(untouched(&scene), ["1", "3"], "with {after_delivery}");
        assert_eq!(scene.ids(), [1, 2, 3, 2]);
    }
}

#[test]
fn a_row_of_a_gap_that_reuses_a_delivered_key_is_left() {
    for after_delivery in [DELETE, MARK, DELETE_AFTER] {
        let scene = scene(after_delivery, "").begun();
        scene.db.run(
            "INSERT INTO outbox (type, payload) VALUES ('a', 'b'), ('a', NULL), ('a', '0b'), ('a', 'c')",
        );
        scene.db.run(&format!("ALTER PUBLICATION {} DROP TABLE outbox", scene.name));
        // They have another delivered row's values, an empty text for a NULL, and a shifted boundary.
        scene.db.run(
            "DELETE FROM outbox WHERE id < 4;
            INSERT INTO outbox (id, type, payload) VALUES (1, 'a', 'c'), (2, 'a', ''), (3, 'a0', 'b')",
        );
        scene.db.run(&format!("ALTER PUBLICATION {} ADD TABLE outbox", scene.name));
        scene.walpost(&["recover", "--accept-gap"]).exits(0);
        assert_eq!(untouched(&scene), ["1", "2", "3"], "with {after_delivery}");
        assert_eq!(scene.ids(), [1, 2, 3, 4]);
    }
}

#[test]
fn old_receipts_spare_the_rows_that_reuse_their_keys_while_the_slot_is_lost() {
    let mut scene = scene(DELETE_MUCH_LATER, "").begun();
    scene.insert(50);
    scene.drain(&[]);
    scene.drop_slot();
    scene.db.run("TRUNCATE outbox RESTART IDENTITY; INSERT INTO outbox (payload) SELECT 'unsent' FROM generate_series(1, 50)");
    scene.walpost(&["recover", "--accept-gap"]).exits(0);
    scene.insert(1);
    scene.configure(&config(DELETE_AFTER, ""));
    assert_eq!(untouched(&scene), (1..=50).map(|id| id.to_string()).collect::<Vec<_>>());
}

#[test]
fn a_primary_key_that_is_not_unique_takes_no_unsent_row_along() {
    let (single, composite) = ("['aggregateid']", "['aggregateid', 'type']");
    for (after_delivery, key) in [(DELETE, single), (DELETE, composite), (MARK, composite)] {
        let scene = scene(after_delivery, &format!("primary_key = {key}\nbackfill = 'none'"));
        scene.insert(2);
        let scene = scene.begun();
        scene.insert(1);
        assert_eq!(untouched(&scene), ["1", "2"], "with {after_delivery} and {key}");
    }
}

#[test]
fn a_table_that_takes_the_name_is_not_cleaned_up() {
    let scene = scene(DELETE, "").begun();
    let swap = "ALTER TABLE outbox RENAME TO former; CREATE TABLE outbox (LIKE former INCLUDING ALL); INSERT INTO outbox TABLE former";
    change_under_clean_up(&scene, swap).wait().exits(3);
    assert_eq!(scene.db.column("SELECT id FROM outbox"), ["1"]);
}

#[test]
fn a_table_that_inherits_is_not_cleaned_up() {
    let scene = scene(DELETE, "").begun();
    let inherit = "CREATE TABLE child () INHERITS (outbox); INSERT INTO child TABLE outbox";
    let _relay = change_under_clean_up(&scene, inherit);
    assert_eq!(scene.db.column("SELECT tableoid::regclass FROM outbox"), ["child"]);
}

#[test]
fn a_column_that_is_renamed_under_the_clean_up_leaves_its_rows_and_stops_nothing() {
    let scene = scene(DELETE, "value = '{body ?? payload}'").begun();
    let relay = change_under_clean_up(&scene, "ALTER TABLE outbox RENAME payload TO body");
    scene.insert(1);
    scene.caught_up();
    // This time no statement fails, so the session goes on with what it knew of the table.
    scene.db.run("ALTER TABLE outbox RENAME body TO payload");
    scene.insert(1);
    scene.caught_up();
    relay.stop();
    assert_eq!(scene.db.column("SELECT id FROM outbox"), ["1"]);
    assert_eq!(scene.ids(), [1, 2, 3]);
}

#[test]
fn a_row_from_before_a_column_takes_the_default_and_is_cleaned_up() {
    let mut scene = scene(DELETE, "").begun();
    scene.insert(1);
    scene.db.run("ALTER TABLE outbox ADD new text DEFAULT 'some'");
    scene.insert(1);
    scene.configure(&config(DELETE, "value = \"{nwe ?? 'none'}\""));
    scene.walpost(&["run", "--drain"]).exits(2).saying("has no column \"nwe\"");
    scene.configure(&config(DELETE, "value = \"{new ?? 'none'}\"\nfilter = \"new ?? 'none' <> 'private'\""));
    assert_eq!(untouched(&scene), [""; 0]);
    assert!(scene.records().iter().map(Received::value_text).eq(["none", "some"]));
}

#[test]
fn a_row_whose_hashed_column_is_gone_is_left() {
    let mut scene = scene(DELETE_MUCH_LATER, "").begun();
    scene.insert(1);
    scene.drain(&[]);
    scene.db.run("ALTER TABLE outbox DROP payload");
    scene.insert(1);
    scene.configure(&config(DELETE_AFTER, "value = '{type}'"));
    assert_eq!(untouched(&scene), ["1"]);
}

#[test]
fn a_receipt_of_version_1_deletes_by_key() {
    let scene = scene(DELETE_AFTER, "backfill = 'none'");
    scene.insert(3);
    let scene = scene.begun();
    scene.insert(1);
    scene.drain(&[]);
    let mut receipt = scene.kafka.read_settled(&scene.own_topic("receipts")).remove(0);
    for (column, key) in [("id", "1"), ("number", "2")] {
        receipt.value = Some(format!(r#"{{"version":1,"columns":["{column}"],"keys":[["{key}"]]}}"#).into());
        scene.kafka.produce(std::slice::from_ref(&receipt));
    }
    assert_eq!(untouched(&scene), ["2", "3"]);
}

#[test]
fn rows_of_every_type_are_found_in_every_encoding_whether_streamed_or_scanned() {
    let values = [
        ("bool", "true"),
        ("char(5)", "'a'"),
        ("\"char\"", "'a'"),
        ("text", "chr(233) || chr(92) || chr(39)"),
        ("text", "repeat(chr(255), 100000)"),
        ("text", "''"),
        ("text COLLATE \"C\"", "'a'"),
        ("bytea", "decode('00ff', 'hex')"),
        ("inet", "'10.0.0.1'"),
        ("float8", "0.1::float8 + 0.2"),
        ("numeric(6, 3)", "1.5"),
        ("money", "1234.5"),
        ("timestamptz", "now()"),
        ("interval", "'1 day 2 hours'"),
        ("json", "'{\"b\":  1}'"),
        ("jsonb", "'{\"b\":  1, \"a\": null}'"),
        ("xml", "'<?xml version=\"1.0\"?><a/>'"),
        ("text[]", "ARRAY['a b', NULL]"),
        ("int4range", "'[1,3]'"),
        ("point", "'(1,2)'"),
        ("regclass", "'pg_class'"),
        ("pair", "ROW(NULL, NULL)"),
        ("mood", "'glad'"),
        ("flag", "false"),
    ];
    let (mut columns, mut nulls, mut template) = (String::new(), String::new(), String::new());
    for (at, (sql_type, value)) in values.iter().enumerate() {
        columns += &format!(", ADD \"C {at}\" {sql_type} DEFAULT ({value})");
        nulls += ", NULL";
        template += &format!("{{\"C {at}\" ?? ''}}");
    }
    let rows = format!(
        "INSERT INTO outbox DEFAULT VALUES; INSERT INTO outbox VALUES (DEFAULT, DEFAULT, DEFAULT, NULL, NULL, NULL{nulls})"
    );
    for (encoding, key) in [("UTF8", "['id']"), ("LATIN1", "['aggregateid', 'id']"), ("SQL_ASCII", "['id']")]
    {
        let ddl = format!(
            "CREATE TYPE pair AS (a int, b text); CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN flag AS bool;
            {OUTBOX}; ALTER TABLE outbox ADD sent bool{columns}; {rows}"
        );
        let options = format!("ENCODING '{encoding}' LOCALE 'C'");
        let more = format!("backfill = 'all'\nprimary_key = {key}\nvalue = '''{template}'''");
        let scene = Scene::with_database(Postgres::shared(), Kafka::shared(), &options, &ddl)
            .with_config(&config(DELETE, &more));
        for setting in
            ["TimeZone = 'Asia/Tokyo'", "bytea_output = escape", "standard_conforming_strings = off"]
        {
            scene.db.run(&format!("ALTER DATABASE {} SET {setting}", scene.name));
        }
        scene.drain(&[]);
        scene.db.run(&rows);
        scene.drain(&[]);
        assert_eq!(scene.db.column("SELECT id FROM outbox"), [""; 0], "in {encoding}");
        assert_eq!(scene.ids(), [1, 2, 3, 4]);
    }
}
