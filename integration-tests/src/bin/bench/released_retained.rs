//! Backfill, verify and clean-up against the released binary, in turns on the same servers.

use integration_tests::{Process, Scene};

use crate::{
    builds::Build,
    measure::{Runs, Usage, turns},
    released::print_pairs,
    retained::{filled, time_backfill, time_verify},
    rig::{EVENT, Rig, TABLE},
};

const BUILDS: [Build; 2] = [Build::Released, Build::This];
const ROWS: u64 = 500_000;
const CLEANED_ROWS: u64 = 200_000;

pub fn run(rig: &Rig) {
    Build::demand_released();
    let [mut backfills, mut verifies, mut clean_ups] =
        [ROWS, ROWS, CLEANED_ROWS].map(|events| BUILDS.map(|_| Runs { events, usages: Vec::new() }));
    let scene = filled(rig, ROWS);
    for (round, at) in turns(BUILDS.len()) {
        let (backfill, verify) =
            backfill_and_verify(&scene, BUILDS[at], &format!("{}_{round}_{at}", scene.name));
        backfills[at].usages.push(backfill);
        verifies[at].usages.push(verify);
    }
    scene.db.run("DROP TABLE outbox");
    for (_, at) in turns(BUILDS.len()) {
        clean_ups[at].usages.push(drain_and_delete(rig, BUILDS[at]));
    }
    let names = BUILDS.map(|build| build.name().to_owned());
    print_pairs("Backfill", &names, &backfills);
    print_pairs("Verify", &names, &verifies);
    print_pairs("A drain that deletes its rows", &names, &clean_ups);
}

/// Each run is a relay of its own, which leaves the table as it was and the topic empty.
fn backfill_and_verify(scene: &Scene, build: Build, slot: &str) -> (Usage, Usage) {
    let command = |arguments: &[&str]| build.command(scene, &[arguments, &["--slot", slot]].concat());
    let usages = (time_backfill(command), time_verify(command, ROWS));
    Process::spawn(&mut command(&["teardown", "--yes"])).wait().exits(0);
    scene.kafka.empty(&scene.topic());
    usages
}

/// Each run has a backlog of its own, since it uses up the rows.
fn drain_and_delete(rig: &Rig, build: Build) -> Usage {
    let mut backlog =
        rig.backlog(&format!("{TABLE}; ALTER TABLE outbox ADD PRIMARY KEY (id)"), CLEANED_ROWS, 100, EVENT);
    backlog.scene.configure("[[outbox]]\nafter_delivery = 'delete'");
    let scene = &backlog.scene;
    let usage = backlog.drain_by(build.command(scene, &["run", "--drain"]), |_| scene.topic(), CLEANED_ROWS);
    assert_eq!(scene.db.number("SELECT count(*) FROM outbox"), 0);
    usage
}
