//! The least grants and ACLs are enough, and an event that lacks one waits for it.

use std::collections::BTreeSet;

use integration_tests::*;

use super::broker::{Broker, sasl};

/// Grants the rows of the manual's table of ACLs that are for `purpose`.
fn allow_documented(broker: &Broker, scene: &Scene, user: &str, purpose: &str) {
    let rows = include_str!("../../../../docs/security.md")
        .lines()
        .map(|line| line.split('|').map(|cell| cell.trim_matches([' ', '`'])).collect::<Vec<_>>());
    let rows = rows.skip_while(|cells| !cells.contains(&"Operations"));
    let rows: Vec<_> = rows.filter(|cells| cells.len() == 6 && cells[1] == purpose).collect();
    assert!(!rows.is_empty(), "the manual has no ACL for {purpose}");
    for cells in rows {
        let name =
            cells[3].replace("NAME", &format!("{0}.{0}", scene.name)).replace("EVENTS", &scene.topic());
        cells[4].split(", ").for_each(|operation| broker.allow(user, cells[2], &name, operation));
    }
}

#[test]
fn the_least_grants_and_acls_are_enough() {
    let broker = Broker::shared();
    let outbox =
        "[[outbox]]\nbackfill = 'all'\non_bad_event = 'dead-letter'\nafter_delivery = { mark = 'sent' }";
    let mut scene = broker.scene(broker.sasl, &(sasl("PLAIN", "least", "right") + outbox));
    let (name, role) = (scene.name.clone(), format!("{}_least", scene.name));
    scene.db.run(&format!(
        "ALTER TABLE outbox ADD sent timestamptz; REVOKE ALL ON DATABASE {name} FROM PUBLIC; REVOKE ALL ON SCHEMA public FROM PUBLIC"
    ));
    scene.db.run(&scene.walpost(&["init", "--sql", "--role", &role]).exits(0).stdout);
    scene.db.run(&format!("ALTER ROLE {role} PASSWORD 'right'"));
    scene.url = format!("postgres://{role}:right@127.0.0.1:{}/{name}", scene.postgres.port);
    scene.kafka.create_topic(&scene.topic(), 1, &[]);
    scene.kafka.create_topic(&scene.own_topic("checkpoint"), 1, &[("cleanup.policy", "compact")]);
    scene.kafka.create_topic(&scene.own_topic("dead-letters"), 1, &[("retention.ms", "-1")]);
    scene.spawn(&["run"]).says("grant the ACLs").stop();

    allow_documented(&broker, &scene, "least", "the relay");
    for mode in Mode::BOTH {
        scene.insert(2);
        scene.drain(&mode.flags());
    }
    assert_eq!(scene.ids(), [1, 2, 3, 4]);
    assert!(scene.db.holds("SELECT every(sent IS NOT NULL) FROM outbox"));
    scene.walpost(&["check"]).exits(0);
    scene.walpost(&["status"]).exits(0);
    scene.walpost(&["replay", "--where", "id = 1"]).exits(0);
    assert_eq!(scene.ids(), [1, 2, 3, 4, 1]);

    allow_documented(&broker, &scene, "least", "verify");
    scene.walpost(&["verify"]).exits(0);

    scene.db.run("INSERT INTO outbox (aggregatetype) VALUES ('no topic')");
    scene.drain(&[]).saying("set aside");
    scene.walpost(&["dead-letters", "redrive", "--to-topic", &scene.topic()]).exits(0);
    assert_eq!(scene.ids(), [1, 2, 3, 4, 1, 5]);
}

#[test]
fn a_denied_topic_is_waited_for() {
    let broker = Broker::shared();
    let config = sasl("PLAIN", "denied", "right") + "[[outbox]]\non_bad_event = 'dead-letter'";
    let try_in = |mode: Mode| {
        let scene =
            broker.scene(broker.sasl, &format!("[kafka]\ndelivery = {:?}\n{config}", mode.flags()[1]));
        for purpose in ["the relay", "making its own topics"] {
            allow_documented(&broker, &scene, "denied", purpose);
        }
        let ids_in = |topic: &str| -> BTreeSet<i64> {
            scene
                .kafka
                .read_settled(topic)
                .iter()
                .map(|record| record.header("id").unwrap().parse().unwrap())
                .collect()
        };
        let letters =
            || scene.walpost(&["dead-letters", "list", "--json"]).exits(0).json().as_array().unwrap().len();
        scene.kafka.create_topic(&scene.topic(), 1, &[]);
        let mut relay = scene.relay(&[]);
        let mut last = 0;
        // A topic that it may describe is refused only when written to, and a hidden one when looked up.
        for (visible, granted) in [(true, true), (true, false), (false, true), (false, false)] {
            let kind = format!("{visible}-{granted}-{}", scene.name);
            let (topic, denied, shelved) = (format!("outbox.event.{kind}"), last + 2, letters());
            scene.kafka.create_topic(&topic, 1, &[]);
            if visible {
                broker.allow("denied", "Topic", &topic, "Describe");
            }
            scene
                .db
                .run(&format!("INSERT INTO outbox (aggregatetype) VALUES (DEFAULT), ('{kind}'), (DEFAULT)"));
            last += 3;
            let report =
                format!("event id={denied} of public.outbox waits: Kafka denies writing to topic {topic}");
            relay.await_log(&report, 1);
            assert_eq!((ids_in(&scene.topic()).last(), letters()), (Some(&(denied - 1)), shelved));

            if granted {
                broker.allow("denied", "Topic", &topic, "Write");
            } else {
                scene.walpost(&["dead-letters", "skip"]).exits(0);
            }
            scene.caught_up();
            assert_eq!(ids_in(&topic), BTreeSet::from_iter(granted.then_some(denied)));
            assert_eq!(letters(), shelved + usize::from(!granted));
        }
        relay.stop();
        let expected = [1, 3, 4, 6, 7, 9, 10, 12];
        assert_eq!(ids_in(&scene.topic()), expected.into());
        assert!(mode == Mode::AtLeastOnce || scene.ids() == expected);
    };
    std::thread::scope(|scope| Mode::BOTH.map(|mode| scope.spawn(move || try_in(mode))).map(drop));
}
