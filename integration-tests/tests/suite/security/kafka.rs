//! Kafka's TLS, mTLS, PLAIN and SCRAM, and the four compressions.

use std::fs;

use integration_tests::*;

use super::{
    assert_delivered,
    broker::{BROKER, Broker, sasl},
    pki::with_pki,
    refused, rotate,
};

fn tls(ca: &str, more: &str) -> String {
    format!("[kafka.properties]\nsecurity.protocol = 'SSL'\nssl.ca.location = '$PKI/{ca}.crt'\n{more}")
}

fn mtls(name: &str) -> String {
    tls("ca", &format!("ssl.certificate.location = '$PKI/{name}.crt'\nssl.key.location = '$PKI/{name}.key'"))
}

#[test]
fn each_login_delivers() {
    let broker = Broker::shared();
    let mut scene = broker.scene(broker.tls, &tls("ca", "")).begun();
    let inline = "ssl.certificate.pem = '${file:$PKI/relay.crt}'\n\
        ssl.key = { pem = '${file:$PKI/locked.key}', password = 'sesame' }";
    for (port, config) in [
        (broker.tls, tls("ca", "")),
        (broker.mtls, mtls("relay")),
        (broker.mtls, tls("ca", inline)),
        (broker.sasl, sasl("PLAIN", "relay", "right")),
        (broker.sasl, sasl("SCRAM-SHA-256", "relay", "right")),
        (broker.sasl, sasl("SCRAM-SHA-512", "relay", "right")),
    ] {
        scene.configure(&with_pki(&config));
        scene.insert(1);
        scene.drain(&["--kafka", &format!("127.0.0.1:{port}")]);
    }
    assert_delivered(&scene);
}

#[test]
fn a_wrong_credential_or_certificate_is_refused_with_its_remedy() {
    let broker = Broker::shared();
    let mut scene = broker.scene(broker.tls, "");
    let at = |port| format!("127.0.0.1:{port}");
    for (brokers, config, complaint) in [
        (at(broker.tls), tls("other-ca", ""), "name the brokers' CA"),
        (at(broker.tls), "kafka.properties.security.protocol = 'SSL'".into(), "name the brokers' CA"),
        (format!("localhost:{}", broker.tls), tls("ca", "broker.address.family = 'v4'"), "certificates list"),
        (at(broker.tls), tls("missing", ""), "ssl.ca.location failed"),
        (at(broker.mtls), tls("ca", ""), "give a certificate that the brokers trust"),
        (at(broker.mtls), mtls("stranger"), "give a certificate that the brokers trust"),
        (at(broker.sasl), sasl("PLAIN", "relay", "hunter2"), "Invalid username or password"),
        (at(broker.sasl), sasl("SCRAM-SHA-256", "relay", "hunter2"), "invalid credentials"),
        (at(broker.sasl), sasl("SCRAM-SHA-512", "nobody", "hunter2"), "invalid credentials"),
        (
            at(broker.gated),
            sasl("PLAIN", "relay", "hunter2").replace("SASL_SSL'\n", "SASL_PLAINTEXT'\n#"),
            "mechanisms: OAUTHBEARER",
        ),
        (at(broker.tls), sasl("PLAIN", "relay", "hunter2"), "check sasl.mechanism"),
        (at(broker.sasl), "kafka.properties.sasl.password = 'hunter2'".into(), "sasl.password has no effect"),
        (at(broker.tls), tls("ca", "").replace("'SSL'", "'PLAINTEXT'"), "ssl.ca.location has no effect"),
        (at(broker.sasl), "kafka.properties.security.protocol = 'SASL_SSL'".into(), "no Kerberos"),
    ] {
        scene.configure(&with_pki(&config));
        refused(scene.walpost(&["run", "--kafka", &brokers]), complaint);
    }
}

/// A broker hangs up on these, as one that is shutting down does.
#[test]
fn the_wrong_protocol_for_a_listener_is_named_and_tried_again() {
    let broker = Broker::shared();
    let scenes = [broker.scene(broker.tls, ""), broker.scene(broker.sasl, &tls("ca", ""))];
    for relay in scenes.each_ref().map(|scene| scene.spawn(&["run"])) {
        relay.says("security.protocol; trying again").stop();
    }
}

#[test]
fn a_broker_restart_is_survived_and_a_rotated_password_is_picked_up() {
    let broker = BROKER.write().unwrap();
    let password = scratch("password");
    rotate(&password, "right");
    let scenes = [
        broker.scene(broker.mtls, &mtls("relay")),
        broker.scene(broker.sasl, &sasl("SCRAM-SHA-512", "relay", "right")),
        broker.scene(broker.sasl, &sasl("PLAIN", "rotated", &format!("${{file:{}}}", password.display()))),
    ];
    let relays = scenes.each_ref().map(|scene| scene.relay(&[]));
    for scene in &scenes {
        scene.insert(2);
        scene.caught_up();
    }

    broker.kafka.kill(0);
    broker.edit(r#"user_rotated="right""#, r#"user_rotated="fresh""#);
    rotate(&password, "fresh");
    scenes.iter().for_each(|scene| scene.insert(2));
    broker.kafka.start(0);
    broker.kafka.topics();
    drop(broker);

    for (scene, relay) in scenes.iter().zip(relays) {
        scene.caught_up();
        relay.stop();
        assert_delivered(scene);
    }
}

#[test]
fn a_standby_reads_its_password_when_it_takes_over() {
    let (broker, password) = (Broker::shared(), scratch("password"));
    let config = sasl("PLAIN", "relay", &format!("${{file:{}}}", password.display()));
    let scene = broker.scene(broker.sasl, &config);
    rotate(&password, "right");
    let leader = scene.relay(&[]);
    rotate(&password, "hunter2");
    let standby = scene.spawn(&["run"]).says("standing by");
    rotate(&password, "right");
    leader.stop();
    standby.says("relaying from slot").stop();
}

#[test]
fn each_compression_reaches_the_brokers_disk() {
    let mut scene = Scene::new(OUTBOX).begun();
    for (number, codec) in (1..).zip(["gzip", "snappy", "lz4", "zstd"]) {
        let topic = format!("{}.{codec}", scene.topic());
        scene.kafka.create_topic(&topic, 1, &[]);
        scene.configure(&format!(
            "kafka.properties.compression.type = '{codec}'\n[[outbox]]\ntopic = '{topic}'"
        ));
        scene.db.run("INSERT INTO outbox (payload) VALUES (repeat('ab', 5000))");
        scene.drain(&[]);
        let values: Vec<_> =
            scene.kafka.read_settled(&topic).into_iter().map(|record| record.value).collect();
        assert_eq!(values, [Some("ab".repeat(5000).into())]);
        let log = fs::read(scene.kafka.dir.join(format!("0/data/{topic}-0/{:020}.log", 0))).unwrap();
        assert_eq!(log[22] & 7, number, "the codec in the attributes of {topic}'s first batch");
    }
}
