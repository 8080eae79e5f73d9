//! Judges a finished history from its journal alone. False alarms are the one thing that is judged
//! elsewhere: the operator does that as they come.

use std::collections::{BTreeMap, BTreeSet};

use crate::journal::{Event, Journal, Record, Verdict, fail};

pub fn judge(journal: &Journal) -> Verdict {
    let oracle = Oracle::new(journal);
    oracle.nothing_invented()?;
    oracle.nothing_lost()?;
    oracle.nothing_doubled()?;
    oracle.retained_rows_came()?;
    oracle.repairs_doubled_nothing()?;
    oracle.order_holds()?;
    oracle.only_delivered_rows_cleaned()?;
    oracle.gaps_are_narrow()?;
    oracle.drains_were_done()
}

struct Oracle<'a> {
    journal: &'a Journal,
    events: BTreeMap<u64, &'a Event>,
    /// Each event's records, oldest first. Late ones are left out, so that a repair hides no loss.
    copies: BTreeMap<u64, Vec<&'a Record>>,
}

/// Fails if anything was found, and shows the first and the last.
fn none_of(kind: &'static str, found: impl Iterator<Item = String>) -> Verdict {
    match found.collect::<Vec<_>>().as_slice() {
        [] => Ok(()),
        [one] => fail(kind, one),
        all @ [first, .., last] => fail(kind, format!("{} cases, from\n{first}\nto\n{last}", all.len())),
    }
}

impl<'a> Oracle<'a> {
    fn new(journal: &'a Journal) -> Self {
        let mut copies = BTreeMap::<u64, Vec<&Record>>::new();
        for record in journal.records.iter().filter(|record| !record.late) {
            copies.entry(record.uid).or_default().push(record);
        }
        for records in copies.values_mut() {
            records.sort_by_key(|record| record.sent);
        }
        Self { journal, events: journal.events.iter().map(|event| (event.uid, event)).collect(), copies }
    }

    fn nothing_invented(&self) -> Verdict {
        let records = self.journal.records.iter().filter_map(|record| {
            let Some(event) = self.events.get(&record.uid) else {
                return Some(format!("never committed: {record:?}"));
            };
            let run = self.journal.runs.iter().find(|run| run.sent(event.outbox, record));
            let why = match run {
                _ if record.key != event.key || record.value != format!("event {}", event.uid) => "altered",
                _ if record.late => return None,
                _ if event.attached && !record.backfilled => "came with a partition",
                Some(run) if run.filters[&event.outbox] == Some(event.kind) => "left out by the filter",
                Some(_) => return None,
                None => "in no running relay's config",
            };
            Some(format!("{why}: {record:?} of {event:?}"))
        });
        none_of("a record should not have been sent", records)?;
        let letters = self.journal.dead_letters.iter().map(|uid| self.events.get(uid));
        let wrong = letters.filter(|event| !event.is_some_and(|event| event.bad));
        none_of("a dead letter is no bad event", wrong.map(|event| format!("{event:?}")))
    }

    fn is_owed(&self, event: &Event) -> bool {
        let owed = &self.journal.owed[&event.outbox];
        let streamed = owed.stream_from.is_some_and(|from| event.transaction.began > from);
        !event.attached
            && (streamed || owed.rows.contains(&event.uid))
            && owed.until.is_none_or(|until| event.transaction.ended < until)
            && self.passes_filters(event)
    }

    /// Whether each run that may have been the one to deal with the event selects it.
    fn passes_filters(&self, event: &Event) -> bool {
        for run in self.journal.runs.iter().filter(|run| run.ended > event.transaction.began) {
            if run.filters.get(&event.outbox) == Some(&Some(event.kind)) {
                return false;
            }
            if run.caught_up.get(&event.outbox).is_some_and(|time| *time > event.transaction.ended) {
                break;
            }
        }
        true
    }

    fn nothing_lost(&self) -> Verdict {
        let lost = self.events.values().filter(|event| {
            self.is_owed(event)
                && !self.copies.contains_key(&event.uid)
                && !self.journal.dead_letters.contains(&event.uid)
                && !self.journal.gaps.iter().any(|gap| gap.covers(event))
        });
        none_of("an event is lost outside any gap", lost.map(|event| format!("{event:?}")))
    }

    /// Whether a lost checkpoint had the event read again after `record` was sent.
    fn was_reread(&self, event: &Event, record: &Record) -> bool {
        self.journal.rereads.iter().any(|reread| {
            event.transaction.lsn >= reread.confirmed && reread.until.is_none_or(|until| record.sent < until)
        })
    }

    fn may_come_again(&self, event: &Event, earlier: &Record) -> bool {
        let mut broken_runs = self.journal.runs.iter().filter(|run| run.at_least_once && run.broken);
        broken_runs.any(|run| run.sent(event.outbox, earlier)) || self.was_reread(event, earlier)
    }

    fn nothing_doubled(&self) -> Verdict {
        let doubled = self.copies.iter().filter_map(|(uid, copies)| {
            let event = self.events[uid];
            let pair = copies.windows(2).find(|pair| !self.may_come_again(event, pair[0]))?;
            Some(format!("{pair:?} of {event:?}"))
        });
        none_of("an event came twice", doubled)
    }

    fn retained_rows_came(&self) -> Verdict {
        let came: BTreeSet<_> = self.journal.records.iter().map(|record| record.uid).collect();
        let retained = self.journal.retained.iter().filter_map(|uid| self.events.get(uid));
        let left = retained.filter(|event| {
            let mut repairs =
                self.journal.repairs.iter().filter(|repair| repair.began > event.transaction.began);
            self.is_owed(event)
                && !came.contains(&event.uid)
                && !self.journal.dead_letters.contains(&event.uid)
                && !self.journal.dismissed.iter().any(|gap| gap.covers(event))
                && !repairs.any(|repair| repair.filters.get(&event.outbox) == Some(&Some(event.kind)))
        });
        none_of("a retained row is not in Kafka after its repair", left.map(|event| format!("{event:?}")))
    }

    fn repairs_doubled_nothing(&self) -> Verdict {
        let mut all = BTreeMap::<u64, Vec<&Record>>::new();
        self.journal.records.iter().for_each(|record| all.entry(record.uid).or_default().push(record));
        let is_forced = |record: &Record| {
            let mut forced = self.journal.repairs.iter().filter(|repair| repair.is_forced);
            forced.any(|repair| (repair.began / 1000..=repair.ended / 1000).contains(&(record.sent / 1000)))
        };
        let doubled = all.into_iter().filter_map(|(uid, mut copies)| {
            copies.sort_by_key(|record| record.sent);
            let is_wrong = |pair: &&[&Record]| {
                (pair[0].late || pair[1].late)
                    && !is_forced(pair[1])
                    && !self.may_come_again(self.events[&uid], pair[0])
            };
            Some(format!("{:?} of {:?}", copies.windows(2).find(is_wrong)?, self.events[&uid]))
        });
        none_of("a repair added a second copy", doubled)
    }

    /// Looks at first copies, within a partition, since a key moves when its topic grows.
    fn order_holds(&self) -> Verdict {
        let mut by_key = BTreeMap::<_, Vec<&Record>>::new();
        for first in self.copies.values().map(|copies| copies[0]).filter(|first| !first.backfilled) {
            by_key.entry((&first.key, first.partition)).or_default().push(first);
        }
        let pairs = by_key.values().flat_map(|records| records.windows(2));
        let swapped = pairs.filter(|pair| pair[0].offset > pair[1].offset).filter(|pair| {
            // When the slot is read again, a new filter may select what the old one left out.
            let event = self.events[&pair[0].uid];
            self.passes_filters(event) || !self.was_reread(event, pair[1])
        });
        none_of("a key's events are out of order", swapped.map(|pair| format!("{pair:?}")))
    }

    fn only_delivered_rows_cleaned(&self) -> Verdict {
        let mut first_sent = BTreeMap::new();
        for record in &self.journal.records {
            let sent = first_sent.entry(record.uid).or_insert(record.sent);
            *sent = record.sent.min(*sent);
        }
        let cleaned = self.journal.cleaned.iter();
        let early = cleaned.filter(|(uid, at)| first_sent.get(uid).is_none_or(|sent| sent > at));
        let described = early.map(|(uid, at)| format!("at {at}: {:?}", self.events.get(uid)));
        none_of("a row was cleaned up without its event being delivered", described)
    }

    fn gaps_are_narrow(&self) -> Verdict {
        let wide = self.journal.gaps.iter().filter_map(|gap| {
            let mut covered = self.events.values().filter(|event| gap.covers(event));
            covered.find_map(|event| {
                let delivered = self.copies.contains_key(&event.uid);
                if delivered && event.transaction.ended < gap.earliest {
                    return Some(format!(
                        "{} covers what was delivered before its cause: {event:?}",
                        gap.text
                    ));
                }
                let after = event.transaction.began > gap.latest;
                after.then(|| format!("{} covers what began after recover: {event:?}", gap.text))
            })
        });
        none_of("a gap is wider than its cause", wide)
    }

    fn drains_were_done(&self) -> Verdict {
        let left = self.copies.iter().filter_map(|(uid, copies)| {
            let event = self.events[uid];
            let drain = self.journal.runs.iter().find(|run| {
                run.drained && run.filters.contains_key(&event.outbox) && run.began > event.transaction.ended
            })?;
            let overdue = copies[0].sent > drain.ended
                && self.is_owed(event)
                && !self.journal.gaps.iter().any(|gap| gap.covers(event));
            overdue.then(|| format!("{event:?} came after the drain that ended at {}", drain.ended))
        });
        none_of("a drain exited 0 before it was done", left)
    }
}

#[cfg(test)]
mod tests;
