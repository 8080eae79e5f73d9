//! The one loop: stream, decode, map, send; seal and store; clean up; confirm.
//!
//! An LSN is confirmed once three things have passed it: the stored checkpoint, the clean-up, and
//! a look at the catalog that raised no alarm.

use std::ops::ControlFlow;

use tokio::{
    sync::{Notify, mpsc, watch},
    time::{Instant, sleep_until},
};
use tracing::{info, warn};
use walpost_core::{
    Error, Lsn, Result,
    checkpoint::Checkpoint,
    guards::{self, Alarm, Observed},
    ledger::Confirmable,
    reading::Reading,
    row::Row,
};
use walpost_postgres::{
    catalog, publication, slot,
    stream::{Chunk, Event, Stream},
};

use super::{
    End, Orders, Session,
    janitor::{self, Chores, SetAside},
    pacing::Pacing,
    sweep,
    timing::Timing,
};
use crate::{
    Until,
    decoder::{Change, Decoder, Target},
    meters::Meters,
    post::{Fate, Post},
    prepared::Prepared,
    seat::{Desk, Seat},
};

/// Reading pauses while this many rows wait for their clean-up.
const CLEANUP_BACKLOG: i64 = 500_000;

/// Why the loop ends in good order.
enum Exit {
    Done,
    /// The next event cannot be sent, or a guard has raised an alarm.
    Stopped(Error),
    /// The WAL up to here cannot be decoded, and a person has accepted its loss.
    Leap(Lsn),
}

type Step = Result<ControlFlow<Exit>>;
const GO_ON: Step = Ok(ControlFlow::Continue(()));

pub(super) async fn run(session: Session<'_>, orders: &Orders) -> Result<End> {
    let Session { seat: Seat { mut leader, desk }, post, checkpoint, outboxes } = session;
    let Desk { primary, mut connection, observer, cluster } = desk;
    let cleans = outboxes.iter().any(Prepared::cleans_at_once);
    let set_aside =
        if cleans { leader.holding(SetAside::read(&cluster)).await? } else { SetAside::default() };
    let goal = match orders.until {
        Until::Drained => Some(catalog::horizon(&mut connection).await?),
        Until::Stopped => None,
    };
    let (pid, stream) = (leader.pid(), leader.stream().await?);
    // Only now that the slot is ours can no one else move it.
    let seen = observer.observe(&mut connection).await?;
    let start = seen.slot.as_ref().and_then(|slot| slot.confirmed).unwrap_or_default();

    let (look_now, meters) = (Notify::new(), &orders.meters);
    meters.cleanup_backlog.set(0);
    let (looks_in, looks) = watch::channel(seen);
    let (chores_in, chores_out) = mpsc::unbounded_channel();
    let (cleaned_in, cleaned) = watch::channel(Confirmable::default());
    let (sweep_in, sweep) = watch::channel(sweep::Report::new(&checkpoint));
    let mut relay = Loop {
        reading: Reading::new(start, checkpoint.sent),
        pacing: Pacing::new(cluster.kafka.config.delivery, post.bytes),
        stream,
        post,
        checkpoint,
        outboxes: &outboxes,
        set_aside,
        look_now: &look_now,
        looks,
        checked: Lsn::default(),
        open: Chores::default(),
        sealed: Chores::default(),
        chores: chores_in,
        meters,
        timing: Timing::default(),
        stored: Confirmable::default(),
        cleaned,
        sweep,
    };
    if let ControlFlow::Break(Exit::Stopped(alarm)) = relay.examine()? {
        return Err(alarm);
    }
    info!("relaying from slot {} at {start}", primary.postgres.slot);
    let exit = tokio::select! {
        biased;
        Err(error) = super::watch::run(&mut connection, &observer, pid, &look_now, looks_in) => return Err(error),
        Err(error) = janitor::run(&primary, &outboxes, chores_out, cleaned_in, meters) => return Err(error),
        Err(error) = sweep::run(&primary, &cluster, &outboxes, sweep_in, meters) => return Err(error),
        exit = relay.run(orders, goal) => exit?,
    };
    let Loop { stream, mut post, mut checkpoint, .. } = relay;
    if let Exit::Leap(lsn) = exit {
        checkpoint.idle = checkpoint.idle.max(lsn);
        post.courier.commit(walpost_kafka::checkpoints::records(Some(&checkpoint))).await?;
        slot::advance(&mut primary.connect().await?, &primary.postgres.slot, lsn).await?;
        return Err(Error::transient(format!("passed over the accepted gap, up to {lsn}")));
    }
    let closed = stream.close().await;
    match exit {
        Exit::Stopped(error) => Ok(End::of(&mut post, Some(error))),
        _ => closed.map(|()| End::of(&mut post, None)),
    }
}

struct Loop<'a, 'k> {
    stream: Stream,
    reading: Reading,
    pacing: Pacing,
    post: Post<'k>,
    checkpoint: Checkpoint,
    outboxes: &'a [Prepared],
    set_aside: SetAside,

    look_now: &'a Notify,
    looks: watch::Receiver<Observed>,
    /// No DDL below this LSN has raised an alarm.
    checked: Lsn,

    /// The rows of the ledger's two batches that are to be cleaned up.
    open: Chores,
    sealed: Chores,
    chores: mpsc::UnboundedSender<(Chores, Confirmable)>,

    meters: &'a Meters,
    timing: Timing,

    stored: Confirmable,
    cleaned: watch::Receiver<Confirmable>,
    sweep: watch::Receiver<sweep::Report>,
}

impl Loop<'_, '_> {
    async fn run(&mut self, orders: &Orders, goal: Option<Lsn>) -> Result<Exit> {
        let mut decoder = Decoder::new(self.outboxes);
        let mut stop = std::pin::pin!(orders.stop.cancelled());
        let exit = loop {
            let seal_at = self.pacing.seal_at(self.reading.in_transaction()).filter(|_| self.may_seal());
            let step = tokio::select! {
                biased;
                () = &mut stop, if !self.pacing.is_closing() => { self.pacing.close(); GO_ON }
                outcome = self.post.courier.progress() => outcome.map(ControlFlow::Continue),
                Ok(()) = self.looks.changed() => {
                    self.post.courier.refresh_routes().await;
                    self.pacing.heartbeat();
                    self.examine()
                }
                Ok(()) = self.cleaned.changed() => GO_ON,
                Ok(()) = self.sweep.changed() => GO_ON,
                chunk = self.stream.next(), if self.meters.cleanup_backlog.get() < CLEANUP_BACKLOG => self.read(chunk?, &mut decoder).await,
                () = sleep_until(seal_at.unwrap_or_else(Instant::now)), if seal_at.is_some() => GO_ON,
            };
            if let ControlFlow::Break(exit) = step? {
                break exit;
            }
            let reached = goal.zip(self.reading.through()).is_some_and(|(goal, read)| read.lsn() >= goal);
            if reached && self.sweep.borrow().swept || self.post.skipped.is_some() {
                self.pacing.close();
            }
            if let ControlFlow::Break(exit) = self.seal_if_due(self.stream.is_dry())? {
                break exit;
            }
            self.confirm();
        };
        self.wrap_up(exit).await
    }

    async fn read(&mut self, chunk: Chunk, decoder: &mut Decoder<'_>) -> Step {
        self.pacing.note_chunk(chunk.behind);
        for event in chunk {
            let data = match event {
                Ok(Event::Data(data)) => data,
                Ok(Event::Keepalive { lsn, urgent }) => {
                    self.reading.keepalive(lsn).map_err(|alarm| self.stop_at(alarm))?;
                    urgent.then(|| self.pacing.heartbeat());
                    continue;
                }
                Ok(Event::Warning(warning)) if !publication::was_missing(&warning) => {
                    warn!("{warning}");
                    continue;
                }
                Ok(Event::Warning(_)) if self.accepted_gap().is_some() => continue,
                Ok(Event::Warning(error)) | Err(error) if publication::was_missing(&error) => {
                    return Ok(ControlFlow::Break(self.undecodable()));
                }
                // Whatever is wrong with the slot, the guards of the next session say it better.
                Ok(Event::Warning(error)) | Err(error) => return Err(Error::transient(error.message)),
            };
            let step = match decoder.decode(&data)? {
                Change::Begin(transaction) => {
                    self.reading.begin(transaction).map_err(|alarm| self.stop_at(alarm))?;
                    continue;
                }
                Change::Ours(target, row) => self.send(target, row).await?,
                Change::Foreign => {
                    self.reading.change();
                    continue;
                }
                // Events that follow a change to the publication must not overtake those it dropped.
                Change::Described => self.check_through(self.reading.commit_lsn()).await?,
                Change::Commit(end) => {
                    self.reading.commit(end);
                    self.pacing.note_commit(self.post.bytes);
                    ControlFlow::Continue(())
                }
                Change::Nothing => continue,
            };
            // A chunk seldom ends where a batch should, and new topics can make one take long.
            let step = if step.is_continue() { self.seal_if_due(false)? } else { step };
            if step.is_break() {
                return Ok(step);
            }
        }
        // Lets the socket be read between chunks.
        if !self.stream.is_dry() {
            tokio::task::yield_now().await;
        }
        GO_ON
    }

    async fn send(&mut self, Target { outbox, mapper }: &mut Target, mut row: Row<'_>) -> Step {
        let commit = self
            .reading
            .change()
            .ok_or_else(|| Error::transient("PostgreSQL sent a row outside a transaction"))?;
        row.commit = Some(commit);
        if self.checkpoint.outboxes[*outbox].since.is_some_and(|since| commit.transaction.commit_lsn < since)
        {
            return GO_ON;
        }
        let cleans = self.outboxes[*outbox].cleans_at_once();
        let delivered = if self.reading.was_sent(commit) {
            cleans && self.set_aside.was_delivered(mapper, &row)
        } else {
            let fate = self.post.send(mapper, &row).await?;
            if let Fate::Stopped(error) = fate {
                return Ok(ControlFlow::Break(Exit::Stopped(error)));
            }
            if !matches!(fate, Fate::LeftOut) {
                self.reading.mark_sent(commit);
                self.pacing.note_event();
                self.timing.sent(commit);
            }
            matches!(fate, Fate::Sent)
        };
        if delivered && cleans {
            self.open.add(*outbox, mapper, &row);
        }
        GO_ON
    }

    fn may_seal(&self) -> bool {
        !self.post.courier.is_committing() && self.reading.through().is_some()
    }

    /// `dry` says that all that has come from the server is dealt with.
    fn seal_if_due(&mut self, dry: bool) -> Step {
        if self.pacing.is_due(self.reading.in_transaction(), dry, self.post.bytes) {
            if self.pacing.is_closing() {
                return Ok(ControlFlow::Break(Exit::Done));
            }
            if self.may_seal() {
                self.seal()?;
            }
        }
        GO_ON
    }

    fn seal(&mut self) -> Result<()> {
        let Some(read) = self.reading.through() else { return Ok(()) };
        self.confirm();
        let advanced = read.lsn() > self.checkpoint.idle || read.lsn() >= self.checked;
        self.checkpoint.advance(self.reading.sent(), read);
        self.timing.seal(std::mem::take(&mut self.post.counts), advanced, &mut self.checkpoint);
        self.sweep.borrow().store_in(&mut self.checkpoint);
        self.sealed = std::mem::take(&mut self.open);
        self.pacing.note_seal(self.post.bytes);
        self.post.courier.seal(read, walpost_kafka::checkpoints::records(Some(&self.checkpoint)))
    }

    /// Hands a stored batch to the janitor, and confirms what it has passed on.
    fn confirm(&mut self) {
        if let Some(stored) = self.post.courier.take_stored() {
            self.stored = stored;
            self.pacing.note_stored();
            self.meters.cleanup_backlog.inc_by(self.sealed.rows() as i64);
            self.timing.stored(self.meters, &self.checkpoint);
            self.chores.send((std::mem::take(&mut self.sealed), stored)).ok();
        }
        if self.post.courier.is_delivered() {
            self.timing.delivered(self.meters);
        }
        self.stream.confirm(self.cleaned.borrow_and_update().at_most(self.checked));
    }

    /// Holds the latest look at the server against the checkpoint.
    fn examine(&mut self) -> Step {
        let seen = self.looks.borrow_and_update();
        let alarms = guards::running_alarms(&self.checkpoint, &seen);
        if alarms.first().is_some_and(Alarm::is_about_slot) && self.checked > Lsn::default() {
            // We lost the slot, perhaps to a new leader. A fresh checkpoint will tell.
            return Err(Error::transient("the slot is no longer ours"));
        }
        if !alarms.is_empty() {
            return Ok(ControlFlow::Break(Exit::Stopped(Alarm::stop(&alarms, &seen))));
        }
        guards::remember_catalog(&mut self.checkpoint, &seen);
        self.checked = seen.wal_end;
        self.timing.looked(&seen);
        GO_ON
    }

    async fn check_through(&mut self, lsn: Lsn) -> Step {
        while self.checked < lsn {
            self.look_now.notify_one();
            self.looks.changed().await.map_err(|_| Error::transient("the watch has ended"))?;
            if let stop @ ControlFlow::Break(_) = self.examine()? {
                return Ok(stop);
            }
        }
        GO_ON
    }

    /// Stores, cleans up and confirms all that was read.
    async fn wrap_up(&mut self, exit: Exit) -> Result<Exit> {
        self.post.courier.settle().await?;
        self.seal()?;
        self.post.courier.settle().await?;
        self.confirm();
        while self.meters.cleanup_backlog.get() > 0 || *self.cleaned.borrow_and_update() < self.stored {
            self.cleaned.changed().await.map_err(|_| Error::transient("the janitor has ended"))?;
        }
        let checked = self.check_through(self.stored.lsn()).await?;
        self.confirm();
        Ok(match (exit, checked) {
            (Exit::Done | Exit::Leap(_), ControlFlow::Break(alarm)) => alarm,
            (exit, _) => exit,
        })
    }

    fn accepted_gap(&self) -> Option<Lsn> {
        let read = self.reading.through().unwrap_or_default().lsn();
        self.checkpoint.gap.filter(|until| read < *until)
    }

    fn undecodable(&self) -> Exit {
        self.accepted_gap().map(Exit::Leap).unwrap_or_else(|| {
            let publication = self
                .checkpoint
                .publication
                .as_ref()
                .map(|publication| publication.name.clone())
                .unwrap_or_default();
            Exit::Stopped(self.stop_at(Alarm::PublicationWasMissing { publication }))
        })
    }

    fn stop_at(&self, alarm: Alarm) -> Error {
        Alarm::stop(&[alarm], &self.looks.borrow())
    }
}
