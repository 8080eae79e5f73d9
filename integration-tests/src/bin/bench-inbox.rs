//! Times the table inbox against `COPY` of the same rows into the same table: `bench-inbox [RECORDS]`.

use std::{
    io::{Read, Write},
    time::Instant,
};

use integration_tests::*;

const COLUMNS: &str = r#"topic text, partition int, "offset" bigint, timestamp timestamptz, event_id uuid,
    key bytea, value bytea, headers jsonb"#;

fn main() {
    let records =
        std::env::args().nth(1).map_or(500_000, |count| count.parse().expect("usage: bench-inbox [RECORDS]"));
    let mut scene =
        Scene::on(Postgres::start_with(&["fsync = on", "shared_buffers = 512MB"]), Kafka::shared(), "");
    fill(&scene, records);
    println!(
        "{records} records of 300 bytes with random ids; rows a second, the inbox's start and exit included"
    );
    println!("table       repeats  inbox  COPY (text)  COPY (binary)  inbox / faster COPY");
    let cases = [("no index", ""), ("primary key", ", PRIMARY KEY (event_id)")];
    for ((table, key), (repeats, header)) in
        cases.into_iter().flat_map(|case| [(case, ("dropped", "id")), (case, ("kept", ""))])
    {
        // Without the header there is no event id, so the offset is the key.
        let key =
            if header.is_empty() { key.replace("event_id", r#"partition, "offset""#) } else { key.into() };
        scene.db.run(&format!("DROP SCHEMA IF EXISTS walpost CASCADE; DROP TABLE IF EXISTS inbox; CREATE TABLE inbox ({COLUMNS}{key})"));
        scene.configure(&format!(
            "[[inbox]]\ntopics = ['$NAME']\ngroup = 'bench'\ntable = 'inbox'\nid_header = '{header}'"
        ));
        let inbox = rate(&scene, records, || drop(scene.walpost(&["inbox", "--drain"]).exits(0)));
        let [text, binary] = ["text", "binary"].map(|format| copy(&scene, records, format));
        println!(
            "{table:11} {repeats:7} {inbox:6.0} {text:12.0} {binary:14.0} {:20.2}",
            inbox / text.max(binary)
        );
    }
}

fn fill(scene: &Scene, records: usize) {
    scene.kafka.create_topic(&scene.name, 3, &[]);
    let record = |_| {
        let id = format!("{:032x}", fastrand::u128(..));
        Received {
            topic: scene.name.clone(),
            partition: -1,
            key: Some(fastrand::u32(..100_000).to_string().into()),
            value: Some(std::iter::repeat_with(|| fastrand::alphanumeric() as u8).take(300).collect()),
            headers: vec![("id".into(), Some(id.into())), ("type".into(), Some(b"OrderPlaced".into()))],
            ..Received::default()
        }
    };
    for start in (0..records).step_by(50_000) {
        scene.kafka.produce(&(start..records.min(start + 50_000)).map(record).collect::<Vec<_>>());
    }
}

/// Reads the table's rows into memory, and times one `COPY` of them.
fn copy(scene: &Scene, records: usize, format: &str) -> f64 {
    let (mut client, mut rows) =
        (postgres::Client::connect(&scene.url, postgres::NoTls).unwrap(), Vec::new());
    client
        .copy_out(&format!("COPY inbox TO STDOUT (FORMAT {format})"))
        .unwrap()
        .read_to_end(&mut rows)
        .unwrap();
    rate(scene, records, || {
        let mut writer = client.copy_in(&format!("COPY inbox FROM STDIN (FORMAT {format})")).unwrap();
        rows.chunks(256 << 10).for_each(|block| writer.write_all(block).unwrap());
        writer.finish().unwrap();
    })
}

fn rate(scene: &Scene, records: usize, load: impl FnOnce()) -> f64 {
    scene.db.run("TRUNCATE inbox");
    scene.db.run("CHECKPOINT");
    let start = Instant::now();
    load();
    let rate = records as f64 / start.elapsed().as_secs_f64();
    assert_eq!(scene.db.number("SELECT count(*) FROM inbox"), records as i64);
    rate
}
