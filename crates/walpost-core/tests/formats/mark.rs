//! The mark, in its released form and in its full one.

use fastrand::Rng;
use walpost_core::formats::{
    checkpoint::Made,
    mark::{Mark, Status},
    state::Phase,
};

use super::{damage, example};

const RELEASED: &str = "walpost relay shop.walpost keeps a checkpoint in Kafka";
const FULL: &str = concat!(
    r#"walpost relay shop.walpost keeps a checkpoint in Kafka: {"version":2,"serial":7,"made":{"slot":true,"#,
    r#""publication":true,"checkpoint_topic":true,"dead_letter_topic":false,"receipt_topic":true},"#,
    r#""history":{"system":"7591234567890123456","timeline":2,"database":"shop","slot":"walpost"},"#,
    r#""database_oid":5,"publication":{"name":"walpost","oid":16400,"xmin":760,"owner":10,"insert":true,"#,
    r#""update":false,"delete":false,"truncate":false,"via_root":true,"versions":["(0,1)","(0,2)"],"#,
    r#""vacuumed":3},"outboxes":["#,
    r#"{"id":"message:billing","name":"message:billing","membership":null,"status":"whole"},"#,
    r#"{"id":"public.audit","name":"public.audit","membership":{"table":16380,"entries":[],"traces":null},"#,
    r#""status":"left"},"#,
    r#"{"id":"public.outbox","name":"public.order_events","membership":{"table":16390,"entries":[16401],"#,
    r#""traces":{"schema":[16401,690],"had_children":false,"columns":811209377,"toast":[[16390,16393]]}},"#,
    r#""status":"incomplete"},"#,
    r#"{"id":"public.refunds","name":"public.refunds","membership":null,"status":"undecided"}],"#,
    r#""passed_over":["table:16380","prefix:heartbeat","other-prefixes"]}"#,
);

fn short(made: Made) -> Mark {
    Mark { relay: "shop.walpost".parse().unwrap(), made, serial: 0, summary: None }
}

fn full() -> Mark {
    Mark { serial: 7, ..Mark::new(&"shop.walpost".parse().unwrap(), &example(), 5) }
}

#[test]
fn each_released_mark_is_read_and_written_back() {
    for (ending, publication, slot) in [
        ("", false, false),
        ("; it made its slot", false, true),
        ("; it made this publication", true, false),
        ("; it made this publication and its slot", true, true),
    ] {
        let (line, mark) =
            (format!("{RELEASED}{ending}"), short(Made { publication, slot, ..Made::default() }));
        assert_eq!(mark.short_line(), line);
        assert_eq!(Mark::parse(&line), Some(mark));
    }
}

#[test]
fn the_full_mark_is_read_and_written_back() {
    assert_eq!(Mark::parse(FULL), Some(full()));
    assert_eq!(full().line(), FULL);
}

#[test]
fn a_backfill_a_gap_or_damage_each_make_an_outbox_incomplete_and_so_damaged_once_restored() {
    for cause in ["backfill", "gap", "damage", "none"] {
        let mut state = example();
        state.outboxes.retain(|outbox| outbox.id == "public.outbox");
        state.gaps.retain(|_| cause == "gap");
        state.outboxes[0].damage.take_if(|_| cause != "damage");
        if cause != "backfill" {
            state.outboxes[0].phase = Phase::Streaming;
        }
        let summary = full().updated(&state).summary.unwrap();
        assert_eq!(summary.outboxes[0].status == Status::Incomplete, cause != "none", "{cause}");
        let restored = summary.restore(state.checkpoint.made, state.checkpoint.server);
        assert_eq!(restored.outboxes[0].damage.is_some(), cause != "none", "{cause}");
    }
}

#[test]
fn a_state_that_is_restored_from_a_mark_has_the_same_mark() {
    let restored = full().summary.unwrap().restore(full().made, example().checkpoint.server);
    assert_eq!(Mark { serial: 7, ..full().updated(&restored) }, full());
}

#[test]
fn a_damaged_mark_still_says_that_its_relay_has_run() {
    let json = RELEASED.len() + ": ".len();
    for end in json..FULL.len() {
        assert_eq!(Mark::parse(&FULL[..end]), Some(short(Made::default())));
    }
    for seed in 0..1000 {
        let mut bytes = FULL.as_bytes()[json..].to_vec();
        damage(&mut bytes, &mut Rng::with_seed(seed));
        let mark = Mark::parse(&format!("{RELEASED}: {}", String::from_utf8_lossy(&bytes)));
        assert_eq!(mark.map(|mark| mark.relay), Some(full().relay), "seed {seed}");
    }
}

#[test]
fn other_lines_of_a_comment_are_no_marks_and_stay() {
    let others = ["For billing.", "walpost relay shop", "walpost relay a b keeps a checkpoint in Kafka"];
    assert_eq!(others.map(Mark::parse), [None, None, None]);

    let neighbour = "walpost relay shop.walpost2 keeps a checkpoint in Kafka";
    let comment = [others[0], RELEASED, neighbour, FULL].join("\n");
    assert_eq!(Mark::removed_from(&comment, &full().relay), [others[0], neighbour].join("\n"));
}
