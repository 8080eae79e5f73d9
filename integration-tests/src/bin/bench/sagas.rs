//! Times the coordinator on three-step sagas, before and after a million have ended.
//! The participant is a thread that says yes to each command.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use integration_tests::*;
use rdkafka::{
    ClientConfig, Message,
    consumer::{BaseConsumer, Consumer},
    producer::{BaseRecord, DefaultProducerContext, ThreadedProducer},
};
use serde_json::Value;

use crate::{
    measure::{grouped, heading, percentile, rounds},
    rig::Rig,
};

/// They are started at once.
const SAGAS: u32 = 10_000;

pub fn run(rig: &Rig) {
    let steps = ["a", "b", "c"]
        .map(|name| format!("[[saga.step]]\nname = '{name}'\ntopic = 'steps'\ncompensation = 'steps'\n"));
    let scene = Scene::on(Postgres::start_with(&["fsync = on"]), rig.kafka.clone(), "");
    let scene = scene.with_config(&format!("[[saga]]\nname = 'trip'\n{}", steps.concat()));
    let _coordinator = scene.spawn(&["saga"]).says("assigned").says("relaying from slot");
    let (client, stop) = (scene.kafka.client(), Arc::new(AtomicBool::new(false)));
    let participant = std::thread::spawn({
        let stop = stop.clone();
        move || agree(client, &stop)
    });

    round(&scene);
    heading("Finished sagas in the tables | Sagas/s (lowest-highest)");
    row("Few", &scene);
    // Copies of real rows, under ids that come before theirs as older ones would.
    scene.db.run(
        "INSERT INTO walpost.saga_ended
        SELECT lpad(to_hex(n), 32, '0')::uuid, name, definition, status, step, input, results, log, started_at, moved_at
        FROM (TABLE walpost.saga_ended LIMIT 1) AS one, generate_series(1, 1000000) AS n",
    );
    scene.db.run("VACUUM ANALYZE walpost.saga_ended");
    scene.db.run("CHECKPOINT");
    let read =
        format!("SELECT confirmed_flush_lsn - '0/0' >= {} FROM pg_replication_slots", scene.db.wal_end());
    eventually("the relay is past that WAL", || scene.db.holds(&read));
    row("A million", &scene);
    assert!(scene.db.holds("SELECT bool_and(status = 'done') FROM walpost.saga_status"));
    stop.store(true, Ordering::Relaxed);
    participant.join().unwrap();
}

fn row(name: &str, scene: &Scene) {
    let rates: Vec<_> = (0..rounds()).map(|_| round(scene)).collect();
    let [low, median, high] = [0.0, 0.5, 1.0].map(|share| grouped(percentile(rates.clone(), share)));
    println!("| {name} | {median} ({low}-{high}) |");
}

fn round(scene: &Scene) -> f64 {
    let start = Instant::now();
    scene.db.run(&format!("SELECT count(walpost.start_saga('trip', jsonb_build_object('trip', n))) FROM generate_series(1, {SAGAS}) AS n"));
    eventually("the sagas have ended", || {
        scene.db.holds("SELECT (SELECT id FROM walpost.saga_open ORDER BY id DESC LIMIT 1) IS NULL")
    });
    f64::from(SAGAS) / start.elapsed().as_secs_f64()
}

fn agree(mut client: ClientConfig, stop: &AtomicBool) {
    let producer: ThreadedProducer<DefaultProducerContext> = client.create().unwrap();
    client
        .set("group.id", "participant")
        .set("auto.offset.reset", "earliest")
        .set("fetch.queue.backoff.ms", "5");
    let consumer: BaseConsumer = client.create().unwrap();
    consumer.subscribe(&["steps"]).unwrap();
    while !stop.load(Ordering::Relaxed) {
        let Some(Ok(message)) = consumer.poll(Duration::from_millis(100)) else { continue };
        // A reply repeats the command's fields, and those that it does not need are ignored.
        let mut reply: Value = serde_json::from_slice(message.payload().unwrap()).unwrap();
        (reply["outcome"], reply["data"]) = ("done".into(), message.offset().into());
        let (topic, key, value) =
            (reply["reply_to"].as_str().unwrap(), reply["saga"].as_str().unwrap(), reply.to_string());
        while producer.send(BaseRecord::to(topic).key(key).payload(&value)).is_err() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
