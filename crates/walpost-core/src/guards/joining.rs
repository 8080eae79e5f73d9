//! Gives each outbox of the config the phase and the position with which a session begins.

use super::resume::Verdict;
use crate::{
    formats::state::{BackfillProgress, Phase},
    outbox::{Backfill, Outbox},
};

/// `has_key` says whether the outbox's table has a key, without which it cannot be backfilled.
pub fn join(verdict: &mut Verdict, at: usize, config: &Outbox, has_key: bool) {
    let position = verdict.state.position_of(&verdict.state.outboxes[at]);
    let outbox = &mut verdict.state.outboxes[at];
    if outbox.has_left() {
        outbox.bring_back(position);
    }
    let begins = outbox.begins.get_or_insert(position);
    // Today's filter says nothing of which earlier rows were sent, so they are not cleaned up.
    if outbox.selection.replace(config.selection()).is_some_and(|earlier| earlier != config.selection()) {
        *begins = position.max(*begins);
        outbox.forget_uncleaned();
        outbox.owed_from = None;
    }
    if outbox.mapping.replace(config.mapping_hash()).is_some_and(|earlier| earlier != config.mapping_hash()) {
        outbox.mapped_from = None;
    }
    outbox.mark = config.mark().map(str::to_owned);

    let chosen = match config.backfill {
        _ if config.table().is_none() => Some(Backfill::None),
        // The slot's last reader has sent the old rows, unless the user says otherwise.
        None | Some(Backfill::Initial) if verdict.adopts => Some(Backfill::None),
        // Without a key it is refused, but only if it has rows.
        Some(Backfill::Initial) => has_key.then_some(Backfill::All),
        chosen => chosen,
    };
    if outbox.needs_scan() && matches!(chosen, Some(Backfill::None | Backfill::Pending)) {
        outbox.owed_from = None;
    }
    match (&mut outbox.phase, chosen) {
        (_, None) | (Phase::Streaming | Phase::Left { .. }, _) => {}
        (phase, Some(Backfill::None)) => *phase = Phase::Streaming,
        (Phase::Backfilling(progress), Some(rows)) => progress.rows = rows,
        (phase @ Phase::Undecided, Some(rows)) => *phase = Phase::Backfilling(BackfillProgress::new(rows)),
    }
}
