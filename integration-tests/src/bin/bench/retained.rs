//! Backfill, replay and verify on large tables, and clean-up under steady writes.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use integration_tests::Scene;

use crate::{
    features::{COLUMNS, row},
    measure::{Runs, Usage, grouped, heading, timed},
    rig::{EVENT, Rig, TABLE},
};

pub fn run(rig: &Rig) {
    let [usual, large] = [500_000, 5_000_000].map(|rows| {
        let scene = filled(rig, rows);
        let command = |arguments: &[&str]| scene.command(arguments);
        let (backfill, verify) = (time_backfill(command), time_verify(command, rows));
        rig.kafka.empty(&scene.topic());
        let replay = timed(&mut command(&["replay"])).0;
        assert_eq!(rig.kafka.count(&scene.topic()), rows);
        rig.kafka.empty(&scene.topic());
        scene.db.run("DROP TABLE outbox");
        [backfill, replay, verify].map(|usage| Runs::one(rows, usage))
    });
    heading(COLUMNS);
    for ((name, usual), large) in ["Backfill", "Replay", "Verify"].into_iter().zip(usual).zip(large) {
        row(name, [large, usual]);
    }
    println!();
    heading(
        "Clean-up under 10 s of writes | Events/s written | Most rows not yet cleaned up | Clean after the last write",
    );
    [
        ("delete", "'delete'"),
        ("mark", "{ mark = 'sent' }"),
        ("delete_after, of 1 s", "{ delete_after = '1s' }"),
    ]
    .into_iter()
    .for_each(|(name, setting)| keeping_up(rig, name, setting));
}

/// Times a first start that sends every row. `command` gives a binary's command for some arguments.
pub fn time_backfill(command: impl Fn(&[&str]) -> Command) -> Usage {
    timed(&mut command(&["run", "--drain", "--backfill", "all"])).0
}

/// Times `verify`, and checks that it finds all `rows` in Kafka.
pub fn time_verify(command: impl Fn(&[&str]) -> Command, rows: u64) -> Usage {
    let (usage, finished) = timed(&mut command(&["verify", "--json"]));
    assert_eq!(finished.json()["outboxes"][0]["present"], rows);
    usage
}

/// Adds the rows with these numbers to a table that is [`filled`].
pub fn add_rows(scene: &Scene, first: u64, last: u64) {
    scene.db.run(&format!(
        "INSERT INTO outbox (number, aggregateid, payload) SELECT n, {EVENT} FROM generate_series({first}, {last}) n"
    ));
}

/// A table whose primary key gives the rows' order.
pub fn filled(rig: &Rig, rows: u64) -> Scene {
    let scene = rig.scene(&format!(
        "{}; ALTER TABLE outbox ADD number bigint",
        TABLE.replace("CREATE", "CREATE UNLOGGED")
    ));
    add_rows(&scene, 1, rows);
    scene.db.run("ALTER TABLE outbox SET LOGGED, ADD PRIMARY KEY (number)");
    scene.db.run("VACUUM ANALYZE outbox");
    rig.settle();
    scene
}

fn keeping_up(rig: &Rig, name: &str, setting: &str) {
    let ddl = format!(
        "{TABLE}; ALTER TABLE outbox ADD PRIMARY KEY (id), ADD sent bool; CREATE INDEX ON outbox (sent) WHERE sent IS NULL"
    );
    let scene = rig.scene(&ddl).with_config(&format!("[[outbox]]\nafter_delivery = {setting}"));
    let (relay, start, mut most) = (scene.relay(&[]), Instant::now(), 0);
    let waiting = || scene.db.number("SELECT count(*) FROM outbox WHERE sent IS NULL");
    for tick in 0..10_000 {
        std::thread::sleep((start + Duration::from_millis(tick)).saturating_duration_since(Instant::now()));
        scene.db.run(&format!(
            "INSERT INTO outbox (aggregateid, payload) SELECT {EVENT} FROM generate_series(1, 10) n"
        ));
        most = most.max(if tick % 250 == 0 { waiting() } else { 0 });
    }
    let written = start.elapsed();
    integration_tests::eventually("the table is clean", || waiting() == 0);
    println!(
        "| {name} | {} | {most} | {} ms |",
        grouped(100_000.0 / written.as_secs_f64()),
        (start.elapsed() - written).as_millis()
    );
    relay.stop();
}
