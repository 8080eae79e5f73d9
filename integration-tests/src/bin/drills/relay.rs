//! Starts, interrupts and stops walpost's processes, and notes what each run has shown.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use integration_tests::{Finished, Process, holds_within};
use nix::sys::signal::Signal;

use crate::{
    config::Who,
    drill::Drill,
    history::{Backfill, Blow, Id, Interrupt, Moment},
    journal::{Run, Time, Verdict, fail, now},
    outbox::{Progress, Unseen},
};

/// walpost's backends. The drill and the application connect as the superuser.
const BACKENDS: &str = "FROM pg_stat_activity WHERE datname = current_database() AND usename <> 'postgres'";

pub struct Running {
    pub process: Process,
    /// Its place among the journal's runs.
    run: usize,
}

pub struct Ended {
    pub finished: Finished,
    /// The blow, if its moment came before the process ended.
    pub struck: Option<Blow>,
}

impl Ended {
    /// Whether a signal has ended it before its work was done.
    pub fn was_cut_short(&self) -> bool {
        matches!(self.struck, Some(Blow::Sigterm | Blow::Sigkill))
            && matches!(self.finished.code, 1 | -9 | -15)
    }
}

impl Drill {
    /// Runs a command to its end.
    pub fn walpost(&mut self, who: Who, arguments: &[&str], interrupt: Option<Interrupt>) -> Verdict<Ended> {
        let process = Process::spawn(&mut self.command(who, arguments));
        self.await_end(process, interrupt)
    }

    fn await_end(&mut self, mut process: Process, interrupt: Option<Interrupt>) -> Verdict<Ended> {
        let mut struck = None;
        if let Some(Interrupt(blow, moment)) = interrupt
            && self.await_moment(&mut process, moment)
        {
            self.report.interrupts += 1;
            self.strike(&process, blow);
            struck = Some(blow);
        }
        if !holds_within(self.deadline, || !process.is_running()) {
            self.note(&process.log());
            return fail("walpost hangs", format!("it has not exited within {:?}", self.deadline));
        }
        let finished = process.wait();
        self.note(
            &format!("{}{}\nexit {}", finished.stderr, finished.stdout.trim_end(), finished.code)
                .replace("\n\n", "\n"),
        );
        Ok(Ended { finished, struck })
    }

    /// False if the process ends first.
    fn await_moment(&mut self, process: &mut Process, moment: Moment) -> bool {
        let start = Instant::now();
        let ends = matches!(moment, Moment::Sending).then(|| self.recorder.ends());
        while process.is_running() && start.elapsed() < self.deadline {
            let has_come = match moment {
                Moment::AfterMillis(millis) => start.elapsed() > Duration::from_millis(millis),
                Moment::Scanning => {
                    self.db.holds(&format!("SELECT bool_or(wait_event = 'PgSleep') {BACKENDS}"))
                }
                Moment::Sending => Some(self.recorder.ends()) != ends,
            };
            if has_come {
                return process.is_running();
            }
            // The kit's waits are too coarse to hit a moment.
            std::thread::sleep(Duration::from_millis(5));
        }
        false
    }

    fn strike(&mut self, process: &Process, blow: Blow) {
        self.note(&format!("{blow:?}"));
        match blow {
            Blow::Sigterm => process.signal(Signal::SIGTERM),
            Blow::Sigkill => process.signal(Signal::SIGKILL),
            Blow::CancelStatements => self.db.run(&format!("SELECT pg_cancel_backend(pid) {BACKENDS}")),
            Blow::TerminateBackends => self.db.run(&format!("SELECT pg_terminate_backend(pid) {BACKENDS}")),
        }
    }

    fn spawn_run(&mut self, who: Who, drain: bool) -> Running {
        let flag = self.service(who).backfill_flag;
        let at_least_once = self.service(who).at_least_once;
        let mut run = Run { began: now(), ended: Time::MAX, at_least_once, ..Run::default() };
        for id in self.configured(who) {
            let outbox = self.outbox(id);
            if outbox.progress == Progress::New {
                outbox.progress = Progress::Tried;
            }
            outbox.was_published = true;
            outbox.least_backfill =
                outbox.least_backfill.min(flag.or(outbox.backfill).unwrap_or(Backfill::All));
            run.filters.insert(id, outbox.filter);
        }
        if who == Who::Main {
            for outbox in self.outboxes.values_mut() {
                outbox.passed_over |= outbox.was_published && !outbox.configured;
            }
        }
        self.journal.runs.push(run);
        let mut arguments = vec!["run"];
        arguments.extend(drain.then_some("--drain"));
        arguments.extend(flag.iter().flat_map(|choice| ["--backfill", choice.word()]));
        Running {
            process: Process::spawn(&mut self.command(who, &arguments)),
            run: self.journal.runs.len() - 1,
        }
    }

    fn end_run(&mut self, running: Running, interrupt: Option<Interrupt>) -> Verdict<Ended> {
        let ended = self.await_end(running.process, interrupt)?;
        let run = &mut self.journal.runs[running.run];
        run.ended = now();
        run.broken |= ended.struck.is_some_and(|blow| blow != Blow::Sigterm)
            || !matches!(ended.finished.code, 0 | 1)
            || ended.finished.stderr.contains("trying again");
        Ok(ended)
    }

    pub fn note_broken_session(&mut self) {
        if let Some(relay) = &self.relay {
            self.journal.runs[relay.run].broken = true;
        }
    }

    /// Starts the relay, and does what it says until it streams.
    pub fn start(&mut self) -> Verdict<bool> {
        if self.relay.is_some() {
            return Ok(false);
        }
        loop {
            let mut running = self.spawn_run(Who::Main, false);
            let process = &mut running.process;
            let answers = holds_within(self.deadline, || {
                !process.is_running() || process.log().contains("relaying from slot")
            });
            if process.is_running() {
                self.relay = Some(running);
                if !answers {
                    return fail("walpost hangs", format!("it does not stream within {:?}", self.deadline));
                }
                self.established = true;
                self.note_published();
                return Ok(true);
            }
            let ended = self.end_run(running, None)?;
            self.follow(Who::Main, &ended.finished)?;
        }
    }

    /// If the relay has ended by itself, does what it says and starts it again.
    pub fn attend(&mut self) -> Verdict {
        if let Some(running) = self.relay.take_if(|relay| !relay.process.is_running()) {
            let ended = self.end_run(running, None)?;
            self.follow(Who::Main, &ended.finished)?;
            self.start()?;
        }
        Ok(())
    }

    pub fn catch_up(&mut self) -> Verdict<bool> {
        loop {
            let Some(mut relay) = self.relay.take() else { return Ok(false) };
            let time = now();
            // With this, only the relay can have moved the slot to the end.
            self.writer.write_to_all();
            let end = Some(self.db.wal_end());
            let run = relay.run;
            let answers = holds_within(self.deadline, || {
                !relay.process.is_running() || self.confirmed(&self.main.slot) >= end
            });
            self.relay = Some(relay);
            if !answers {
                return fail("walpost hangs", format!("it has not caught up within {:?}", self.deadline));
            }
            if self.confirmed(&self.main.slot) >= end {
                self.note_caught_up(Who::Main, run, time)?;
                return Ok(true);
            }
            self.attend()?;
        }
    }

    /// Sends SIGTERM, and says whether a relay was running.
    pub fn stop(&mut self) -> Verdict<bool> {
        self.strike_relay(Blow::Sigterm)
    }

    pub fn strike_relay(&mut self, blow: Blow) -> Verdict<bool> {
        let Some(mut relay) = self.relay.take() else { return Ok(false) };
        if relay.process.is_running() {
            self.strike(&relay.process, blow);
        }
        if matches!(blow, Blow::CancelStatements | Blow::TerminateBackends) {
            self.relay = Some(relay);
            self.note_broken_session();
            return Ok(true);
        }
        let run = relay.run;
        let finished = self.end_run(relay, None)?.finished;
        match finished.code {
            0 => self.note_clean_end(run),
            -9 if blow == Blow::Sigkill => {}
            // It gives up on a batch that the damage keeps it from finishing.
            1 if !self.causes.is_empty() => self.journal.runs[run].broken = true,
            // The next start has to say it again.
            _ => self.judge_stop(Who::Main, &finished)?,
        }
        Ok(true)
    }

    /// Does what `run --drain` says until it is done, or until the interrupt has ended it.
    pub fn drain(&mut self, who: Who, mut interrupt: Option<Interrupt>) -> Verdict<bool> {
        if who == Who::Main {
            self.stop()?;
        }
        loop {
            let running = self.spawn_run(who, true);
            let run = running.run;
            let ended = self.end_run(running, interrupt)?;
            if ended.was_cut_short() {
                return Ok(true);
            }
            if ended.finished.code == 0 {
                self.journal.runs[run].drained = true;
                self.service(who).backfill_flag = None;
                // A drain that exits 0 in spite of a signal is the oracle's to judge, and may have made no slot.
                self.established |= who == Who::Main && self.confirmed(&self.main.slot).is_some();
                self.note_caught_up(who, run, self.journal.runs[run].began)?;
                self.note_clean_end(run);
                return Ok(true);
            }
            if ended.struck.is_some() {
                interrupt = None;
            }
            self.follow(who, &ended.finished)?;
        }
    }

    /// The run has shown that it got past all that was committed before `time`.
    fn note_caught_up(&mut self, who: Who, run: usize, time: Time) -> Verdict {
        let Run { began, drained, .. } = self.journal.runs[run];
        for id in self.configured(who) {
            if drained && self.outbox(id).progress < Progress::Backfilled {
                self.outbox(id).owed.rows = self.rows_to_backfill(id);
            }
            let outbox = self.outbox(id);
            outbox.unseen = Unseen::default();
            let no_backfill = !outbox.is_table() || outbox.least_backfill == Backfill::None;
            if drained || no_backfill || outbox.progress == Progress::Backfilled {
                outbox.progress = Progress::Backfilled;
                self.journal.runs[run].caught_up.insert(id, time);
            } else {
                outbox.progress = Progress::Known;
            }
        }
        if who == Who::Second {
            self.outbox(Id::Other).owed.stream_from.get_or_insert_with(now);
            return Ok(());
        }
        // A `recover` that was cut short may have stored a gap, which needs its cause.
        if self.recover_ended != 0 {
            self.list_gaps()?;
            self.recover_ended = 0;
        }
        self.causes.retain(|cause| cause.at > began);
        if self.causes.is_empty() {
            for reread in &mut self.journal.rereads {
                reread.until.get_or_insert(began);
            }
        }
        self.moved = false;
        self.publication_altered = false;
        self.note_published();
        Ok(())
    }

    fn note_clean_end(&mut self, run: usize) {
        if self.causes.is_empty() {
            for (id, time) in self.journal.runs[run].caught_up.clone() {
                self.outbox(id).delivered_until = time;
            }
        }
    }

    /// A row that is still there when the backfill is over was there for it, or is the stream's.
    fn rows_to_backfill(&self, id: Id) -> BTreeSet<u64> {
        let outbox = &self.outboxes[&id];
        let condition = match outbox.least_backfill {
            _ if !outbox.is_table() => return BTreeSet::new(),
            Backfill::None => "false",
            Backfill::Pending => "pending",
            Backfill::All => "true",
        };
        let uids = self.db.column(&format!("SELECT uid FROM {} WHERE {condition}", outbox.table));
        uids.iter().map(|uid| uid.parse().unwrap()).collect()
    }
}
