//! Turns accepted alarms into gaps, and the state into one from which the relay can go on.

use super::{
    alarm::{Alarm, Fault},
    conditions::passed_over_of,
    identity::{remember_catalog, table_of},
    observed::{Observed, ObservedTable},
};
use crate::{
    Commit, Lsn, Moment, Position, Source,
    formats::state::{Foreign, Gap, OutboxState, Phase, State},
};

/// The server once all is mended.
pub struct Mended<'a> {
    pub seen: &'a Observed,
    /// Where the slot stands.
    pub start: Lsn,
    /// The slot is the one that was there before.
    pub slot_kept: bool,
    /// The stream is whole for every transaction that this does not show.
    pub until: Moment,
}

/// `state` is aligned. Returns the new gaps, which the state has too.
pub fn accept(state: &mut State, alarms: &[Alarm], mended: &Mended) -> Vec<Gap> {
    let known = state.gaps.len();
    if alarms.iter().any(Alarm::voids_positions) {
        forget_transaction_ids(state);
    }
    for at in 0..state.outboxes.len() {
        let causes: Vec<_> = alarms.iter().filter(|alarm| touches(alarm, state, mended.seen, at)).collect();
        if causes.is_empty() {
            continue;
        }
        let outbox = &mut state.outboxes[at];
        if outbox.has_left() && at >= mended.seen.sources.len() {
            // No event is owed to it now, but it must not come back as if it had missed none.
            outbox.damage = Some(format!(
                "{} was not in the config when a gap was accepted ({})",
                outbox.name, causes[0]
            ));
        } else {
            record_gap(state, at, &causes, mended);
        }
    }
    state.checkpoint.sent_runs.clear();
    rebase(state, alarms, mended);
    state.gaps[known..].to_vec()
}

/// In another history they mean other transactions.
fn forget_transaction_ids(state: &mut State) {
    state.checkpoint.last_foreign_gap = state.checkpoint.last_gap;
    state.checkpoint.sent_below = 0;
    for outbox in &mut state.outboxes {
        outbox.owed_from = None;
        outbox.mapped_from.take_if(|xid| *xid > 0);
    }
}

/// Whether the alarm means that events of outbox number `at` may be missing.
fn touches(alarm: &Alarm, state: &State, seen: &Observed, at: usize) -> bool {
    match alarm {
        Alarm::Outbox { at: faulty, .. } => *faulty == at,
        Alarm::PublicationAltered { .. } | Alarm::InsertsUnpublished { .. } => match seen.sources.get(at) {
            Some((source, _)) => matches!(source, Source::Table(_)),
            None => state.outboxes[at].table().is_some(),
        },
        _ => alarm.leaves_gap(),
    }
}

fn record_gap(state: &mut State, at: usize, causes: &[&Alarm], mended: &Mended) {
    let has = |wanted: &[Fault]| {
        causes.iter().any(|alarm| matches!(alarm, Alarm::Outbox { fault, .. } if wanted.contains(fault)))
    };
    let leaves = has(&[Fault::LeftOut]);
    // The rest of such a backfill is never sent.
    let abandons_backfill = state.outboxes[at].needs_scan() && has(&[Fault::LeftOut, Fault::Replaced]);
    let unbounded = abandons_backfill || causes.iter().any(|alarm| alarm.voids_positions());
    let mut from = state.whole_of(&state.outboxes[at]).filter(|_| !unbounded).cloned();
    if has(&[Fault::PassedOver, Fault::Replaced]) {
        for foreign in passed_over_of(state, mended.seen, at) {
            let first = state.passed_over[&foreign].clone();
            // What came before an outbox left is delivered, or lies in an earlier gap.
            if !state.outboxes[at].has_left() {
                from = from.zip(first).map(|(a, b)| if a.lsn <= b.lsn { a } else { b });
            }
            if foreign != Foreign::OtherPrefixes {
                state.passed_over.remove(&foreign);
            }
        }
    }

    // A new table's rows can be copies of delivered ones.
    let sent_below = from.as_ref().filter(|_| !has(&[Fault::Gone, Fault::Replaced]));
    let sent_below = sent_below.map(|from| sent_past(state, at, from));
    // Any other cause can have kept some of a transaction's rows out of the stream.
    let is_read_in_full = from.is_some()
        && causes.iter().all(|alarm| alarm.is_about_slot())
        && was_sending(&state.outboxes[at])
        && state.outboxes[at].held.is_none();
    let sent_runs = if is_read_in_full { state.checkpoint.sent_runs.clone() } else { Vec::new() };
    // If a table was only replaced, the slot has all of the old one's rows.
    let is_old_table =
        state.outboxes[at].table().is_some() && !(causes.len() == 1 && has(&[Fault::Replaced]));
    let table = match mended.seen.sources.get(at) {
        Some(_) if !is_old_table => table_of(state, mended.seen, at).map(ObservedTable::oid),
        _ => state.outboxes[at].table(),
    };
    let position = state.position_of(&state.outboxes[at]);
    let outbox = &mut state.outboxes[at];
    state.checkpoint.last_gap += 1;
    state.gaps.push(Gap {
        id: state.checkpoint.last_gap,
        outbox: outbox.name.clone(),
        outbox_id: outbox.id.clone(),
        table,
        cause: causes.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "),
        accepted_at: mended.until.time,
        from: from.clone(),
        until: mended.until.clone(),
        sent_below,
        sent_runs,
        mark: outbox.mark.clone(),
    });
    outbox.had_gap = true;
    outbox.damage = None;
    outbox.forget_uncleaned();
    if leaves {
        outbox.held = None;
        outbox.phase = Phase::Left { since: Some(mended.until.clone()) };
    } else if outbox.has_left() {
        outbox.bring_back(position);
    } else if abandons_backfill {
        outbox.phase = Phase::Streaming;
    }
}

/// A bound on the rows that outbox number `at` has sent although `from` does not show them. There are
/// none after a clean stop, and a moment's worth after a crash.
fn sent_past(state: &State, at: usize, from: &Moment) -> u64 {
    let (outbox, checkpoint) = (&state.outboxes[at], &state.checkpoint);
    let sent_later = checkpoint.sent.is_some_and(|sent| sent.transaction.commit_lsn >= from.lsn)
        || checkpoint.sent_below > from.snapshot.xmax();
    if was_sending(outbox) && sent_later { checkpoint.sent_below } else { 0 }
}

fn was_sending(outbox: &OutboxState) -> bool {
    outbox.begins.is_some() && !outbox.has_left()
}

/// Makes the state one of this server, with the stream starting where the slot stands.
pub fn rebase(state: &mut State, alarms: &[Alarm], Mended { seen, start, slot_kept, .. }: &Mended) {
    let checkpoint = &mut state.checkpoint;
    let void = alarms.iter().any(Alarm::voids_positions);
    if void || !slot_kept {
        checkpoint.sent = match alarms[0] {
            // All that lies before the fork was sent.
            Alarm::Forked { fork: Some(fork), .. } if *slot_kept => Some(Commit::before(fork)),
            _ => None,
        };
        checkpoint.idle = *start;
        checkpoint.resumed_from = *start;
        checkpoint.undecodable_until = None;
    }
    if void {
        checkpoint.whole = None;
    }
    checkpoint.idle = checkpoint.idle.max(*start);
    checkpoint.resumed_from = checkpoint.resumed_from.max(*start);
    checkpoint.history = seen.history.clone();
    checkpoint.server = seen.server.clone();
    checkpoint.starting = false;

    let sent = checkpoint.sent.as_ref().map(Commit::position).unwrap_or_default();
    for (at, outbox) in state.outboxes.iter_mut().enumerate() {
        if void || !slot_kept {
            outbox.begins = Some(outbox.begins.map_or(sent, |begins| begins.min(sent)));
            outbox.held.take_if(|held| sent < held.after || !slot_kept);
        }
        if let Some(held) = &mut outbox.held {
            held.after = held.after.max(Position::before(*start));
        }
        if at < seen.sources.len() {
            outbox.begins.get_or_insert(sent);
        }
    }
    remember_catalog(state, seen);
}
