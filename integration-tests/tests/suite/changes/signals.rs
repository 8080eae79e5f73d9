//! A signal that comes before the work is done never ends in exit 0.

use integration_tests::*;
use nix::sys::signal::Signal;

use super::steps::*;

#[track_caller]
fn assert_interrupted(process: Process, signal: Signal) {
    process.signal(signal);
    process.wait().exits(1);
}

#[test]
fn a_signal_during_a_drain_exits_1_and_the_next_drain_sends_the_rest() {
    let scene = Scene::new(OUTBOX).begun();
    (0..200).for_each(|_| scene.insert(500));
    assert_interrupted(scene.relay(&["--drain"]), Signal::SIGTERM);
    scene.drain(&[]);
    assert!(scene.ids().into_iter().eq(1..=100_000));
}

#[test]
fn a_signal_during_a_drains_backfill_exits_1() {
    let scene =
        Scene::new(OUTBOX).with_config(&format!("[[outbox]]\nbackfill = 'pending'\npending = '{WAITS}'"));
    scene.insert(100);
    block(&scene);
    let drain = scene.spawn(&["run", "--drain"]);
    blocked(&scene, WAITS);
    assert_interrupted(drain, Signal::SIGINT);
    unblock(&scene);
    scene.drain(&[]);
    assert_eq!(scene.ids(), Vec::from_iter(1..=100));
}

#[test]
fn a_signal_during_an_inboxs_drain_exits_1() {
    let scene = on_its_own_server(
        "CREATE TABLE calls (value bytea);
        CREATE FUNCTION apply(topic text, key bytea, value bytea, headers jsonb) RETURNS void LANGUAGE sql AS $$
            SELECT pg_advisory_xact_lock_shared(1); INSERT INTO calls VALUES (value) $$",
    )
    .with_config("[[inbox]]\ntopics = ['outbox.event.$NAME']\ngroup = '$NAME'\nfunction = 'apply'");
    scene.kafka.create_topic(&scene.topic(), 1, &[]);
    scene.kafka.produce(&[Received { topic: scene.topic(), value: Some("1".into()), ..Received::default() }]);
    block(&scene);
    let drain = scene.spawn(&["inbox", "--drain"]);
    blocked(&scene, "apply");
    assert_interrupted(drain, Signal::SIGTERM);
    unblock(&scene);
    scene.walpost(&["inbox", "--drain"]).exits(0);
    assert_eq!(scene.db.number("SELECT count(*) FROM calls"), 1);
}

#[test]
fn a_relay_that_gives_up_on_a_clean_stop_exits_1() {
    let scene = Scene::new(&format!(
        "{OUTBOX}; CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.01); END LOOP; RETURN NULL; END $$;
        CREATE TRIGGER wait BEFORE DELETE ON outbox EXECUTE FUNCTION wait()"
    ))
    .with_config("[[outbox]]\nafter_delivery = 'delete'");
    let relay = scene.relay(&[]);
    block(&scene);
    scene.insert(1);
    let waits =
        "SELECT bool_or(wait_event = 'PgSleep') FROM pg_stat_activity WHERE datname = current_database()";
    eventually("the clean-up waits", || scene.db.holds(waits));
    assert_interrupted(relay, Signal::SIGTERM);
    unblock(&scene);
    scene.drain(&[]);
    assert_eq!(scene.ids(), [1]);
    assert_eq!(scene.db.number("SELECT count(*) FROM outbox"), 0);
}
