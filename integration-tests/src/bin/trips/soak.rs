//! Trips of three flights, on airlines that each have their own database and that fail, stall and
//! answer twice, under coordinators that are killed. The test suite runs a short one too.

use std::collections::BTreeMap;

use integration_tests::*;
use nix::sys::signal::Signal;

const AIRLINE: &str = concat!(include_str!("../../../examples/trip/schema.sql"), include_str!("faults.sql"));
/// The traces that a saga of three steps may have.
const WHOLE: &str = "s1 s2 s3";
const UNDONE: [&str; 4] = ["", "s1 c1", "s1 s2 c2 c1", "s1 s2 s3 c3 c2 c1"];

/// Each round kills a coordinator, and freezes an airline until one of its steps has timed out.
pub fn run(trips: i64, rounds: i64) -> String {
    let mut agency = Scene::new("");
    let topic = |number: usize| format!("{}.airline{number}", agency.name);
    let step = |number| {
        format!(
            "[[saga.step]]\nname = '{number}'\ntopic = '{0}'\ncompensation = '{0}'\ntimeout = '3s'
            retry = {{ attempts = 8, compensation_attempts = 100, backoff = '50ms', max_backoff = '200ms' }}\n",
            topic(number)
        )
    };
    let airlines = [1, 2, 3].map(|number| {
        let inbox = format!(
            "[[inbox]]\ntopics = ['{}']\ngroup = '$NAME'\nparticipant = 'unreliable_airline'",
            topic(number)
        );
        Scene::new(AIRLINE).with_config(&inbox)
    });
    agency.configure(&format!("[[saga]]\nname = 'trip'\n{}", [1, 2, 3].map(step).concat()));

    let coordinator = || agency.spawn(&["saga"]).says("coordinating sagas");
    let mut coordinators = [coordinator(), coordinator()];
    let participants = airlines.each_ref().map(|airline| airline.spawn(&["inbox"]));
    let participants = participants.map(|participant| participant.says("assigned"));
    for airline in &airlines {
        airline.db.run("CREATE TRIGGER garble BEFORE INSERT ON walpost.saga_outbox FOR EACH ROW EXECUTE FUNCTION garble()");
    }
    let count = |table: &str, which: &str| {
        agency.db.number(&format!("SELECT count(*) FROM walpost.{table} WHERE {which}"))
    };
    for round in 0..rounds as usize {
        let (frozen, ended) = (&participants[round % 3], count("saga_ended", "true"));
        frozen.signal(Signal::SIGSTOP);
        agency.db.run(&format!(
            "SELECT walpost.start_saga('trip', jsonb_build_object('1', flight, '2', flight, '3', flight))
            FROM generate_series(1, {}) AS n, concat('F', n % 100) AS flight",
            (trips + round as i64) / rounds
        ));
        let timed_out = format!(r#"log @> '[{{"event": "timed out", "step": "{}"}}]'"#, round % 3 + 1);
        eventually("a step times out", || count("saga_open", &timed_out) > 0);
        frozen.signal(Signal::SIGCONT);
        eventually("trips are ending", || count("saga_ended", "true") > ended);
        std::mem::replace(&mut coordinators[round % 2], coordinator()).kill();
        eventually("most trips have ended", || count("saga_open", "true") <= trips / rounds / 2);
    }
    eventually("every trip has ended", || count("saga_ended", "true") == trips);
    // No late command may do anything either.
    eventually("the last command has left", || {
        agency.db.holds("SELECT count(*) = 0 FROM walpost.saga_outbox")
    });
    participants.into_iter().for_each(|participant| drop(participant.stop()));
    airlines.iter().for_each(|airline| drop(airline.walpost(&["inbox", "--drain"]).exits(0)));

    let traces = check(&agency, &airlines);
    let [failed, timed_out] = ["failed", "timed out"]
        .map(|event| count("saga_ended", &format!(r#"log @> '[{{"event": "{event}"}}]'"#)));
    assert!(failed > 0 && timed_out > 0 && traces.len() > 3, "the faults must have shown: {traces:?}");
    format!(
        "{trips} trips, {rounds} coordinators killed, {failed} with a failure, {timed_out} with a timeout\n{traces:#?}"
    )
}

/// Holds what the airlines have done against how each trip has ended, and counts the traces.
fn check(agency: &Scene, airlines: &[Scene]) -> BTreeMap<String, u32> {
    let of_all =
        |sql: &str| airlines.iter().flat_map(|airline| airline.db.try_rows(sql).unwrap()).collect::<Vec<_>>();
    let mut effects = of_all("SELECT extract(epoch FROM at)::numeric(20, 6), saga, effect FROM effects");
    effects.sort();
    let mut seen = BTreeMap::<&str, (Vec<&str>, usize)>::new();
    effects.iter().for_each(|row| seen.entry(&row[1]).or_default().0.push(&row[2]));
    let seats = of_all("SELECT trip FROM seats");
    seats.iter().for_each(|row| seen.entry(&row[0]).or_default().1 += 1);

    let mut traces = BTreeMap::new();
    for row in agency.db.try_rows("SELECT id, status FROM walpost.saga_status").unwrap() {
        let (trace, seats) = seen.remove(row[0].as_str()).unwrap_or_default();
        let trace = trace.join(" ");
        let right = if row[1] == "done" {
            trace == WHOLE && seats == 3
        } else {
            UNDONE.contains(&&*trace) && seats == 0
        };
        assert!(right, "trip {row:?} has the trace {trace:?} and {seats} seats");
        *traces.entry(trace).or_default() += 1;
    }
    assert!(seen.is_empty(), "there are effects of unknown trips");
    traces
}
