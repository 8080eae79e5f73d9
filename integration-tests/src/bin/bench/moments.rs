//! How long single things take: a start, a takeover, and the commands that only look.

use std::time::{Duration, Instant};

use integration_tests::{DEADLINE, Received, Scene};
use nix::sys::signal::Signal;

use crate::{
    latency::{Probe, consumer_at_end},
    measure::{cpu_time, heading, percentile, timed},
    rig::{EVENT, Rig, TABLE},
};

const INSERT: &str = "INSERT INTO outbox (aggregateid) VALUES ('1')";

pub fn run(rig: &Rig) {
    heading("What | Median (highest)");
    let scene = rig.scene(TABLE).begun();
    repeated("From a start to the first event", 5, || first_event(&scene));
    repeated("From the leader's SIGKILL to the standby's first event", 5, || {
        takeover(&scene, Signal::SIGKILL)
    });
    repeated("The same, for a leader that freezes", 1, || takeover(&scene, Signal::SIGSTOP));

    let relay = scene.relay(&[]);
    let before = cpu_time(relay.pid());
    std::thread::sleep(Duration::from_secs(10));
    println!("| Idle | {:.1}% of a core |", (cpu_time(relay.pid()) - before).as_secs_f64() * 10.0);
    // As for the other latencies, the broker is warmed up first.
    Probe::at(&scene, 2_000, Duration::from_secs(16), relay.pid());
    scene.db.run(&format!(
        "INSERT INTO outbox (aggregateid, payload) SELECT {EVENT} FROM generate_series(1, 300000) n"
    ));
    scene.caught_up();
    let after = Probe::at(&scene, 500, Duration::from_secs(2), relay.pid());
    println!(
        "| Latency at 500 events/s, in the 2 s after a burst of 300,000 | p50 {:.1} ms, p99 {:.1} ms |",
        after.p50, after.p99
    );
    relay.stop();

    let last = Received { partition: 0, ..rig.kafka.read(&scene.own_topic("checkpoint")).pop().unwrap() };
    let copies = vec![last; 50_000];
    (0..20).for_each(|_| rig.kafka.produce(&copies));
    repeated("From a start to the first event, after a million checkpoints", 3, || first_event(&scene));
    rig.kafka.delete_topic(&scene.own_topic("checkpoint"));

    let crowded = rig.scene(TABLE).begun();
    crowded.db.run("DO $$ BEGIN FOR n IN 1..10000 LOOP EXECUTE format('CREATE TABLE t%s (id int, total int)', n); COMMIT; END LOOP; END $$");
    for command in ["check", "status", "init"] {
        repeated(&format!("`walpost {command}`, among 10,000 tables"), 3, || {
            timed(&mut crowded.command(&[command])).0.wall
        });
    }
}

fn repeated(what: &str, times: usize, mut measure: impl FnMut() -> Duration) {
    let seconds: Vec<_> = (0..times).map(|_| measure().as_secs_f64()).collect();
    println!("| {what} | {:.2} s ({:.2} s) |", percentile(seconds.clone(), 0.5), percentile(seconds, 1.0));
}

fn first_event(scene: &Scene) -> Duration {
    let consumer = consumer_at_end(scene);
    scene.db.run(INSERT);
    let (start, relay) = (Instant::now(), scene.spawn(&["run"]));
    consumer.poll(DEADLINE).unwrap().unwrap();
    let taken = start.elapsed();
    relay.stop();
    taken
}

fn takeover(scene: &Scene, signal: Signal) -> Duration {
    let (leader, standby) = (scene.relay(&[]), scene.spawn(&["run"]).says("standing by"));
    let (consumer, start) = (consumer_at_end(scene), Instant::now());
    leader.signal(signal);
    scene.db.run(INSERT);
    consumer.poll(DEADLINE).unwrap().unwrap();
    let taken = start.elapsed();
    standby.stop();
    taken
}
