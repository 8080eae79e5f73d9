//! A well-written polling relay, as a peer: it claims rows with `SKIP LOCKED`, sends them in one go,
//! and deletes them once Kafka has them. It runs as a process of its own, so that it can be measured.

use std::{process::Command, time::Duration};

use integration_tests::{Process, Scene};
use postgres::{Client, NoTls};
use rdkafka::{
    ClientConfig,
    message::{Header, OwnedHeaders},
    producer::{FutureProducer, FutureRecord},
};

use crate::{measure::Usage, peers::Watch, rig::Backlog};

pub const ROLE: &str = "poll";

pub fn serve(url: &str, brokers: &str, table: &str) -> ! {
    let mut client = Client::connect(url, NoTls).unwrap();
    let settings = [
        ("bootstrap.servers", brokers),
        ("enable.idempotence", "true"),
        ("linger.ms", "0"),
        ("socket.nagle.disable", "true"),
    ];
    let producer: FutureProducer =
        ClientConfig::from_iter(settings.map(|(name, value)| (name.into(), value.into()))).create().unwrap();
    let claim = format!(
        "DELETE FROM {table} WHERE ctid = ANY (ARRAY(SELECT ctid FROM {table} WHERE number > $1 ORDER BY number LIMIT 5000 FOR UPDATE SKIP LOCKED))
        RETURNING number, id::text, 'outbox.event.' || aggregatetype, aggregateid, payload::text"
    );
    let (claim, mut after) = (client.prepare(&claim).unwrap(), 0i64);
    loop {
        let mut transaction = client.transaction().unwrap();
        let mut rows = transaction.query(&claim, &[&after]).unwrap();
        rows.sort_by_key(|row| row.get::<_, i64>(0));
        let send = |row: &postgres::Row| {
            let headers =
                OwnedHeaders::new().insert(Header { key: "id", value: Some(row.get::<_, &str>(1)) });
            let record =
                FutureRecord::<str, str>::to(row.get(2)).key(row.get(3)).payload(row.get(4)).headers(headers);
            producer.send_result(record).map_err(|(error, _)| error).unwrap()
        };
        for delivery in rows.iter().map(send).collect::<Vec<_>>() {
            futures_executor::block_on(delivery).unwrap().unwrap();
        }
        transaction.commit().unwrap();
        // With one writer it may skip the index's dead entries, which is in its favour.
        after = rows.last().map_or(after, |row| row.get(0));
        if rows.len() < 5000 {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

pub fn spawn(scene: &Scene) -> Process {
    scene.db.run("ALTER TABLE outbox ADD number bigserial PRIMARY KEY");
    polling(scene, "outbox")
}

fn polling(scene: &Scene, table: &str) -> Process {
    Process::spawn(Command::new(std::env::current_exe().unwrap()).args([
        ROLE,
        &scene.url,
        &scene.brokers,
        table,
    ]))
}

/// It empties its table, so it gets a copy. That is unlogged, which keeps it out of the WAL that the
/// others read and is in its favour.
pub fn drains(backlog: &Backlog) -> Usage {
    let scene = &backlog.scene;
    scene.db.run("CREATE UNLOGGED TABLE polled AS SELECT row_number() OVER () AS number, * FROM outbox; ALTER TABLE polled ADD PRIMARY KEY (number); ANALYZE polled");
    let (watch, poller) = (Watch::new(scene), polling(scene, "polled"));
    let usage = watch.until(backlog.events, poller.pid());
    let peak_memory = poller.peak_memory().unwrap();
    poller.kill();
    assert_eq!(scene.kafka.count(&scene.topic()), backlog.events);
    scene.kafka.empty(&scene.topic());
    scene.db.run("DROP TABLE polled");
    Usage { peak_memory, ..usage }
}
