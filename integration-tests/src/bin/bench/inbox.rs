//! Times the table inbox against `COPY` of the same rows into the same table.

use std::{
    io::{Read, Write},
    time::Instant,
};

use integration_tests::*;

use crate::{
    measure::{grouped, heading, percentile, rounds},
    rig::Rig,
};

const COLUMNS: &str = r#"topic text, partition int, "offset" bigint, timestamp timestamptz, event_id uuid,
    key bytea, value bytea, headers jsonb"#;

const RECORDS: usize = 400_000;

pub fn run(rig: &Rig) {
    let mut scene =
        Scene::on(Postgres::start_with(&["fsync = on", "shared_buffers = 512MB"]), rig.kafka.clone(), "");
    fill(&scene);
    heading("Table | Repeats | Inbox | `COPY` | `COPY`, binary | Inbox to each");
    let cases = [("No index", ""), ("Primary key", ", PRIMARY KEY (event_id)")];
    for ((table, key), (repeats, header)) in
        cases.into_iter().flat_map(|case| [(case, ("Dropped", "id")), (case, ("Kept", ""))])
    {
        // Without the header there is no event id, so the offset is the key.
        let key =
            if header.is_empty() { key.replace("event_id", r#"partition, "offset""#) } else { key.into() };
        scene.db.run(&format!("DROP TABLE IF EXISTS inbox; CREATE TABLE inbox ({COLUMNS}{key})"));
        scene.configure(&format!(
            "[[inbox]]\ntopics = ['$NAME']\ngroup = 'bench'\ntable = 'inbox'\nid_header = '{header}'"
        ));
        let round = |_| {
            scene.db.run("DROP SCHEMA IF EXISTS walpost CASCADE");
            let inbox = rate(&scene, || drop(scene.walpost(&["inbox", "--drain"]).exits(0)));
            [inbox, copy(&scene, "text"), copy(&scene, "binary")]
        };
        let rounds: Vec<_> = (0..rounds()).map(round).collect();
        let rates @ [inbox, text, binary] =
            [0, 1, 2].map(|at| percentile(rounds.iter().map(|round| round[at]), 0.5));
        println!(
            "| {table} | {repeats} | {} | {:.2}, {:.2} |",
            rates.map(grouped).join(" | "),
            inbox / text,
            inbox / binary
        );
    }
}

fn fill(scene: &Scene) {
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
    for start in (0..RECORDS).step_by(50_000) {
        scene.kafka.produce(&(start..RECORDS.min(start + 50_000)).map(record).collect::<Vec<_>>());
    }
}

/// Reads the table's rows into memory, and times one `COPY` of them.
fn copy(scene: &Scene, format: &str) -> f64 {
    let (mut client, mut rows) =
        (postgres::Client::connect(&scene.url, postgres::NoTls).unwrap(), Vec::new());
    client
        .copy_out(&format!("COPY inbox TO STDOUT (FORMAT {format})"))
        .unwrap()
        .read_to_end(&mut rows)
        .unwrap();
    rate(scene, || {
        let mut writer = client.copy_in(&format!("COPY inbox FROM STDIN (FORMAT {format})")).unwrap();
        rows.chunks(256 << 10).for_each(|block| writer.write_all(block).unwrap());
        writer.finish().unwrap();
    })
}

fn rate(scene: &Scene, load: impl FnOnce()) -> f64 {
    scene.db.run("TRUNCATE inbox");
    scene.db.run("CHECKPOINT");
    let start = Instant::now();
    load();
    let rate = RECORDS as f64 / start.elapsed().as_secs_f64();
    assert_eq!(scene.db.number("SELECT count(*) FROM inbox"), RECORDS as i64);
    rate
}
