//! Repairs as the runbook says, and notes what the oracle needs to judge that.

use serde_json::Value;

use crate::{
    config::Who,
    drill::Drill,
    history::Interrupt,
    journal::{Repair, Time, Verdict, fail, now},
    operator::error,
};

impl Drill {
    /// Closes every gap that a repair can. Unknown rows are sent too, if the history can explain them.
    pub fn repair(&mut self, interrupt: Option<Interrupt>) -> Verdict<bool> {
        self.get_working()?;
        self.open_gaps.clear();
        let mut audit = self.run_repair(false, interrupt)?;
        self.report.repairs += usize::from(!audit["closed_gaps"].as_array().is_none_or(Vec::is_empty));
        let outboxes = audit["outboxes"].as_array().cloned().unwrap_or_default();
        if outboxes.iter().any(|found| found["unknown_in_gaps"].as_u64() > Some(0)) {
            if !self.may_be_unknown {
                return fail("rows are unknown although Kafka has all that was sent", audit.to_string());
            }
            self.report.forced_repairs += 1;
            audit = self.run_repair(true, None)?;
        }
        let count = |member: &str| audit[member].as_array().map_or(0, Vec::len);
        if count("open_gaps") > count("beyond_repair") {
            return fail("a repair leaves a gap open", audit.to_string());
        }
        Ok(true)
    }

    /// A repair that is cut short is run again.
    fn run_repair(&mut self, is_forced: bool, mut interrupt: Option<Interrupt>) -> Verdict<Value> {
        let filters = self.configured(Who::Main).iter().map(|id| (*id, self.outboxes[id].filter)).collect();
        self.journal.repairs.push(Repair { began: now(), ended: Time::MAX, filters, is_forced });
        let mut arguments = vec!["verify", "--repair", "--json"];
        arguments.extend(is_forced.then_some("--include-unknown"));
        loop {
            let ended = self.walpost(Who::Main, &arguments, interrupt.take())?;
            if let (0 | 1, Ok(audit)) = (ended.finished.code, serde_json::from_str(&ended.finished.stdout)) {
                self.journal.repairs.last_mut().unwrap().ended = now();
                return Ok(audit);
            }
            if !ended.was_cut_short() {
                return fail("a repair fails", error(&ended.finished));
            }
        }
    }

    /// Notes the rows that the main service's tables still have.
    pub fn note_retained_rows(&mut self) {
        for id in self.configured(Who::Main) {
            let outbox = &self.outboxes[&id];
            if outbox.is_table() {
                let uids = self.db.column(&format!(
                    "SELECT uid FROM ONLY {0} UNION SELECT uid FROM {0} WHERE {1}",
                    outbox.table, self.setup.partitioned
                ));
                self.journal.retained.extend(uids.iter().map(|uid| uid.parse::<u64>().unwrap()));
            }
        }
    }
}
