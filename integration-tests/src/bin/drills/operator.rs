//! The operator, who reads the `help:` line of a walpost that has stopped, and does what it says.

use integration_tests::Finished;

use crate::{
    config::Who,
    drill::Drill,
    history::{Backfill, Mapping},
    journal::{Verdict, fail, now},
    outbox::Progress,
};

/// Several changes can wait at once, and each may take a message or two.
const MOST_REMEDIES: u32 = 10;

const ACCEPT_GAP: &[&str] = &["recover", "--accept-gap"];
const RECOVER: &[&str] = &["recover"];

/// The error that a process ended with.
pub fn error(finished: &Finished) -> &str {
    finished.stderr[finished.stderr.rfind("\nerror: ").unwrap_or(0)..].trim()
}

fn help(finished: &Finished) -> &str {
    error(finished).lines().find_map(|line| line.trim().strip_prefix("help: ")).unwrap_or_default()
}

fn sql_in(help: &str) -> Option<&str> {
    let sql = help.split_once("run: ").map_or(help, |(_, sql)| sql);
    (sql.ends_with(';') && sql.starts_with(|first: char| first.is_ascii_uppercase())).then_some(sql)
}

/// The `recover` command that is named first.
fn recover_in(help: &str) -> Option<&'static [&'static str]> {
    help.split('`').skip(1).step_by(2).find_map(|command| match command {
        "walpost recover" => Some(RECOVER),
        "walpost recover --accept-gap" => Some(ACCEPT_GAP),
        _ => None,
    })
}

impl Drill {
    fn wants_default(&self, finished: &Finished) -> bool {
        help(finished).contains("??")
            && self.outboxes.values().any(|outbox| outbox.mapping == Mapping::NewColumn)
    }

    fn is_backfilled(&self, who: Who) -> bool {
        self.configured(who).iter().all(|id| self.outboxes[id].progress == Progress::Backfilled)
    }

    /// Fails unless the history has given walpost a reason to stop like this.
    pub fn judge_stop(&self, who: Who, finished: &Finished) -> Verdict {
        let damaged = who == Who::Main && !self.causes.is_empty();
        let asks_for_recover = who == Who::Main && recover_in(help(finished)).is_some();
        let needless_question = help(finished).contains("--backfill") && self.is_backfilled(who);
        match finished.code {
            3 if damaged || self.wants_default(finished) => Ok(()),
            2 if damaged || self.moved => Ok(()),
            2 if !asks_for_recover && !needless_question => Ok(()),
            2 | 3 => fail("a false alarm", error(finished)),
            code => fail("an unexpected exit", format!("exit {code}: {}", error(finished))),
        }
    }

    /// Does what a relay that has stopped asks for.
    pub fn follow(&mut self, who: Who, finished: &Finished) -> Verdict {
        let Some(mut recover) = self.prepare(who, finished)? else { return Ok(()) };
        loop {
            let interrupt = self.recover_interrupt.take();
            let ended = self.walpost(who, recover, interrupt)?;
            self.recover_ended = now();
            if ended.finished.code == 0 {
                return self.note_recovered(recover == ACCEPT_GAP);
            }
            if !ended.was_cut_short() && self.prepare(who, &ended.finished)? == Some(ACCEPT_GAP) {
                recover = ACCEPT_GAP;
            }
        }
    }

    /// Does all that the help says but `recover`, which it returns if that is asked for.
    fn prepare(&mut self, who: Who, finished: &Finished) -> Verdict<Option<&'static [&'static str]>> {
        self.judge_stop(who, finished)?;
        self.remedies += 1;
        if self.remedies > MOST_REMEDIES {
            return fail("the remedies do not lead to a working relay", error(finished));
        }
        if finished.code == 3 {
            self.report.halts += 1;
        } else {
            self.report.refusals += 1;
        }

        let help = help(finished);
        if who == Who::Second && help.contains("--slot") {
            let slot = format!("{}_second", self.name);
            self.service(who).slot = slot;
            self.service(who).publication = None;
            return Ok(None);
        }
        let recover = recover_in(help);
        let mut understood = recover.is_some();
        if let Some(sql) = sql_in(help) {
            if let Err(error) = self.try_sql(sql) {
                return fail("the SQL of a remedy fails", error);
            }
            understood = true;
        }
        if let Some((_, rest)) = help.split_once("publication = \"") {
            self.service(who).publication = rest.split('"').next().map(str::to_owned);
            understood = true;
        }
        for outbox in self.outboxes.values_mut() {
            if help.contains(&format!("set table = \"{}\"", outbox.table)) {
                outbox.configured_table.clone_from(&outbox.table);
                understood = true;
            }
        }
        // The broker has made a deleted checkpoint topic again, for a relay that was writing to it.
        if help.contains("cleanup.policy to compact") {
            understood = self.compact_checkpoints();
        }
        if help.contains("--backfill") {
            let choice =
                [Backfill::None, Backfill::Pending, Backfill::All, Backfill::All][self.rng.usize(..4)];
            self.service(who).backfill_flag = Some(choice);
            understood = true;
        }
        if self.wants_default(finished) {
            for outbox in self.outboxes.values_mut().filter(|outbox| outbox.mapping == Mapping::NewColumn) {
                outbox.mapping = Mapping::NewColumnWithDefault;
            }
            understood = true;
        }
        if !understood {
            return fail("a message cannot be followed", error(finished));
        }
        Ok(recover)
    }

    /// Gets past whatever halt, refusal or backfill is due, and leaves the relay running if it was.
    pub fn get_working(&mut self) -> Verdict {
        if self.causes.is_empty() && !self.moved && self.is_backfilled(Who::Main) {
            self.catch_up()?;
            return Ok(());
        }
        let was_running = self.relay.is_some();
        self.drain(Who::Main, None)?;
        if was_running {
            self.start()?;
        }
        Ok(())
    }
}
