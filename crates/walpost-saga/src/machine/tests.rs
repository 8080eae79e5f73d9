//! Drives the machine against participants that keep the two rules, over a network that delays,
//! repeats and loses messages, with timeouts and a person stepping in at any moment.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::config::Retry;

#[derive(Clone, Copy, Debug)]
enum Happening {
    /// Any command that was ever sent reaches its participant, which is inclined to this outcome.
    Command(usize, Outcome),
    /// Any reply that was ever sent reaches the coordinator.
    Reply(usize),
    Other(Event),
}

struct World {
    steps: Vec<Step>,
    state: State,
    timer: bool,
    commands: Vec<(State, bool)>,
    replies: Vec<Event>,
    /// For each step, the stored answer and whether it is compensated.
    stored: Vec<(Option<Outcome>, bool)>,
    effects: Vec<(Action, usize)>,
}

impl World {
    fn new(steps: Vec<Step>) -> Self {
        let (stored, state) = (vec![(None, false); steps.len()], State::default());
        Self {
            steps,
            state,
            timer: true,
            commands: Vec::new(),
            replies: Vec::new(),
            stored,
            effects: Vec::new(),
        }
    }

    fn tell(&mut self, event: Event) {
        let before = self.state;
        let Ok(next) = self.state.handle(&self.steps, event) else { return assert_eq!(self.state, before) };
        self.timer = next.wait.is_some();
        assert_eq!(
            self.timer,
            matches!(self.state.status(), "running" | "compensating"),
            "it must not be dropped"
        );
        self.commands.extend(next.send.then(|| (self.state, self.state.is_refusable(&self.steps))));
    }

    fn answer(&mut self, (command, refusable): (State, bool), inclined: Outcome) -> Event {
        let State { step, action, attempt, .. } = command;
        let (answer, compensated) = &mut self.stored[step];
        let fresh = if inclined == Outcome::Refused && !refusable { Outcome::Failed } else { inclined };
        let (outcome, acts) = match (action, *answer) {
            (Action::Do, Some(stored)) => (stored, false),
            (Action::Do, None) if *compensated => (Outcome::Refused, false),
            (Action::Do, None) => (fresh, true),
            (Action::Compensate, Some(Outcome::Done)) if !*compensated => (fresh, true),
            (Action::Compensate, _) => (Outcome::Done, false),
        };
        match (action, outcome) {
            (_, Outcome::Failed) => {}
            (Action::Do, _) => *answer = Some(outcome),
            (Action::Compensate, _) => *compensated = true,
        }
        self.effects.extend((acts && outcome == Outcome::Done).then_some((action, step)));
        Event::Reply { step, action, attempt, outcome }
    }

    fn happen(&mut self, happening: Happening) {
        let back = |count: usize, age: usize| count.checked_sub(1 + age % count.max(1));
        match happening {
            Happening::Command(age, inclined) => {
                let reply = back(self.commands.len(), age).map(|at| self.answer(self.commands[at], inclined));
                self.replies.extend(reply);
            }
            Happening::Reply(age) => {
                back(self.replies.len(), age).into_iter().for_each(|at| self.tell(self.replies[at]))
            }
            Happening::Other(Event::Due) if !self.timer => {}
            Happening::Other(event) => self.tell(event),
        }
    }

    /// Lets all go well until the saga ends, and then delivers every old command once more.
    fn settle(&mut self) {
        for _ in 0..=2 * self.steps.len() {
            if self.state.attempt == 0 {
                self.happen(Happening::Other(Event::Due));
            }
            self.happen(Happening::Command(0, Outcome::Done));
            self.happen(Happening::Reply(0));
        }
        (0..self.commands.len()).for_each(|age| self.happen(Happening::Command(age, Outcome::Done)));
    }
}

fn step(compensated: bool, point_of_no_return: bool, attempts: u32) -> Step {
    Step {
        name: String::new(),
        topic: String::new(),
        compensation: compensated.then(String::new),
        timeout: Duration::from_secs(30),
        retry: Retry { attempts, compensation_attempts: attempts, ..Retry::default() },
        point_of_no_return,
    }
}

fn sagas() -> impl Strategy<Value = Vec<Step>> {
    (prop::collection::vec((prop::bool::weighted(0.8), 1..4_u32), 1..6), 0..8_usize).prop_map(
        |(steps, pivot)| {
            let make =
                |(at, (compensated, attempts))| step(compensated && at <= pivot, at == pivot, attempts);
            steps.into_iter().enumerate().map(make).collect()
        },
    )
}

fn happenings() -> impl Strategy<Value = Happening> {
    let age = || prop_oneof![4 => Just(0), 1 => 0..20_usize];
    let outcome =
        prop_oneof![5 => Just(Outcome::Done), 1 => Just(Outcome::Refused), 2 => Just(Outcome::Failed)];
    prop_oneof![
        20 => (age(), outcome).prop_map(|(age, outcome)| Happening::Command(age, outcome)),
        20 => age().prop_map(Happening::Reply),
        10 => Just(Happening::Other(Event::Due)),
        2 => Just(Happening::Other(Event::Retry)),
        1 => Just(Happening::Other(Event::Abort)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_saga_ends_all_done_or_compensated_in_reverse(steps in sagas(), story in prop::collection::vec(happenings(), 0..80)) {
        let mut world = World::new(steps.clone());
        story.into_iter().for_each(|happening| world.happen(happening));
        world.settle();
        prop_assert!(world.state.has_ended());

        let mut sent: Vec<_> = world.commands.iter().map(|(command, _)| (command.action, command.step)).collect();
        sent.dedup();
        let went_back = world.state.status() == "compensated";
        let trace = |count: usize| {
            let undone = (0..count).rev().filter(|&at| went_back && steps[at].compensation.is_some());
            (0..count).map(|at| (Action::Do, at)).chain(undone.map(|at| (Action::Compensate, at))).collect::<Vec<_>>()
        };
        let forward = |trace: &[(Action, usize)]| trace.iter().filter(|(action, _)| *action == Action::Do).count();
        prop_assert_eq!(&sent, &trace(forward(&sent)));
        if !went_back {
            prop_assert_eq!(&world.effects, &trace(steps.len()));
        }
        // Nothing holds back a late command that has no compensation, so it can come at any time.
        let undoable = |(_, at): &(Action, usize)| steps[*at].compensation.is_some() || steps[*at].point_of_no_return;
        let (seen, expected) = (world.effects.iter().copied(), trace(forward(&world.effects)).into_iter());
        prop_assert_eq!(seen.filter(undoable).collect::<Vec<_>>(), expected.filter(undoable).collect::<Vec<_>>());
        let irreversible = |(_, at): &(Action, usize)| steps[*at].point_of_no_return && steps[*at].compensation.is_none();
        prop_assert!(!(went_back && world.effects.iter().any(irreversible)));
    }
}

#[test]
fn pauses_double_up_to_their_limit_and_then_a_step_that_must_be_done_is_stuck() {
    let (steps, mut state) = ([step(false, true, 9)], State::default());
    let moves: Vec<_> = std::iter::from_fn(|| state.handle(&steps, Event::Due).ok()).collect();
    let pauses: Vec<_> =
        moves.iter().filter(|next| !next.send).map(|next| next.wait.map(|wait| wait.as_secs())).collect();
    assert_eq!(pauses, [[1, 2, 4, 8, 16, 32, 60, 60].map(Some).as_slice(), &[None]].concat());
    assert_eq!(state.status(), "stuck");
    assert!(state.handle(&steps, Event::Abort).is_err());
    assert!(state.handle(&steps, Event::Retry).unwrap().send);
    assert_eq!(state.attempt, 10);
}
