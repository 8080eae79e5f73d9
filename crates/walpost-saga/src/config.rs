//! The `[[saga]]` section of the config, and the definition that it makes.

use std::{collections::HashSet, time::Duration};

use serde::{Deserialize, Serialize};
use walpost_core::{Error, Result, check_topic};

/// With the limits on the input and on each result, a command stays under Kafka's usual 1 MB.
const MOST_STEPS: usize = 32;
/// Each attempt adds to the saga's log.
const MOST_ATTEMPTS: u32 = 100;
const LONGEST_WAIT: Duration = Duration::from_secs(366 * 24 * 60 * 60);

/// One section, as it is written.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SagaConfig {
    pub name: String,
    #[serde(default)]
    pub step: Vec<Step>,
}

/// Steps are stored in this form, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub name: String,
    pub topic: String,
    /// The topic of the command that undoes it.
    pub compensation: Option<String>,
    #[serde(default = "usual_timeout", with = "humantime_serde")]
    pub timeout: Duration,
    #[serde(default)]
    pub retry: Retry,
    #[serde(default)]
    pub point_of_no_return: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retry {
    pub attempts: u32,
    pub compensation_attempts: u32,
    #[serde(with = "humantime_serde")]
    pub backoff: Duration,
    #[serde(with = "humantime_serde")]
    pub max_backoff: Duration,
}

impl Default for Retry {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { attempts: 3, compensation_attempts: 10, backoff: seconds(1), max_backoff: seconds(60) }
    }
}

fn usual_timeout() -> Duration {
    Duration::from_secs(30)
}

/// A saga whose steps are known to make sense.
#[derive(Clone, Debug)]
pub struct Definition {
    pub(crate) name: String,
    pub(crate) steps: Vec<Step>,
}

impl Definition {
    pub fn parse_all(sections: &[SagaConfig]) -> Result<Vec<Self>> {
        require_names("saga", sections.iter().map(|saga| &saga.name))?;
        let parse = |SagaConfig { name, step }: &SagaConfig| {
            require_sense(step).map_err(|error| error.context(format!("saga {name}")))?;
            Ok(Self { name: name.clone(), steps: step.clone() })
        };
        sections.iter().map(parse).collect()
    }

    pub(crate) fn topics(&self) -> impl Iterator<Item = &String> {
        self.steps.iter().flat_map(|step| [&step.topic].into_iter().chain(&step.compensation))
    }
}

fn require_sense(steps: &[Step]) -> Result<()> {
    if !(1..=MOST_STEPS).contains(&steps.len()) {
        return Err(Error::config(format!("it has {} steps", steps.len()))
            .help(format!("give it 1 to {MOST_STEPS} [[saga.step]] sections")));
    }
    require_names("step", steps.iter().map(|step| &step.name))?;
    let mut past_return = false;
    for Step { name, topic, compensation, timeout, retry, point_of_no_return } in steps {
        let refuse = |why: &str| Error::config(format!("step {name}: {why}"));
        [topic]
            .into_iter()
            .chain(compensation)
            .try_for_each(|topic| check_topic(topic))
            .map_err(|why| refuse(&why))?;
        if past_return && (compensation.is_some() || *point_of_no_return) {
            return Err(refuse("it comes after the point of no return, and is never undone")
                .help("remove its compensation and its point_of_no_return, or move it ahead"));
        }
        if [retry.attempts, retry.compensation_attempts]
            .iter()
            .any(|count| !(1..=MOST_ATTEMPTS).contains(count))
        {
            return Err(refuse("its attempts are out of range").help(format!("use 1 to {MOST_ATTEMPTS}")));
        }
        if timeout.is_zero() || *timeout.max(&retry.max_backoff) > LONGEST_WAIT {
            return Err(refuse("its timeout or max_backoff is out of range")
                .help("use more than 0s, and at most 366d"));
        }
        past_return |= point_of_no_return;
    }
    Ok(())
}

fn require_names<'a>(kind: &str, names: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut taken = HashSet::new();
    for name in names {
        if name.len() > 100 || check_topic(name).is_err() {
            return Err(Error::config(format!("{name:?} is no {kind} name"))
                .help("use 1 to 100 letters, digits, '.', '_' and '-'"));
        }
        if !taken.insert(name) {
            return Err(Error::config(format!("two {kind}s are named {name}")).help("give each its own name"));
        }
    }
    Ok(())
}
