//! The repair of a small gap in a large table, beside a verify of all its rows.

use integration_tests::{Received, Scene};

use crate::{
    measure::{Runs, Usage, grouped, heading, timed},
    retained::{add_rows, filled, time_backfill, time_verify},
    rig::Rig,
};

const GAP: u64 = 10_000;
const SIZES: [u64; 2] = [500_000, 5_000_000];

pub fn run(rig: &Rig) {
    heading(&format!("Job | Rows in the table | Seconds | {}", Runs::COLUMNS));
    for rows in SIZES {
        let scene = filled(rig, rows);
        let command = |arguments: &[&str]| scene.command(arguments);
        let print = |job: &str, runs: Runs| {
            println!("| {job} | {} | {:.2} | {} |", grouped(rows as f64), runs.seconds(), runs.cells());
        };
        time_backfill(command);
        rig.settle();
        print("Verify", Runs::one(rows, time_verify(command, rows)));

        // Each round's gap follows the last one's in the same table.
        let mut last = rows;
        let repairs = Runs::of(GAP, || {
            last += GAP;
            lose_and_repair(rig, &scene, last - GAP + 1, last)
        });
        print(&format!("Repair of {} rows", grouped(GAP as f64)), repairs);
        rig.kafka.empty(&scene.topic());
        scene.db.run("DROP TABLE outbox");
    }
}

/// Loses the rows with these numbers with the slot, times their repair, and checks that just they came.
fn lose_and_repair(rig: &Rig, scene: &Scene, first: u64, last: u64) -> Usage {
    add_rows(scene, first, last);
    scene.drop_slot();
    scene.walpost(&["recover", "--accept-gap"]).exits(0);
    rig.settle();
    let ends = rig.kafka.ends(&scene.topic());
    let (usage, finished) = timed(&mut scene.command(&["verify", "--repair", "--json"]));
    assert_eq!(finished.json()["closed_gaps"].as_array().map(Vec::len), Some(1));

    let mut came = Vec::new();
    rig.kafka.settle(&scene.topic());
    rig.kafka.each_since(&scene.topic(), &ends, "read_committed", |message| {
        came.push(Received::from(message).header("id").unwrap().to_owned());
    });
    came.sort_unstable();
    let lost = scene.db.column(&format!("SELECT id FROM outbox WHERE number >= {first} ORDER BY id"));
    assert!(came == lost, "{} records came, and they are not the gap's {GAP} rows", came.len());
    // The next gap begins where a relay has stopped.
    scene.drain(&[]);
    usage
}
