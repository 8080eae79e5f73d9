//! `check`, `status`, `preview`, and what `--http` serves.

use std::{fs, process::Command, time::Duration};

use integration_tests::*;
use nix::sys::signal::Signal;

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Runs a program that is installed first if need be.
fn tool(program: &str, package: &str) -> Command {
    assert!(stack("need").args([program, package]).status().unwrap().success());
    Command::new(program)
}

#[test]
fn check_passes_a_good_set_up_and_changes_nothing() {
    let scene = Scene::new(OUTBOX);
    scene.kafka.create_topic(&scene.topic(), 1, &[("cleanup.policy", "compact")]);
    scene.insert(2);
    scene.walpost(&["check"]).exits(1).saying("already holds 2 rows");
    let scene = scene.with_config("[[outbox]]\nbackfill = 'all'");
    let checked = scene
        .walpost(&["check"])
        .exits(0)
        .saying("2 sample rows")
        .saying("may be written")
        .saying("a relay could start");
    checked.saying("replication factor is 1").saying("is compacted").saying("max_slot_wal_keep_size");
    assert!(scene.confirmed().is_none() && scene.db.holds("SELECT count(*) = 0 FROM pg_publication"));
    assert!(
        !scene.kafka.topics().contains(&scene.own_topic("checkpoint"))
            && scene.kafka.offsets_used(&scene.topic()) == 0
    );

    let relay = scene.relay(&[]);
    scene.walpost(&["check"]).exits(0).saying("a relay is at work");
    assert!(!relay.stop().stderr.contains("trying again"));
    scene.drop_slot();
    scene.walpost(&["check"]).exits(1).saying("slot is gone");
}

#[test]
fn check_reports_every_mistake_in_one_go() {
    let postgres = Postgres::start_with(&["wal_level = replica", "max_replication_slots = 0"]);
    let scene = Scene::on(
        postgres,
        Kafka::shared(),
        &format!("{OUTBOX}; CREATE ROLE rds_replication; CREATE ROLE relay LOGIN PASSWORD 'p'"),
    );
    let scene = scene.with_config("[[outbox]]\nkey = '{aggregate_id}'");
    let (url, nowhere) = (
        format!("postgres://relay:p@127.0.0.1:{}/{}", scene.postgres.port, scene.name),
        format!("127.0.0.1:{}", free_port()),
    );
    let report = scene.walpost(&["check", "--json", "--postgres", &url, "--kafka", &nowhere]).exits(1).json();
    let errors = report["findings"].as_array().unwrap().iter().filter(|finding| finding["level"] == "error");
    let remedies: Vec<_> = errors.map(|finding| finding["help"].as_str().unwrap()).collect();
    let expected = [
        "rds.logical_replication",
        "GRANT rds_replication TO",
        "aggregateid",
        "max_replication_slots",
        "addresses in --kafka",
    ];
    assert!(
        remedies.len() == expected.len()
            && remedies.iter().zip(expected).all(|(remedy, part)| remedy.contains(part)),
        "{remedies:#?}"
    );
}

#[test]
fn check_tries_sample_rows_against_their_topics() {
    let scene = Scene::new(OUTBOX).with_config("[[outbox]]\nbackfill = 'none'");
    scene.kafka.create_topic(&scene.topic(), 1, &[("max.message.bytes", "1000")]);
    scene.db.run("INSERT INTO outbox (aggregatetype, payload) VALUES (DEFAULT, repeat('x', 2000)), ('a b', ''), ('absent', '')");
    scene
        .walpost(&["check"])
        .exits(1)
        .saying("event id=2")
        .saying("raise its max.message.bytes")
        .saying("topic outbox.event.absent does not exist");
}

#[test]
fn a_pooler_in_between_is_named() {
    let scene = Scene::new(OUTBOX);
    let (port, config) = (free_port(), scratch("pgbouncer"));
    let server = format!(
        "host=127.0.0.1 port={} user=postgres password={}",
        scene.postgres.port, scene.postgres.password
    );
    let user = if nix::unistd::geteuid().is_root() { "user = nobody" } else { "" };
    fs::write(&config, format!("[databases]\n* = {server}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n{user}")).unwrap();
    let _pooler = Process::spawn(tool("/usr/sbin/pgbouncer", "pgbouncer").arg(config)).says("process up");
    let url = scene.postgres.url_at(&[port], &scene.name);
    let checked = scene.walpost(&["check", "--postgres", &url]);
    checked.saying("a pooler or a proxy stands in between").saying("connect to PostgreSQL directly");
    assert!(!scene.walpost(&["check"]).exits(0).stdout.contains("pooler"));
}

#[test]
fn status_shows_the_leader_the_lag_and_the_dead_letters() {
    let scene = Scene::new(OUTBOX).with_config("[[outbox]]\non_bad_event = 'dead-letter'");
    scene.walpost(&["status"]).exits(0).saying("this relay has no slot");
    let relay = scene.relay(&[]);
    scene.db.run("INSERT INTO outbox (aggregatetype) VALUES (NULL)");
    scene.caught_up();
    scene
        .walpost(&["status"])
        .exits(0)
        .saying(&format!("process {} on", relay.pid()))
        .saying("Dead letters  1");
    assert!(!relay.stop().stderr.contains("trying again"));

    scene.insert(1000);
    let status = scene.walpost(&["status", "--json"]).exits(0).json();
    assert!(
        status["leader"].is_null()
            && status["lag_bytes"].as_u64() > Some(50_000)
            && status["lag_seconds"].as_f64() > Some(0.0),
        "{status}"
    );
    assert!(status["retained_wal_bytes"].as_u64() >= status["lag_bytes"].as_u64());
    scene.drop_slot();
    scene.walpost(&["status"]).exits(0).saying("slot is gone");
}

#[test]
fn preview_needs_no_kafka_and_leaves_nothing_behind() {
    let scene = Scene::new(OUTBOX);
    let preview = |flags: &[&str]| {
        Process::spawn(scene.command(&["preview"]).args(flags).env_remove("WALPOST_KAFKA"))
            .says("waiting for events")
    };
    preview(&[]).kill();
    let previewing = preview(&["--json", "--limit", "1"]);
    scene.db.run("INSERT INTO outbox (aggregatetype) VALUES (NULL), (DEFAULT)");
    let record = previewing.wait().exits(0).saying("event id=1 of public.outbox could not be sent").json();
    assert_eq!(
        (&record["topic"], &record["value"], &record["headers"][0]["value"]),
        (&scene.topic().into(), &"{}".into(), &"2".into())
    );
    let traces = "SELECT (SELECT count(*) FROM pg_publication) + count(*) = 0 FROM pg_replication_slots WHERE database = current_database()";
    eventually("its slot and its publication are gone", || scene.db.holds(traces));

    let (relay, previewing) = (scene.relay(&["--backfill", "none"]), preview(&[]));
    scene.db.run(r"INSERT INTO outbox (payload) VALUES (E'\033[2J')");
    eventually("it is shown", || previewing.stdout().contains(r"\u{1b}[2J"));
    previewing.stop();
    scene.caught_up();
    assert!(!relay.stop().stderr.contains("trying again"));
    assert_eq!(scene.ids(), [3]);
}

#[test]
fn health_and_lag_follow_a_frozen_broker_but_not_an_idle_outbox_or_a_standby() {
    let kafka = Kafka::start_with(1, false, &[]);
    let (scene, idle) = (Scene::on(Postgres::shared(), kafka, OUTBOX), Scene::new(OUTBOX));
    let [http, idle_http, standby_http] = [(); 3].map(|()| Endpoint::on_a_free_port());
    let relay = scene.relay(&["--http", &http.address]);
    let _others = [
        idle.relay(&["--http", &idle_http.address]),
        idle.spawn(&["run", "--http", &standby_http.address]).says("standing by"),
    ];
    eventually("all are healthy", || http.healthy() && idle_http.healthy());

    scene.kafka.signal(0, Signal::SIGSTOP);
    scene.insert(1);
    let stalled = || !http.healthy() && http.metric("walpost_lag_seconds") > Some(15.0);
    assert!(holds_within(Duration::from_secs(30), stalled));
    assert!(idle_http.healthy() && standby_http.healthy() && http.get("/livez").0 == 200);
    assert_eq!(standby_http.metric(r#"walpost_role{role="standby"}"#), Some(1.0));

    scene.kafka.signal(0, Signal::SIGCONT);
    eventually("it recovers by itself", || {
        http.healthy() && http.metric("walpost_lag_seconds").is_some_and(|lag| lag < 5.0)
    });
    relay.stop();
    assert_eq!(scene.ids(), [1]);
}

#[test]
fn a_halted_relay_stays_up_says_why_and_goes_on_once_it_is_mended() {
    let (scene, http) = (Scene::new(OUTBOX), Endpoint::on_a_free_port());
    let relay = scene.relay(&["--http", &http.address]);
    scene.db.run("INSERT INTO outbox (aggregatetype) VALUES ('<script>'), (DEFAULT)");
    let relay = relay.says("halted");
    let (code, health) = http.get("/healthz");
    assert!(code == 503 && health.contains("event id=1"), "{health}");
    assert!(
        http.get("/").1.contains("&lt;script&gt;")
            && http.metric("walpost_errors_total{kind=\"halt\"}") >= Some(1.0)
    );
    eventually("it still tells the WAL that is held", || {
        http.metric("walpost_retained_wal_bytes") > Some(0.0)
    });
    scene.walpost(&["run", "--drain", "--http", &Endpoint::on_a_free_port().address]).exits(3);

    scene.walpost(&["dead-letters", "skip"]).exits(0);
    eventually("it goes on", || http.healthy());
    relay.stop();
    assert_eq!(scene.ids(), [2]);
}

#[test]
fn the_metrics_and_the_alerts_pass_promtool_and_all_that_is_charted_exists() {
    let scene = Scene::on(Postgres::start_with(&["max_slot_wal_keep_size = 1GB"]), Kafka::shared(), OUTBOX);
    let (scene, http) =
        (scene.with_config("[[outbox]]\nafter_delivery = 'delete'"), Endpoint::on_a_free_port());
    let _relay = scene.relay(&["--http", &http.address]);
    scene.insert(3);
    eventually("the rows are counted", || {
        http.metric("walpost_cleaned_rows_total") == Some(3.0) && http.metric("walpost_lag_bytes").is_some()
    });
    assert_eq!(http.metric(&format!("walpost_events_total{{topic=\"{}\"}}", scene.topic())), Some(3.0));
    assert_eq!(http.metric("walpost_commit_to_ack_seconds_count"), Some(1.0));

    let (metrics, file) = (http.get("/metrics").1, scratch("metrics"));
    fs::write(&file, &metrics).unwrap();
    Process::spawn(
        tool("promtool", "prometheus").args(["check", "metrics"]).stdin(fs::File::open(file).unwrap()),
    )
    .wait()
    .exits(0);
    for arguments in [["check", "rules", "alerts.yml"], ["test", "rules", "alerts-test.yml"]] {
        Process::spawn(
            tool("promtool", "prometheus")
                .args(arguments)
                .current_dir(format!("{REPOSITORY}/docker/prometheus")),
        )
        .wait()
        .exits(0);
    }

    let read = |file: &str| fs::read_to_string(format!("{REPOSITORY}/{file}")).unwrap();
    let (alerts, runbook) = (read("docker/prometheus/alerts.yml"), read("docs/runbook.md"));
    let charted = alerts.clone() + &read("docker/grafana/dashboard.json");
    for name in
        charted.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("walpost_"))
    {
        assert!(
            metrics.lines().any(|line| line.split(['{', ' ']).next() == Some(name)),
            "there is no metric {name}"
        );
    }
    for alert in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(runbook.contains(&format!("## {alert}\n")), "the runbook lacks {alert}");
    }
    let documented = read("docs/monitoring.md");
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(documented.contains(&format!("`{name}`")), "docs/monitoring.md lacks {name}");
    }
}

#[test]
fn chromium_shows_the_status_page_and_its_charts_move() {
    let (scene, http) = (Scene::new(OUTBOX), Endpoint::on_a_free_port());
    let _relay = scene.relay(&["--http", &http.address]);
    let browse = || {
        let mut chromium = tool("chromium", "chromium");
        chromium.args([
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
        ]);
        chromium
            .args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", scratch("profile").display()));
        Process::spawn(chromium.args(["--disable-sync", "--dump-dom", &format!("http://{}/", http.address)]))
            .wait()
            .exits(0)
            .stdout
    };
    eventually("it is healthy", || http.healthy());
    let before = browse();
    assert!(
        before.contains("leader, healthy")
            && before.contains("highest 0/s")
            && before.matches("<svg").count() == 4,
        "{before}"
    );
    assert!(
        before.contains(r#"http-equiv="refresh""#) && !before.contains("src=") && !before.contains("http://")
    );

    scene.insert(500);
    eventually("the events are charted", || {
        ["highest 500/s", &scene.topic()].iter().all(|text| http.get("/").1.contains(text))
    });
    assert!(browse().contains("highest 500/s"));
}

#[test]
fn no_password_or_payload_shows_anywhere_at_trace_level() {
    let config =
        "[kafka.properties]\ndebug = 'all'\n[[outbox]]\non_bad_event = 'dead-letter'\nkey = '{payload.key}'";
    let (scene, http) = (Scene::new(OUTBOX).with_config(config), Endpoint::on_a_free_port());
    let traced = |arguments: &[&str]| Process::spawn(scene.command(arguments).env("RUST_LOG", "trace"));
    let relay = traced(&["run", "--http", &http.address, "--log-format", "json"]).says("relaying from slot");
    scene.db.run(r#"INSERT INTO outbox (payload) VALUES ('{"card": "payload-secret"}'), ('{payload-secret'), ('"' || repeat('payload-secret', 100000) || '"')"#);
    scene.caught_up();

    let mut output: Vec<_> = ["/", "/metrics", "/healthz"].iter().map(|path| http.get(path).1).collect();
    for arguments in [
        &["check"][..],
        &["status", "--json"],
        &["verify"],
        &["replay"],
        &["dead-letters", "list"],
        &["dead-letters", "redrive"],
        &["init"],
        &["run", "--help"],
    ] {
        let finished = traced(arguments).wait();
        output.extend([finished.stdout, finished.stderr]);
    }
    let (with_login, login) = (
        scratch("config"),
        "security.protocol = 'SASL_PLAINTEXT'\nsasl.mechanism = 'PLAIN'\nsasl.username = 'u'",
    );
    fs::write(
        &with_login,
        format!("[kafka.properties]\ndebug = 'all'\n{login}\nsasl.password = 'kafka-secret'"),
    )
    .unwrap();
    let refused = traced(&["check", "--config", with_login.to_str().unwrap()]).wait().exits(1).saying("SASL");
    output.extend([refused.stdout, refused.stderr]);
    let log = relay.stop().stderr;
    assert!(
        log.contains("\"TRACE\"")
            && log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok())
    );
    for secret in [scene.postgres.password.as_str(), "kafka-secret", "payload-secret"] {
        assert!(output.iter().chain([&log]).all(|text| !text.contains(secret)), "{secret} has leaked");
    }
}

#[test]
fn a_relay_that_is_well_is_quiet() {
    let scene = Scene::new(OUTBOX).begun();
    let relay = scene.relay(&[]);
    let started = relay.log();
    scene.insert(100);
    scene.caught_up();
    assert_eq!(relay.stop().stderr, started);
}
