//! Backfill, replay and verify on large tables, and clean-up under steady writes.

use std::time::{Duration, Instant};

use integration_tests::Scene;

use crate::{
    features::{COLUMNS, row},
    measure::{Runs, grouped, heading, timed},
    rig::{EVENT, Rig, TABLE},
};

pub fn run(rig: &Rig) {
    let [usual, large] = [500_000, 5_000_000].map(|rows| {
        let scene = filled(rig, rows);
        let time = |arguments: &[&str]| Runs::one(rows, timed(&mut scene.command(arguments)).0);
        let (backfill, verify) = (
            time(&["run", "--drain", "--backfill", "all"]),
            timed(&mut scene.command(&["verify", "--json"])),
        );
        assert_eq!(verify.1.json()["outboxes"][0]["present"], rows);
        rig.kafka.empty(&scene.topic());
        let replay = time(&["replay"]);
        assert_eq!(rig.kafka.count(&scene.topic()), rows);
        rig.kafka.empty(&scene.topic());
        scene.db.run("DROP TABLE outbox");
        [backfill, replay, Runs::one(rows, verify.0)]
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

/// A table whose primary key gives the rows' order.
pub fn filled(rig: &Rig, rows: u64) -> Scene {
    let scene = rig.scene(&format!(
        "{}; ALTER TABLE outbox ADD number bigint",
        TABLE.replace("CREATE", "CREATE UNLOGGED")
    ));
    scene.db.run(&format!("INSERT INTO outbox (number, aggregateid, payload) SELECT n, {EVENT} FROM generate_series(1, {rows}) n"));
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
