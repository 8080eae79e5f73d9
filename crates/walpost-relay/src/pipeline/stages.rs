//! Takes a row to a judged record.

use walpost_core::{BadEvent, Mapper, Record, admit_topic, row::Row};

use crate::Relay;

/// The header of an event that comes out of order. Its value is the job that sent it.
pub const LATE: &str = "walpost.late";

/// A job that sends events out of order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Late {
    Replay,
    Repair,
    Redrive,
}

impl Late {
    pub fn name(self) -> &'static str {
        match self {
            Self::Replay => "replay",
            Self::Repair => "repair",
            Self::Redrive => "redrive",
        }
    }
}

pub struct Pipeline {
    allowed_topics: Option<Vec<String>>,
    pub late: Option<Late>,
    /// Takes the place of each event's own.
    topic: Option<String>,
    last_admitted: Option<String>,
    record: Record,
}

pub enum Judgement<'a> {
    /// The filter says that the row is no event.
    LeftOut,
    Event(&'a Record),
    Bad(BadEvent),
}

impl Pipeline {
    pub fn new(relay: &Relay) -> Self {
        let allowed_topics = relay.allowed_topics.clone();
        Self { allowed_topics, late: None, topic: None, last_admitted: None, record: Record::default() }
    }

    /// For a job that sends events to their own topics, or to `topic`.
    pub fn late(relay: &Relay, job: Late, topic: Option<&str>) -> Self {
        Self { late: Some(job), topic: topic.map(Into::into), ..Self::new(relay) }
    }

    pub fn judge(&mut self, mapper: &mut Mapper, row: &Row) -> Judgement<'_> {
        match mapper.map_to(self.topic.as_deref(), row, &mut self.record) {
            Ok(true) => {}
            Ok(false) => return Judgement::LeftOut,
            Err(bad) => return Judgement::Bad(bad),
        }
        if self.last_admitted.as_ref() != Some(&self.record.topic) {
            if let Err(why) = admit_topic(&self.record.topic, self.allowed_topics.as_deref()) {
                return Judgement::Bad(BadEvent(why));
            }
            self.last_admitted.get_or_insert_default().clone_from(&self.record.topic);
        }
        if let Some(job) = self.late {
            self.record.headers.push(LATE).set(job.name().as_bytes());
        }
        Judgement::Event(&self.record)
    }
}
