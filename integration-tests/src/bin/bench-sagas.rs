//! Times the coordinator on three-step sagas, before and after a million have ended:
//! `bench-sagas [SAGAS]`. The participant is a thread that says yes to each command.

use std::time::{Duration, Instant};

use integration_tests::*;
use rdkafka::{
    ClientConfig, Message,
    consumer::{BaseConsumer, Consumer},
    producer::{BaseRecord, DefaultProducerContext, ThreadedProducer},
};
use serde_json::Value;

fn main() {
    let sagas =
        std::env::args().nth(1).map_or(30_000, |count| count.parse().expect("usage: bench-sagas [SAGAS]"));
    let steps = ["a", "b", "c"]
        .map(|name| format!("[[saga.step]]\nname = '{name}'\ntopic = 'steps'\ncompensation = 'steps'\n"));
    let scene = Scene::on(Postgres::start_with(&["fsync = on"]), Kafka::shared(), "");
    let scene = scene.with_config(&format!("[[saga]]\nname = 'trip'\n{}", steps.concat()));
    let _coordinator = scene.spawn(&["saga"]).says("assigned").says("relaying from slot");
    let client = scene.kafka.client();
    std::thread::spawn(move || agree(client));

    round(&scene, sagas);
    println!("sagas a second, in rounds of {sagas} that are started at once, after one to warm up");
    println!("at first:                   {:.0?}", [(); 3].map(|()| round(&scene, sagas)));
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
    println!("with a million more ended:  {:.0?}", [(); 3].map(|()| round(&scene, sagas)));
    assert!(scene.db.holds("SELECT bool_and(status = 'done') FROM walpost.saga_status"));
}

fn round(scene: &Scene, sagas: u32) -> f64 {
    let start = Instant::now();
    scene.db.run(&format!("SELECT count(walpost.start_saga('trip', jsonb_build_object('trip', n))) FROM generate_series(1, {sagas}) AS n"));
    eventually("the sagas have ended", || {
        scene.db.holds("SELECT (SELECT id FROM walpost.saga_open ORDER BY id DESC LIMIT 1) IS NULL")
    });
    f64::from(sagas) / start.elapsed().as_secs_f64()
}

fn agree(mut client: ClientConfig) {
    let producer: ThreadedProducer<DefaultProducerContext> = client.create().unwrap();
    client
        .set("group.id", "participant")
        .set("auto.offset.reset", "earliest")
        .set("fetch.queue.backoff.ms", "5");
    let consumer: BaseConsumer = client.create().unwrap();
    consumer.subscribe(&["steps"]).unwrap();
    for message in consumer.iter().flatten() {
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
