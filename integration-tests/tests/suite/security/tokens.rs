//! OAUTHBEARER, with tokens from a file and from an identity provider.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use integration_tests::*;

use super::{
    assert_delivered,
    broker::{Broker, jwt, now},
    pki::{base64, with_pki},
    refused, rotate,
};

/// In seconds.
pub const TOKEN_LIFE: u64 = 8;
const CREATE_TOPICS: &str = "[kafka]\ncreate_topics = {}\n";

/// Relays until the first tokens have expired, and then an event for a new topic, which takes every
/// kind of client: the reader looks it up, the admin client creates it, and both producers write.
pub fn outlive_a_token(scene: &Scene, mut run: Command, mut meanwhile: impl FnMut()) -> Finished {
    meanwhile();
    let mut relay = Process::spawn(run.args(Mode::AtLeastOnce.flags()));
    let mut expiry = None;
    eventually("the first tokens have expired", || {
        meanwhile();
        if relay.log().contains("relaying from slot") {
            expiry.get_or_insert(now() + TOKEN_LIFE);
            scene.insert(1);
        }
        thread::sleep(Duration::from_millis(200));
        assert!(relay.is_running());
        expiry.is_some_and(|expiry| now() > expiry)
    });
    scene.db.run("INSERT INTO outbox (aggregatetype) VALUES (current_database() || '.late')");
    let end = scene.db.wal_end();
    eventually("the slot has caught up", || {
        meanwhile();
        scene.confirmed() >= Some(end)
    });
    let stopped = relay.stop().saying(&format!("created topic {}.late", scene.topic()));
    assert!(!stopped.stderr.contains("cannot "), "{}", stopped.stderr);
    let mut ids = scene.ids();
    ids.sort();
    ids.dedup();
    assert_eq!(ids, Vec::from_iter(1..scene.db.number("SELECT max(id) FROM outbox")));
    assert_eq!(scene.kafka.read(&format!("{}.late", scene.topic())).len(), 1);
    stopped
}

#[test]
fn every_client_follows_a_token_file() {
    let (broker, file) = (Broker::shared(), scratch("token"));
    let config = format!("{CREATE_TOPICS}token.file = {file:?}\nproperties.ssl.ca.location = '$PKI/ca.crt'");
    let scene = broker.scene(broker.sasl, &config);
    outlive_a_token(&scene, scene.command(&["run"]), || rotate(&file, &jwt(now() + TOKEN_LIFE)));
}

#[test]
fn a_bad_token_or_source_is_refused() {
    let (broker, file) = (Broker::shared(), scratch("token"));
    let from_file = format!("[kafka]\ntoken.file = {file:?}\nproperties.ssl.ca.location = '$PKI/ca.crt'\n");
    let mut scene = broker.scene(broker.sasl, &from_file);
    refused(scene.walpost(&["run"]), "cannot read a token from");
    for (token, complaint) in [
        (jwt(now() - 60), "invalid_token"),
        ("hunter2".into(), "cannot log in to Kafka"),
        ("Bearer hunter2".into(), "it has spaces"),
        ("hunter2".repeat(10_000), "larger than 64 KiB"),
    ] {
        rotate(&file, &token);
        refused(scene.walpost(&["run"]), complaint);
    }
    for (config, complaint) in [
        (from_file + "properties.sasl.mechanism = 'PLAIN'", "does not go with"),
        (
            "[kafka.properties]\nsecurity.protocol = 'SASL_SSL'\nsasl.mechanism = 'OAUTHBEARER'".into(),
            "no source",
        ),
    ] {
        scene.configure(&with_pki(&config));
        refused(scene.walpost(&["run"]), complaint);
    }
}

/// librdkafka gives it the same code as a refusal.
#[test]
fn a_connection_that_breaks_while_logging_in_is_tried_again() {
    let (broker, file) = (Broker::shared(), scratch("token"));
    rotate(&file, &jwt(now() + 600));
    let config = format!("[kafka]\ntoken.file = {file:?}\nproperties.security.protocol = 'SASL_PLAINTEXT'");
    let proxies = [&b"OAUTHBEARER"[..], b"auth=Bearer"].map(|step| {
        let proxy = Proxy::to(broker.gated);
        proxy.tap(move |_, piece| match piece.windows(step.len()).any(|part| part == step) {
            true => Flow::Delay,
            false => Flow::Pass,
        });
        proxy
    });
    let scenes = proxies.each_ref().map(|proxy| broker.scene(proxy.port, &config));
    for relay in scenes.each_ref().map(|scene| scene.spawn(&["run"])) {
        relay.says("bootstrap: SASL ").says("trying again").stop();
    }
}

/// A token endpoint for the client `relay` with the secret `right`. It hangs up while `down` is set.
fn identity_provider(down: Arc<AtomicBool>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/token", listener.local_addr().unwrap());
    let known = format!("Authorization: Basic {}", base64("relay:right"));
    thread::spawn(move || {
        for mut socket in listener.incoming().flatten().filter(|_| !down.load(Ordering::Relaxed)) {
            let mut request = BufReader::new(&socket);
            let head: Vec<_> =
                (&mut request).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
            request.read_exact(&mut vec![0; length.unwrap_or(0)]).ok();
            let (status, body) = match head.contains(&known) {
                true => ("200 OK", format!(r#"{{"access_token":"{}"}}"#, jwt(now() + 600))),
                false => ("401 Unauthorized", r#"{"error":"invalid_client"}"#.into()),
            };
            write!(socket, "HTTP/1.0 {status}\r\nContent-Type: application/json\r\n\r\n{body}").ok();
        }
    });
    url
}

#[test]
fn an_identity_providers_outage_is_waited_for_and_its_refusal_is_not() {
    let (broker, down) = (Broker::shared(), Arc::new(AtomicBool::new(true)));
    let url = identity_provider(down.clone());
    let config = |secret| {
        with_pki(&format!(
            "[kafka.properties]\nsecurity.protocol = 'SASL_SSL'\nssl.ca.location = '$PKI/ca.crt'\n\
             sasl.mechanism = 'OAUTHBEARER'\n\
             sasl.oauthbearer = {{ method = 'oidc', token.endpoint.url = '{url}', client.id = 'relay', client.secret = '{secret}' }}"
        ))
    };
    let mut scene = broker.scene(broker.sasl, &config("right"));
    let relay = scene.spawn(&["run"]).says("Failed to acquire").says("trying again");
    down.store(false, Ordering::Relaxed);
    let relay = relay.says("relaying from slot");
    scene.insert(2);
    scene.caught_up();
    relay.stop();
    assert_delivered(&scene);

    scene.configure(&config("hunter2"));
    refused(scene.walpost(&["run"]), "invalid_client");
}
