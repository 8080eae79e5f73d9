//! Applies entries in transactions, and decides what a failure means.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use tokio::time::sleep;
use tracing::{debug, error, info, warn};
use walpost_core::{Error, Result, outbox::OnBadEvent};
use walpost_postgres::Connection;

use crate::{
    Handler, Settings,
    metrics::Meters,
    record::{Entry, Lane},
    store::{
        self,
        offsets::{self, Turn},
        seen,
    },
};

/// How often a record that stops its partition is tried again, since its handler may be mended.
const RETRY_STOPPED: Duration = Duration::from_secs(2);
/// From this many records on, it pays to assume that none is a repeat.
const BULK: usize = 200;
/// After a repeat, this many transactions expect more.
const WARY_TURNS: u32 = 20;

pub struct Writer<'a, H> {
    pub connection: Connection,
    handler: &'a mut H,
    settings: &'a Settings,
    meters: &'a Meters,
    /// The most entries in the next transaction. Halving it at a failure finds the record at fault.
    span: usize,
    wary: u32,
    pub stops: Vec<Stop>,
}

/// A partition that waits behind a bad record.
pub struct Stop {
    pub lane: Arc<Lane>,
    pub error: Error,
    /// The bad record, and what had been polled behind it when the feed paused.
    entries: Vec<Entry>,
    since: Instant,
}

enum Fault {
    /// It lost against another transaction, or took too long.
    Contention,
    /// The data was refused, by a type, a constraint or the function.
    Record,
    /// The server or the set-up is at fault, and would fail any record.
    Session,
}

impl Fault {
    fn of(error: &Error) -> Self {
        let Some(origin) = &error.origin else { return Self::Session };
        match (origin.sqlstate.as_str(), origin.sqlstate.get(..2).unwrap_or("XX")) {
            ("55P03" | "57014", _) | (_, "40") => Self::Contention,
            (
                _,
                "08" | "0A" | "25" | "28" | "3D" | "3F" | "42" | "53" | "55" | "57" | "58" | "72" | "F0"
                | "HV" | "XX",
            ) => Self::Session,
            _ => Self::Record,
        }
    }
}

impl<'a, H: Handler> Writer<'a, H> {
    pub fn new(
        connection: Connection,
        handler: &'a mut H,
        settings: &'a Settings,
        meters: &'a Meters,
    ) -> Self {
        Self { connection, handler, settings, meters, span: settings.batch, wary: 0, stops: Vec::new() }
    }

    /// Returns once each entry is applied, set aside, or waiting in a stopped partition.
    pub async fn write(&mut self, mut entries: Vec<Entry>) -> Result<()> {
        self.stops.retain(|stop| !stop.lane.revoked.load(Relaxed));
        for stop in &mut self.stops {
            stop.entries.extend(entries.extract_if(.., |entry| Arc::ptr_eq(&entry.lane, &stop.lane)));
        }
        let stopped = self.work_off(entries).await?;
        stopped.iter().for_each(|stop| error!("{}", stop.error));
        self.stops.extend(stopped);

        let due: Vec<_> = self.stops.extract_if(.., |stop| stop.since.elapsed() > RETRY_STOPPED).collect();
        for Stop { lane, entries, error, .. } in due {
            self.span = 1;
            match self.work_off(entries).await?.pop() {
                Some(again) => {
                    if again.error != error {
                        error!("{}", again.error);
                    }
                    self.stops.push(again);
                }
                None => {
                    lane.stopped.store(false, Relaxed);
                    info!("{lane} goes on");
                }
            }
        }
        self.meters.stopped.set(self.stops.len() as i64);
        Ok(())
    }

    async fn work_off(&mut self, mut entries: Vec<Entry>) -> Result<Vec<Stop>> {
        let (mut done, mut stops, mut contended) = (0, Vec::new(), 0);
        // The error of the next entry, once that is known to be a dead letter.
        let mut verdict = None;
        while done < entries.len() {
            let chunk = &entries[done..entries.len().min(done + self.span)];
            let error = match self.transact(chunk, verdict.as_ref()).await {
                Ok(()) => {
                    (done, contended, verdict) = (done + chunk.len(), 0, None);
                    self.span = self.settings.batch.min(self.span * 2);
                    continue;
                }
                Err(error) if matches!(Fault::of(&error), Fault::Session) => return Err(error),
                Err(error) => error,
            };
            self.connection.query("ROLLBACK").await?;
            self.span = chunk.len().div_ceil(2);
            match (Fault::of(&error), chunk) {
                (Fault::Contention, _) => {
                    contended += 1;
                    self.back_off(contended, &error).await;
                }
                (_, [Entry { content: None, .. }]) => return Err(error),
                (_, [_]) if verdict.is_some() => return Err(error),
                (_, [_]) if self.settings.on_bad_event == OnBadEvent::DeadLetter => verdict = Some(error),
                (_, [entry]) => {
                    offsets::note_stop(&mut self.connection, &self.settings.group, entry, &reason(&error))
                        .await?;
                    let (lane, error) = (entry.lane.clone(), self.stop_error(entry, &error));
                    lane.stopped.store(true, Relaxed);
                    let entries =
                        entries.extract_if(done.., |entry| Arc::ptr_eq(&entry.lane, &lane)).collect();
                    stops.push(Stop { lane, error, entries, since: Instant::now() });
                }
                _ => {}
            }
        }
        Ok(stops)
    }

    /// One transaction. With a `verdict`, the records are set aside and not applied.
    async fn transact(&mut self, entries: &[Entry], verdict: Option<&Error>) -> Result<()> {
        let (connection, Settings { group, id_retention, .. }) = (&mut self.connection, self.settings);
        let (turn, records, offered) = loop {
            let (turn, unapplied) = Turn::begin(connection, group, entries).await?;
            let mut records: Vec<_> = unapplied.filter_map(Entry::record).collect();
            let offered = records.len();
            match records.iter().filter(|record| record.event_id.is_some()).count() {
                0 => {}
                BULK.. if self.wary == 0 => match seen::assume_new(connection, &records, *id_retention).await
                {
                    Err(error) if error.is("23505") => {
                        self.wary = WARY_TURNS;
                        connection.query("ROLLBACK").await?;
                        continue;
                    }
                    outcome => outcome?,
                },
                _ => seen::keep_new(connection, &mut records, *id_retention).await?,
            }
            break (turn, records, offered);
        };
        let repeats = offered - records.len();
        self.wary = if repeats > 0 { WARY_TURNS } else { self.wary.saturating_sub(1) };
        match (verdict, records.first()) {
            (_, None) => {}
            (Some(error), Some(record)) => {
                store::dead_letter(connection, group, record, &reason(error)).await?
            }
            (None, _) => self.handler.apply(connection, &records).await?,
        }
        turn.commit(connection).await?;

        self.meters.repeats.inc_by(repeats as u64);
        match (verdict, records.len()) {
            (_, 0) => {}
            (Some(error), _) => {
                warn!("{}; it is in walpost.inbox_dead_letters", self.refusal(&entries[0], error));
                self.meters.dead_letters.inc();
            }
            (None, applied) => {
                self.handler.committed();
                self.meters.applied.inc_by(applied as u64);
            }
        }
        Ok(())
    }

    async fn back_off(&self, failures: u32, error: &Error) {
        self.meters.retries.inc();
        if failures.is_multiple_of(20) {
            warn!("inbox {}: {error}; still trying", self.settings.group);
        } else {
            debug!("{error}; trying again");
        }
        sleep(Duration::from_millis(fastrand::u64(..=1 << failures.min(10)))).await;
    }

    /// The server's own words may quote the record, so only their code is given.
    fn refusal(&self, entry: &Entry, error: &Error) -> String {
        let Entry { lane, offset, .. } = entry;
        format!(
            "group {} cannot apply offset {offset} in {lane} (SQLSTATE {})",
            self.settings.group,
            code(error)
        )
    }

    fn stop_error(&self, entry: &Entry, error: &Error) -> Error {
        Error::halt(format!("{}, so that partition is stopped", self.refusal(entry, error)))
            .detail(offsets::WHERE_THE_REASON_IS)
            .help(r#"mend the table or the function, or set on_bad_event = "dead-letter""#)
    }
}

fn code(error: &Error) -> &str {
    error.origin.as_ref().map_or("", |origin| &origin.sqlstate)
}

fn reason(error: &Error) -> String {
    format!("{}: {}", code(error), error.message.trim_start_matches("PostgreSQL: "))
}
