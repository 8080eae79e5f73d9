//! The one way from a row to Kafka, whether it is streamed, backfilled, replayed, repaired or
//! redriven, and the one place that decides what becomes of an event that cannot be sent.

use jiff::Timestamp;
use tracing::warn;
use walpost_core::{
    Error, Record, Result,
    letter::{self, Body, Letter},
    mapping::Mapper,
    outbox::OnBadEvent,
    row::Row,
};
use walpost_kafka::{Outcome, Sink};

use crate::meters::Counts;

/// Marks an event that comes out of order, with the job that sent it.
pub const LATE: &str = "walpost.late";
pub const REPLAY: &str = "replay";

pub struct Post<'a> {
    pub courier: Sink<'a>,
    /// The bytes of all records so far.
    pub bytes: usize,
    /// What was sent since they were last taken.
    pub counts: Counts,
    /// Set aside the next event that cannot be sent, whatever the config says.
    pub skip_next: bool,
    pub skipped: Option<Letter>,
    late: Option<Late>,
    record: Record,
}

struct Late {
    job: &'static str,
    topic: Option<String>,
}

pub enum Fate {
    Sent,
    /// The filter says that the row is no event.
    LeftOut,
    SetAside,
    /// Nothing was sent for it, and nothing after it may be. Commit what came before.
    Stopped(Error),
}

impl<'a> Post<'a> {
    pub fn new(courier: Sink<'a>) -> Self {
        Self {
            courier,
            bytes: 0,
            counts: Counts::default(),
            skip_next: false,
            skipped: None,
            late: None,
            record: Record::default(),
        }
    }

    /// For a job that sends events again, to their own topics or to `topic`.
    pub fn late(courier: Sink<'a>, job: &'static str, topic: Option<&str>) -> Self {
        Self { late: Some(Late { job, topic: topic.map(Into::into) }), ..Self::new(courier) }
    }

    pub async fn send(&mut self, mapper: &mut Mapper, row: &Row<'_>) -> Result<Fate> {
        let topic = self.late.as_ref().and_then(|late| late.topic.as_deref());
        let outcome = match mapper.map_to(topic, row, &mut self.record) {
            Ok(false) => return Ok(Fate::LeftOut),
            Ok(true) => {
                self.late.iter().for_each(|late| self.record.headers.push(LATE).set(late.job.as_bytes()));
                self.courier.send(&self.record, mapper.outbox.partitioner).await?
            }
            Err(bad) => Outcome::Bad(bad),
        };
        match outcome {
            Outcome::Sent => {
                let size = self.record.size();
                self.counts.add(&self.record.topic, size);
                self.bytes += size;
                // A replay is a second copy, perhaps for another topic.
                if mapper.outbox.delete_after().is_some()
                    && self.late.as_ref().is_none_or(|late| late.job != REPLAY)
                {
                    self.courier.receipts.add(&mapper.outbox.name(), mapper, row);
                }
                Ok(Fate::Sent)
            }
            unsent => Box::pin(self.handle_unsent(unsent, mapper, row)).await,
        }
    }

    async fn handle_unsent(&mut self, outcome: Outcome, mapper: &Mapper, row: &Row<'_>) -> Result<Fate> {
        const SKIP: &str = "`walpost dead-letters skip` sets just this event aside";
        let name = mapper.describe(row);
        let event = format!("event {name} of {}", mapper.outbox.source);
        // A layout that does not fit is the config's fault, and would dead-letter every event.
        let by_policy = mapper.outbox.on_bad_event == OnBadEvent::DeadLetter
            && self.late.is_none()
            && mapper.fits().is_ok();
        let asked = self.skip_next && !(by_policy && matches!(outcome, Outcome::Bad(_)));
        let reason = match outcome {
            Outcome::Sent => return Ok(Fate::Sent),
            Outcome::Bad(why) if by_policy || asked => why.0,
            Outcome::Blocked(error) if asked => error.message,
            Outcome::Bad(why) => {
                let help = match (&self.late, mapper.fits()) {
                    (Some(_), _) => "mend the mapping or the topic, and run this again".into(),
                    (_, Err(_)) => format!(
                        "the table had other columns then: name both, as in {{new ?? old}}; or {SKIP}"
                    ),
                    (_, Ok(())) => format!(
                        "mend the mapping or the topic; or {SKIP}, and on_bad_event = \"dead-letter\" all like it"
                    ),
                };
                let error = Error::halt(format!("{event} cannot be sent: {why}"))
                    .detail("all before it are delivered, and none after it");
                return Ok(Fate::Stopped(error.help(help)));
            }
            Outcome::Blocked(error) if self.late.is_some() => {
                return Ok(Fate::Stopped(error.context(format!("{event} waits"))));
            }
            Outcome::Blocked(error) => {
                return Ok(Fate::Stopped(error.context(format!("{event} waits")).detail(SKIP)));
            }
        };
        warn!("{event} is set aside as a dead letter: {reason}");
        let scanned = || {
            format!(
                "row-{:016x}",
                mapper.identity(row) as u64 ^ xxhash_rust::xxh3::xxh3_64(mapper.outbox.name().as_bytes())
            )
        };
        let letter = Letter {
            version: letter::VERSION,
            id: row.commit.map_or_else(scanned, |commit| commit.position().to_string()),
            outbox: mapper.outbox.name(),
            row: mapper.fingerprint(row),
            event: name,
            reason,
            set_aside_at: Timestamp::now(),
            commit: row.commit,
            bytes: 0,
            part: 0,
            parts: 0,
        };
        self.bytes += self.courier.set_aside(letter.clone(), &Body::new(&mapper.columns, row)).await?;
        self.counts.dead_letters += 1;
        if asked {
            (self.skip_next, self.skipped) = (false, Some(letter));
        }
        Ok(Fate::SetAside)
    }
}
