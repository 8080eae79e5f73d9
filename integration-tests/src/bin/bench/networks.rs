//! The drain over other links than plain loopback. `pg_recvlogical` reads eagerly, so it shows
//! whether reading in bursts ever hurts.

use std::{fs, process::Command, time::Duration};

use integration_tests::{Kafka, Postgres, Proxy, scratch};

use crate::{
    features::DOCUMENT,
    measure::{Runs, grouped, heading},
    rig::{Backlog, Rig, TABLE},
};

const EVENTS: u64 = 200_000;

pub fn run(plain: &Rig) {
    heading(&format!("Link | {} | `pg_recvlogical`, events/s", Runs::COLUMNS));
    let mut local = plain.backlog(TABLE, EVENTS, 10, DOCUMENT);
    row("Loopback", &local);
    let (socket, port) = (plain.postgres.dir.display(), plain.postgres.port);
    local.scene.url = format!("host={socket} port={port} user=postgres dbname={}", local.scene.name);
    row("A Unix socket to PostgreSQL", &local);

    let (key, certificate) = (scratch("key"), scratch("certificate"));
    let mut openssl = Command::new("openssl");
    openssl.args([
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=localhost",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]);
    assert!(
        openssl.arg("-keyout").arg(&key).arg("-out").arg(&certificate).output().unwrap().status.success()
    );
    let both = scratch("pem");
    fs::write(&both, [fs::read(&key).unwrap(), fs::read(&certificate).unwrap()].concat()).unwrap();

    let postgres = Postgres::init(
        None,
        &["autovacuum = off", "ssl = on", "ssl_cert_file = '../password'", "ssl_key_file = '../password'"],
    );
    // This file already has the owner that PostgreSQL demands of a key.
    fs::write(postgres.dir.join("password"), fs::read(&both).unwrap()).unwrap();
    assert!(Command::new("chmod").arg("600").arg(postgres.dir.join("password")).status().unwrap().success());
    let keystore = format!("ssl.keystore.location={}", both.display());
    let protocols = "listener.security.protocol.map=PLAIN:PLAINTEXT,PROXIED:SSL,CONTROLLER:PLAINTEXT";
    let rig = Rig {
        postgres: postgres.started(),
        kafka: Kafka::start_with(1, true, &[protocols, "ssl.keystore.type=PEM", &keystore]),
    };

    let to_postgres = Proxy::to(rig.postgres.port);
    let mut far = rig.backlog(TABLE, EVENTS, 10, DOCUMENT);
    far.scene.url = rig.postgres.url_at(&[to_postgres.port], &far.scene.name) + "?sslmode=require";
    far.scene.configure(&format!(
        "kafka.properties = {{ security.protocol = 'SSL', ssl.ca.location = '{}' }}",
        certificate.display()
    ));
    (0..3).for_each(|_warm_up| _ = far.relay(&[]));
    for (name, round_trip) in [
        ("TLS to both servers, through proxies", 0),
        ("The same with 2 ms of round trip", 2),
        ("The same with 20 ms", 20),
    ] {
        [&to_postgres, &rig.kafka.proxies[0]]
            .into_iter()
            .for_each(|proxy| proxy.delay(Duration::from_millis(round_trip) / 2));
        row(name, &far);
    }
}

fn row(name: &str, backlog: &Backlog) {
    let (relay, eager) =
        (Runs::of(EVENTS, || backlog.relay(&[])), Runs::of(EVENTS, || backlog.recvlogical()));
    println!("| {name} | {} | {} |", relay.cells(), grouped(eager.rate(0.5)));
}
