//! The coordinator against a participant that is played by hand, walpost's participant against a
//! coordinator that is, and then the two together.

#[path = "../../src/bin/trips/soak.rs"]
mod soak;

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use integration_tests::*;
use serde_json::{Value, json};

/// Each step is its name and its other settings. All commands go to the scene's topic.
fn saga(steps: &[(&str, &str)]) -> String {
    let step = |(name, rest): &(&str, &str)| {
        let rest = rest.replace("UNDO", "compensation = 'outbox.event.$NAME'");
        format!("[[saga.step]]\nname = '{name}'\ntopic = 'outbox.event.$NAME'\ntimeout = '1h'\n{rest}\n")
    };
    format!("[[saga]]\nname = 'trip'\n{}", steps.iter().map(step).collect::<String>())
}

fn coordinator(scene: &Scene) -> Process {
    scene.spawn(&["saga"]).says("coordinating sagas")
}

fn start(scene: &Scene) -> String {
    scene.db.text(r#"SELECT walpost.start_saga('trip', '{"price": 1.10}')"#)
}

fn send(scene: &Scene, topic: &str, values: &[Value]) {
    let record = |value: &Value| Received {
        topic: topic.into(),
        value: Some(value.to_string().into()),
        ..Received::default()
    };
    scene.kafka.produce(&values.iter().map(record).collect::<Vec<_>>());
}

/// Waits for the command `STEP ACTION ATTEMPT` of a saga.
#[track_caller]
fn command(scene: &Scene, id: &str, which: &str) -> Value {
    let mut found = None;
    eventually(&format!("command {which} comes"), || {
        let records = scene.kafka.read(&scene.topic());
        let mut commands =
            records.iter().map(|record| serde_json::from_str::<Value>(record.value_text()).unwrap());
        found = commands.find(|it| {
            it["saga"] == id
                && format!("{} {} {}", it["step"], it["action"], it["attempt"]).replace('"', "") == which
        });
        found.is_some()
    });
    found.unwrap()
}

fn reply(command: &Value, outcome: &str) -> Value {
    let [saga, step, action, attempt] = ["saga", "step", "action", "attempt"].map(|field| &command[field]);
    json!({"version": 1, "saga": saga, "step": step, "action": action, "attempt": attempt, "outcome": outcome, "data": {"of": step}})
}

#[track_caller]
fn answer(scene: &Scene, id: &str, which: &str, outcome: &str) -> Value {
    let command = command(scene, id, which);
    send(scene, command["reply_to"].as_str().unwrap(), &[reply(&command, outcome)]);
    command
}

/// Waits for the status, and returns the log.
#[track_caller]
fn log_when(scene: &Scene, id: &str, status: &str) -> String {
    eventually(&format!("the saga is {status}"), || {
        scene.db.holds(&format!("SELECT status = '{status}' FROM walpost.saga_status WHERE id = '{id}'"))
    });
    let shown = scene.walpost(&["saga", "show", id, "--json"]).exits(0).json();
    let entries = shown["log"].as_array().unwrap().iter();
    entries
        .map(|entry| format!("{} {}", entry["step"], entry["event"]).replace('"', ""))
        .collect::<Vec<_>>()
        .join(", ")
}

#[test]
fn a_saga_goes_forward_under_its_own_definition_whatever_else_is_said() {
    let mut scene = Scene::new("").with_config(&saga(&[("a", "UNDO\nretry.backoff = '1ms'"), ("b", "")]));
    let old = coordinator(&scene);
    scene.db.run("BEGIN; SELECT walpost.start_saga('trip'); ROLLBACK");
    for refused in [
        "'tour'",
        "'trip', to_jsonb(repeat('x', 300000))",
        "'trip', (repeat('[', 102) || repeat(']', 102))::jsonb",
    ] {
        assert!(scene.db.try_rows(&format!("SELECT walpost.start_saga({refused})")).is_err());
    }
    let id = &start(&scene);
    let first = answer(&scene, id, "a do 1", "failed");
    let reply_to = format!("walpost.{0}.{0}_saga.replies", scene.name);
    assert_eq!(
        first,
        json!({"version": 1, "saga": id, "name": "trip", "step": "a", "action": "do", "attempt": 1, "refusable": true,
            "input": {"price": 1.1}, "results": {}, "reply_to": reply_to})
    );
    let second = command(&scene, id, "a do 2");
    let [one, two] = &scene.records()[..] else { panic!("expected two attempts") };
    assert_eq!([one.key_text(), two.key_text()], [format!("{id}/a"), format!("{id}/a")]);
    assert!(one.header("id") != two.header("id") && one.value_text().contains("1.10"));

    old.stop();
    scene.configure(&saga(&[("z", "")]));
    let _new = coordinator(&scene);
    let with = |field: &str, value: Value| {
        let mut changed = reply(&second, "done");
        changed[field] = value;
        changed
    };
    let unknown =
        [with("saga", json!("0".repeat(32))), with("step", json!("b")), with("action", json!("compensate"))];
    let malformed = [json!("nonsense"), with("data", json!("\0")), with("data", json!("x".repeat(20_000)))];
    let late =
        [reply(&first, "failed"), reply(&second, "done"), reply(&second, "done"), reply(&first, "refused")];
    send(&scene, &reply_to, &[&unknown[..], &malformed, &late].concat());
    assert_eq!(answer(&scene, id, "b do 1", "done")["results"], json!({"a": {"of": "a"}}));
    assert_eq!(log_when(&scene, id, "done"), "a sent, a failed, a sent, a done, b sent, b done");
    assert_eq!(scene.db.number("SELECT count(*) FROM walpost.inbox_dead_letters"), 3);
    command(&scene, &start(&scene), "z do 1");
    assert_eq!(scene.db.number("SELECT count(*) FROM walpost.saga_status"), 2);
}

#[test]
fn an_unanswered_step_is_compensated_and_a_failing_compensation_is_stuck_until_retried() {
    let steps =
        saga(&[("a", "UNDO\nretry.compensation_attempts = 1"), ("b", ""), ("c", "UNDO\nretry.attempts = 1")]);
    let scene = Scene::new("").with_config(&steps);
    let running = coordinator(&scene);
    let id = &start(&scene);
    answer(&scene, id, "a do 1", "done");
    answer(&scene, id, "b do 1", "done");
    command(&scene, id, "c do 1");
    scene.walpost(&["saga", "retry", id]).exits(2).saying("it is not stuck");
    scene.db.run("UPDATE walpost.saga_open SET due = now()");
    answer(&scene, id, "c compensate 1", "done");
    answer(&scene, id, "a compensate 1", "refused");
    running.says("is stuck at step a").kill();

    assert_eq!(scene.walpost(&["saga", "list", "--status", "stuck", "--json"]).json()[0]["id"], **id);
    scene.walpost(&["saga", "retry", id]).exits(0).saying("compensating");
    let _running = coordinator(&scene);
    answer(&scene, id, "a compensate 2", "done");
    assert_eq!(
        log_when(&scene, id, "compensated"),
        "a sent, a done, b sent, b done, c sent, c timed out, c sent, c done, a sent, a failed, a stuck, a retried, a sent, a done"
    );
    scene.walpost(&["saga", "list"]).exits(0).saying("no such sagas");
    scene.walpost(&["saga", "abort", id]).exits(2).saying("it has ended");
    scene.walpost(&["saga", "show", &"0".repeat(32)]).exits(2).saying("there is no saga");
}

#[test]
fn a_saga_can_be_aborted_only_before_its_point_of_no_return() {
    let steps =
        saga(&[("a", "UNDO"), ("pay", "point_of_no_return = true"), ("ship", "retry.backoff = '1ms'")]);
    let scene = Scene::new("").with_config(&steps);
    let _running = coordinator(&scene);
    let (early, late) = (&start(&scene), &start(&scene));
    command(&scene, early, "a do 1");
    scene.walpost(&["saga", "abort", early]).exits(0);
    answer(&scene, early, "a compensate 1", "done");
    assert_eq!(log_when(&scene, early, "compensated"), "a sent, a aborted, a sent, a done");

    answer(&scene, late, "a do 1", "done");
    command(&scene, late, "pay do 1");
    scene.walpost(&["saga", "abort", late]).exits(2).saying("point of no return");
    answer(&scene, late, "pay do 1", "done");
    assert_eq!(answer(&scene, late, "ship do 1", "refused")["refusable"], false);
    answer(&scene, late, "ship do 2", "done");
    log_when(&scene, late, "done");
}

#[test]
fn a_participant_repeats_its_reply_and_refuses_an_overtaken_command() {
    let ddl = "CREATE TABLE calls (n serial, call text);
        CREATE FUNCTION act(command jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO calls (call) VALUES (concat_ws(' ', command->>'step', command->>'action', command->'result'));
            IF command->>'step' = 'full' THEN RAISE 'no seat'; END IF;
            IF command->>'attempt' = '9' THEN RAISE division_by_zero; END IF;
            RETURN command->'attempt';
        END $$";
    let inbox = "[[inbox]]\ntopics = ['outbox.event.$NAME']\ngroup = '$NAME'\nparticipant = 'act'\non_bad_event = 'dead-letter'";
    let scene = Scene::new(ddl).with_config(inbox);
    let exchanges = [
        ("a", "do", "done 1"),
        ("a", "do", "done 1"),
        ("a", "compensate", "done 3"),
        ("a", "compensate", "done 3"),
        ("overtaken", "compensate", "done null"),
        ("overtaken", "do", "refused null"),
        ("full", "do", "refused null"),
        ("full", "compensate", "done null"),
        ("flaky", "do", "failed null"),
        ("flaky", "do", "done 10"),
    ];
    let commands = exchanges.iter().zip(1..).map(|((step, action, _), attempt)| {
        json!({"version": 1, "saga": "1".repeat(32), "step": step, "action": action, "attempt": attempt,
            "refusable": *action == "do", "reply_to": scene.name})
    });
    send(&scene, &scene.topic(), &commands.chain([json!({"version": 2})]).collect::<Vec<_>>());
    scene.walpost(&["inbox", "--drain"]).exits(0);

    let said = |record: &Received| {
        let reply: Value = serde_json::from_str(record.value_text()).unwrap();
        format!("{} {}", reply["outcome"].as_str().unwrap(), reply["data"])
    };
    assert_eq!(
        scene.kafka.read_settled(&scene.name).iter().map(said).collect::<Vec<_>>(),
        exchanges.map(|(.., said)| said)
    );
    assert_eq!(scene.db.column("SELECT call FROM calls ORDER BY n"), ["a do", "a compensate 1", "flaky do"]);
    assert_eq!(scene.db.number("SELECT count(*) FROM walpost.inbox_dead_letters"), 1);
}

#[test]
fn a_definition_that_makes_no_sense_is_refused() {
    let mut scene = Scene::new("");
    for (config, says) in [
        (String::new(), "no [[saga]] section"),
        (saga(&[]), "it has 0 steps"),
        (saga(&[("a", ""), ("a", "")]), "two steps are named a"),
        (saga(&[("a b", "")]), "no step name"),
        (saga(&[("a", "retry.attempts = 0")]), "out of range"),
        (saga(&[("a", "compensaton = 'x'")]), "did you mean \"compensation\""),
        (saga(&[("a", "point_of_no_return = true"), ("b", "UNDO")]), "never undone"),
        (format!("kafka.allowed_topics = ['x']\n{}", saga(&[("a", "")])), "not in allowed_topics"),
    ] {
        scene.configure(&config);
        scene.walpost(&["saga"]).exits(2).saying(says);
    }
    scene.walpost(&["saga", "list"]).exits(2).saying("no coordinator has run");
}

#[test]
fn trips_are_booked_whole_or_not_at_all_under_faults() {
    soak::run(200, 1);
}

#[test]
fn the_status_page_shows_sagas_and_health_needs_every_part() {
    let ddl = "CREATE FUNCTION fail(command jsonb) RETURNS jsonb LANGUAGE sql AS 'SELECT to_jsonb(1 / (command->>''attempt'' <> ''1'')::int)'";
    let own_step = "[[inbox]]\ntopics = ['outbox.event.$NAME']\ngroup = '$NAME'\nparticipant = 'fail'";
    let scene = Scene::new(ddl)
        .with_config(&(saga(&[("a", "point_of_no_return = true\nretry.attempts = 1")]) + own_step));
    scene.kafka.create_topic(&scene.topic(), 1, &[]);
    let address = format!("127.0.0.1:{}", free_port());
    let _running = scene.spawn(&["saga", "--http", &address]).says("coordinating sagas");
    let has = |path: &str, text: &str| {
        let (mut socket, mut page) = (TcpStream::connect(&address).unwrap(), String::new());
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        socket.read_to_string(&mut page).is_ok() && page.contains(text)
    };
    let shows = |path: &str, text: &str| eventually(&format!("{path} has {text}"), || has(path, text));
    let id = &start(&scene);
    shows("/", id);
    shows("/metrics", r#"walpost_sagas_open{saga="trip",status="stuck"} 1"#);
    shows("/healthz", "200 OK");
    scene.walpost(&["saga", "retry", id]).exits(0);
    shows("/metrics", r#"walpost_sagas_ended_total{saga="trip",status="done"} 1"#);
    shows("/metrics", &format!(r#"walpost_inbox_applied_total{{group="{}"}} 2"#, scene.name));
    shows("/metrics", "walpost_events_total{topic=");

    scene.kafka.delete_topic(&scene.topic());
    scene.kafka.create_topic(&scene.topic(), 1, &[]);
    shows("/healthz", "deleted and made again");
    throughout(Duration::from_secs(1), "the other parts do not hide the halt", || {
        has("/healthz", "503 Service")
    });
}
