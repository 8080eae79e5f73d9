//! The examples, as `make example` runs them. Each story checks its own ending.

use std::process::Command;

use integration_tests::*;

fn run(name: &str) -> Finished {
    let scene = Scene::new("");
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/run"));
    command.arg(name).arg(binary().get_program()).env("WALPOST_SLOT", &scene.name);
    Process::spawn(command.env("EXAMPLE_POSTGRES", &scene.url).env("EXAMPLE_KAFKA", &scene.brokers))
        .wait()
        .exits(0)
}

#[test]
fn outbox() {
    run("outbox").saying("kettle").saying("each committed order once");
}

#[test]
fn event_sourcing() {
    run("event-sourcing").saying("counted nothing twice");
}

#[test]
fn listen_to_yourself() {
    run("listen-to-yourself").saying("has followed the topic");
}

#[test]
fn trip() {
    run("trip").saying("flight W3 is full").saying("the second has none");
}
