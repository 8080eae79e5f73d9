//! What the engine makes of the stream: which events are sent, held, only cleaned up, or passed over.

use std::time::Instant;

use super::{Action, Duty, End, Engine};
use crate::{
    Commit, Error, Lsn, Moment, Position, Result, Snapshot,
    decoder::{Change, Event},
    formats::state::{Foreign, Held},
    guards::Alarm,
};

/// Applications can make up any number of prefixes, of any length.
const MOST_PREFIXES: usize = 100;
const LONGEST_PREFIX: usize = 200;

impl Engine {
    /// Whether the server has more to send at once.
    pub fn set_behind(&mut self, behind: bool) {
        self.pacing.behind = behind;
    }

    pub fn receive(&mut self, change: &Change) -> Result<Duty> {
        match change {
            Change::Begin(transaction) => {
                self.reading.begin(*transaction).map_err(|alarm| self.halt(alarm))?
            }
            Change::Commit(end) => {
                if let Some(transaction) = self.reading.commit(*end) {
                    self.delivered.read(&mut self.state.checkpoint, transaction.xid);
                }
                self.pacing.note_commit();
            }
            // Events that follow a change to the publication must not overtake those that it dropped.
            Change::Described => self.require_look(self.reading.lsn()),
            Change::Event(event) => return Ok(self.duty(event)),
            Change::ForeignInsert(commit, table) => self.pass_over(*commit, Foreign::Table(*table)),
            Change::ForeignMessage(commit, prefix) => self.pass_over(*commit, self.foreign_prefix(prefix)),
            Change::Nothing => {}
        }
        Ok(Duty::Nothing)
    }

    pub fn keepalive(&mut self, lsn: Lsn, urgent: bool, now: Instant) -> Result<()> {
        self.reading.keepalive(lsn).map_err(|alarm| self.halt(alarm))?;
        if urgent {
            self.heartbeat(now);
        }
        Ok(())
    }

    /// An event with the duty to be sent is in the open batch, or set aside there.
    pub fn event_sent(&mut self, outbox: usize, commit: Commit, bytes: usize, now: Instant) {
        let sent = &mut self.state.checkpoint.sent;
        if sent.is_none_or(|sent| sent.position() < commit.position()) {
            *sent = Some(commit);
        }
        self.delivered
            .sent(&mut self.state.checkpoint, self.seen.moment.snapshot.widen(commit.transaction.xid));
        if let Some(held) = &mut self.state.outboxes[outbox].held {
            held.after = commit.position();
            self.entries_changed = true;
        }
        self.has_events = true;
        self.pacing.note_event(bytes, now);
    }

    /// pgoutput says that the publication did not exist here. With `fatal`, it has ended the stream.
    pub fn publication_was_missing(&mut self, fatal: bool) {
        match self.state.checkpoint.undecodable_until.filter(|until| self.reading.lsn() < *until) {
            Some(_) if !fatal => {}
            Some(until) => {
                self.reading.skip_to(until);
                // What is held lies in the same gap, and would bring the stream back here.
                self.state.outboxes.iter_mut().for_each(|outbox| outbox.held = None);
                self.entries_changed = true;
                self.end(End::Advance);
            }
            None => {
                let alarm = Alarm::PublicationWasMissing { publication: self.seen.publication_name.clone() };
                self.end(End::Failed(self.halt(alarm)));
            }
        }
    }

    fn duty(&mut self, Event { outbox: at, commit, mapper, row }: &Event) -> Duty {
        let position = commit.position();
        let outbox = &self.state.outboxes[*at];
        if Some(position) <= outbox.begins {
            return Duty::Nothing;
        }
        if position <= self.state.position_of(outbox) {
            if position.commit_lsn < self.state.checkpoint.resumed_from {
                return Duty::Nothing;
            }
            return self.clean_if_delivered(*at, mapper, row);
        }
        if !self.backfills.holds(*at) {
            return Duty::Send;
        }
        self.backfills.hold(*at, position.commit_lsn, || mapper.identity(row));
        if outbox.held.is_none() {
            let after = Position { ordinal: position.ordinal - 1, ..position };
            self.state.outboxes[*at].held = Some(Held { after, whole: self.state.checkpoint.whole.clone() });
            self.entries_changed = true;
        }
        Duty::Nothing
    }

    /// Remembers it, so that adding its outbox later cannot hide the loss.
    fn pass_over(&mut self, commit: Commit, foreign: Foreign) {
        let checkpoint = &self.state.checkpoint;
        let is_new = checkpoint.sent.is_none_or(|sent| sent.position() < commit.position());
        if is_new && !self.state.passed_over.contains_key(&foreign) {
            let brief =
                |whole: &Moment| Moment { snapshot: Snapshot::below(whole.snapshot.xmin()), ..whole.clone() };
            self.state.passed_over.insert(foreign, checkpoint.whole.as_ref().map(brief));
            self.entries_changed = true;
        }
    }

    fn foreign_prefix(&self, prefix: &[u8]) -> Foreign {
        let name = prefix.split(|&byte| byte == b'{').next().unwrap_or_default();
        let foreign = Foreign::Prefix(String::from_utf8_lossy(name).into_owned());
        let known = &self.state.passed_over;
        let has_room = || known.range(Foreign::Prefix(String::new())..).count() < MOST_PREFIXES;
        if name.len() <= LONGEST_PREFIX && (known.contains_key(&foreign) || has_room()) {
            foreign
        } else {
            Foreign::OtherPrefixes
        }
    }

    pub(super) fn require_look(&mut self, lsn: Lsn) {
        if lsn > self.confirmer.checked().max(self.look_needed) {
            self.look_needed = lsn;
            self.actions.push_back(Action::Look { flush: false });
        }
    }

    fn halt(&self, alarm: Alarm) -> Error {
        Alarm::halt(&[alarm], &self.seen)
    }
}
