//! A saga's state machine. It has no I/O and no clock: events come in, and moves come out.
//!
//! The state names a step before that step's command is sent, and going back starts at the step
//! that it names. So a step whose outcome is unknown is compensated too.

#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::Step;

/// It is stored, so a new field needs a default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub step: usize,
    pub action: Action,
    /// How often this step's `action` was sent.
    pub attempt: u32,
    /// How many of those count against the policy. A person's retry starts them anew.
    tries: u32,
    phase: Phase,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    #[default]
    Do,
    Compensate,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Phase {
    /// The next attempt goes when it is due.
    #[default]
    Ready,
    Waiting,
    Stuck,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Done,
    /// It was not done, and no attempt ever will.
    Refused,
    /// This attempt did nothing, and another may.
    Failed,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// The wait that the last move asked for is over.
    Due,
    Reply {
        step: usize,
        action: Action,
        attempt: u32,
        outcome: Outcome,
    },
    Retry,
    Abort,
}

/// What an event has brought about.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Move {
    /// The event for the log, unless it was only the end of a pause.
    pub cause: Option<&'static str>,
    /// The command that the new state names must be sent.
    pub send: bool,
    /// When [`Event::Due`] is to come. It replaces any earlier wait.
    pub wait: Option<Duration>,
}

impl State {
    /// An event that does not apply leaves the state as it is, and gets the reason.
    pub fn handle(&mut self, steps: &[Step], event: Event) -> Result<Move, &'static str> {
        let (cause, next) = match (event, self.phase) {
            (_, Phase::Ended) => return Err("it has ended"),
            (Event::Due, Phase::Ready) => return Ok(self.send(steps)),
            (Event::Due, Phase::Waiting) => ("timed out", self.fail(steps)),
            (Event::Due, Phase::Stuck) => return Err("it is stuck"),
            (Event::Reply { step, action, attempt, outcome }, _) => {
                if (step, action) != (self.step, self.action) || self.attempt == 0 {
                    return Err("it does not wait for that step");
                }
                match outcome {
                    Outcome::Done => ("done", self.advance(steps)),
                    Outcome::Refused if self.is_refusable(steps) => {
                        ("refused", self.go_back(steps, self.step + 1))
                    }
                    _ if attempt == self.attempt && self.phase == Phase::Waiting => {
                        ("failed", self.fail(steps))
                    }
                    _ => return Err("it does not wait for that attempt"),
                }
            }
            (Event::Retry, Phase::Stuck) => {
                self.tries = 0;
                ("retried", self.send(steps))
            }
            (Event::Retry, _) => return Err("it is not stuck"),
            (Event::Abort, _) if self.action == Action::Compensate => {
                return Err("it is being compensated already");
            }
            (Event::Abort, _) if self.attempt == 0 => ("aborted", self.go_back(steps, self.step)),
            (Event::Abort, _) if self.can_turn_back(steps) => ("aborted", self.go_back(steps, self.step + 1)),
            (Event::Abort, _) => return Err("it is, or may be, past its point of no return"),
        };
        Ok(Move { cause: Some(cause), ..next })
    }

    pub fn status(&self) -> &'static str {
        match (self.phase, self.action) {
            (Phase::Stuck, _) => "stuck",
            (Phase::Ended, Action::Do) => "done",
            (Phase::Ended, Action::Compensate) => "compensated",
            (_, Action::Do) => "running",
            (_, Action::Compensate) => "compensating",
        }
    }

    pub fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    pub fn is_stuck(&self) -> bool {
        self.phase == Phase::Stuck
    }

    /// Whether the saga can take no for an answer.
    pub fn is_refusable(&self, steps: &[Step]) -> bool {
        self.action == Action::Do && !steps[..self.step].iter().any(|done| done.point_of_no_return)
    }

    /// Whether it can go back without knowing what became of this step.
    fn can_turn_back(&self, steps: &[Step]) -> bool {
        let step = &steps[self.step];
        self.is_refusable(steps) && (step.compensation.is_some() || !step.point_of_no_return)
    }

    fn send(&mut self, steps: &[Step]) -> Move {
        (self.attempt, self.tries, self.phase) = (self.attempt + 1, self.tries + 1, Phase::Waiting);
        Move { send: true, wait: Some(steps[self.step].timeout), ..Move::default() }
    }

    fn fail(&mut self, steps: &[Step]) -> Move {
        let retry = &steps[self.step].retry;
        let allowed = if self.action == Action::Do { retry.attempts } else { retry.compensation_attempts };
        if self.tries < allowed {
            self.phase = Phase::Ready;
            let pause = retry.backoff.saturating_mul(2_u32.saturating_pow(self.tries - 1));
            Move { wait: Some(pause.min(retry.max_backoff)), ..Move::default() }
        } else if self.can_turn_back(steps) {
            self.go_back(steps, self.step + 1)
        } else {
            self.phase = Phase::Stuck;
            Move::default()
        }
    }

    fn advance(&mut self, steps: &[Step]) -> Move {
        match self.action {
            Action::Do => {
                self.enter(steps, Action::Do, Some(self.step + 1).filter(|next| *next < steps.len()))
            }
            Action::Compensate => self.go_back(steps, self.step),
        }
    }

    /// Compensates the last of the first `begun` steps that has a compensation.
    fn go_back(&mut self, steps: &[Step], begun: usize) -> Move {
        self.enter(
            steps,
            Action::Compensate,
            steps[..begun].iter().rposition(|step| step.compensation.is_some()),
        )
    }

    /// Without a step to go to, the saga ends.
    fn enter(&mut self, steps: &[Step], action: Action, step: Option<usize>) -> Move {
        *self = Self { step: step.unwrap_or(self.step), action, phase: Phase::Ended, ..Self::default() };
        step.map_or_else(Move::default, |_| self.send(steps))
    }
}
