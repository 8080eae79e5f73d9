//! Keeps each gap that walpost ever lists, since a repair, a person or a lost checkpoint can close it.

use serde_json::Value;

use crate::{
    config::Who,
    drill::Drill,
    history::Id,
    journal::{CauseKind, Gap, Snapshot, Time, Verdict, fail},
};

impl Drill {
    pub fn note_recovered(&mut self, accepted_gap: bool) -> Verdict {
        if self.list_gaps()?.is_some() || !accepted_gap {
            return Ok(());
        }
        // A release that stores no gaps has warned of everything so far.
        let until = Snapshot::parse(&self.db.text("SELECT pg_current_snapshot()")).unwrap();
        for outbox in Id::MAIN {
            let text = "all until recover".into();
            let gap = Gap { outbox, from: None, until: until.clone(), text, earliest: 0, latest: Time::MAX };
            self.journal.gaps.push(gap);
        }
        Ok(())
    }

    /// The open gaps, or `None` from a release that has no such command.
    pub fn list_gaps(&mut self) -> Verdict<Option<Vec<Value>>> {
        let finished = self.walpost(Who::Main, &["gaps", "list", "--json"], None)?.finished;
        if finished.stderr.contains("unrecognized subcommand") {
            return Ok(None);
        }
        // A running relay can catch up in the moment before the broker deletes its checkpoint.
        if self.has_cause(CauseKind::CheckpointLost) && finished.stderr.contains("no readable checkpoint") {
            return Ok(Some(Vec::new()));
        }
        let (0, Ok(listed)) = (finished.code, serde_json::from_str::<Vec<Value>>(&finished.stdout)) else {
            return fail("the gaps cannot be listed", finished.stderr);
        };
        let texts: Vec<_> = listed.iter().map(Value::to_string).collect();
        if let Some(gone) = self.open_gaps.iter().find(|gap| !texts.contains(gap)) {
            return fail("a gap is gone though nobody closed it", gone);
        }
        for (gap, text) in listed.iter().zip(&texts) {
            if !self.journal.gaps.iter().any(|known| known.text == *text) {
                let gap = self.new_gap(gap)?;
                self.journal.gaps.push(gap);
            }
        }
        self.open_gaps = texts;
        Ok(Some(listed))
    }

    fn new_gap(&self, listed: &Value) -> Verdict<Gap> {
        let text = listed.to_string();
        let name = listed["outbox"].as_str().unwrap_or_default();
        let outbox = Id::ALL.into_iter().find(|id| name.contains(id.stem()));
        let bound = |member: &str| listed[member]["snapshot"].as_str().and_then(Snapshot::parse);
        let from = bound("from");
        let from_is_readable = from.is_some() || listed["from"].is_null();
        let (Some(outbox), Some(until), true) = (outbox, bound("until"), from_is_readable) else {
            return fail("a gap cannot be read", text);
        };
        let earliest = self.causes.iter().filter_map(|cause| cause.outboxes.get(&outbox)).min();
        let Some(&earliest) = earliest else {
            return fail(
                "a gap is wider than its cause",
                format!("nothing has touched the outbox of {text}"),
            );
        };
        Ok(Gap { outbox, from, until, text, earliest, latest: self.recover_ended })
    }

    /// Dismisses those that a repair leaves open.
    pub fn dismiss_gaps(&mut self) -> Verdict<bool> {
        self.repair(None)?;
        let listed = self.list_gaps()?.unwrap_or_default();
        for gap in &listed {
            let text = gap.to_string();
            self.journal.dismissed.extend(self.journal.gaps.iter().find(|known| known.text == text).cloned());
            let id = gap["id"].to_string();
            let finished = self.walpost(Who::Main, &["gaps", "dismiss", &id], None)?.finished;
            if finished.code != 0 {
                return fail("a gap cannot be dismissed", finished.stderr);
            }
        }
        self.open_gaps.clear();
        if let Some(gap) = self.list_gaps()?.unwrap_or_default().first() {
            return fail("a gap cannot be dismissed", format!("{gap} is still listed"));
        }
        Ok(!listed.is_empty())
    }
}
