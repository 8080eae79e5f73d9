//! The time from an INSERT to a `read_committed` consumer, at steady rates.

use std::{
    thread,
    time::{Duration, Instant},
};

use integration_tests::{DEADLINE, Mode, Scene};
use postgres::{Client, NoTls};
use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
};

use crate::{
    measure::{cpu_time, heading, percentile},
    rig::{Rig, TABLE},
};

pub const RATES: [u32; 3] = [20, 500, 5_000];
pub const COLUMNS: &str = "Events/s | p50 | p99 | CPU (cores)";
pub const SPAN: Duration = Duration::from_secs(8);

pub fn run(rig: &Rig) {
    heading(&format!("Relay | {COLUMNS}"));
    Mode::BOTH.into_iter().for_each(|mode| of_walpost(rig, mode));
}

pub fn of_walpost(rig: &Rig, mode: Mode) {
    let scene = rig.scene(TABLE);
    let relay = scene.relay(&mode.flags());
    rows(&format!("walpost, {}", mode.flags()[1].replace('-', " ")), &scene, relay.pid(), &RATES);
    relay.stop();
}

/// Warms up the path for small batches, in the broker and in process `relay`, and then prints a row for each rate.
pub fn rows(name: &str, scene: &Scene, relay: u32, rates: &[u32]) {
    Probe::at(scene, 2_000, 2 * SPAN, relay);
    for &rate in rates {
        println!("| {name} | {rate} | {} |", Probe::at(scene, rate, SPAN, relay).cells());
    }
}

pub struct Probe {
    /// In milliseconds.
    pub p50: f64,
    pub p99: f64,
    pub cores: f64,
}

impl Probe {
    /// Inserts single events at `rate`, at random moments, while process `relay` carries them.
    pub fn at(scene: &Scene, rate: u32, span: Duration, relay: u32) -> Self {
        let events = (span.as_secs_f64() * f64::from(rate)) as usize;
        let consumer = consumer_at_end(scene);
        let mut client = Client::connect(&scene.url, NoTls).unwrap();
        let insert = client.prepare("INSERT INTO outbox (aggregateid, payload) VALUES ($1, jsonb_build_object('note', repeat('x', 280)))").unwrap();
        let (start, cpu) = (Instant::now(), cpu_time(relay));
        let latencies: Vec<f64> = thread::scope(|scope| {
            scope.spawn(|| {
                let (mut rng, mut due) = (fastrand::Rng::with_seed(rate.into()), start);
                for _ in 0..events {
                    due += Duration::from_secs_f64(rng.f64() * 2.0 / f64::from(rate));
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    client.execute(&insert, &[&start.elapsed().as_micros().to_string()]).unwrap();
                }
            });
            let latency = |_| {
                let message = consumer.poll(DEADLINE).expect("an event did not come").unwrap();
                let inserted: u128 =
                    str::from_utf8(message.key().unwrap()).unwrap().trim_matches('"').parse().unwrap();
                (start.elapsed().as_micros() - inserted) as f64 / 1e3
            };
            (0..events).map(latency).collect()
        });
        let cores = (cpu_time(relay) - cpu).as_secs_f64() / start.elapsed().as_secs_f64();
        Self { p50: percentile(latencies.clone(), 0.5), p99: percentile(latencies, 0.99), cores }
    }

    pub fn cells(&self) -> String {
        format!("{:.1} ms | {:.1} ms | {:.3}", self.p50, self.p99, self.cores)
    }
}

pub fn consumer_at_end(scene: &Scene) -> BaseConsumer {
    let (consumer, topic) = (scene.kafka.consumer("read_committed"), scene.topic());
    let mut assignment = TopicPartitionList::new();
    for partition in
        0..consumer.fetch_metadata(Some(&topic), DEADLINE).unwrap().topics()[0].partitions().len() as i32
    {
        let (_, end) = consumer.fetch_watermarks(&topic, partition, DEADLINE).unwrap();
        assignment.add_partition_offset(&topic, partition, Offset::Offset(end)).unwrap();
    }
    consumer.assign(&assignment).unwrap();
    assert!(consumer.poll(Duration::from_millis(700)).is_none());
    consumer
}
