//! Tells which stored outbox each section of the config is. A table's OID decides, and its name counts
//! only where the OID cannot.

use std::collections::{HashMap, HashSet};

use super::observed::{Observed, ObservedTable};
use crate::{
    Source,
    formats::state::{OutboxState, Phase, State},
};

/// Puts the config's outboxes first and in its order, with a new state for each that has none.
pub fn align(state: &mut State, seen: &Observed) {
    let mut ids: HashSet<_> = state.outboxes.iter().map(|outbox| outbox.id.clone()).collect();
    let starting = state.checkpoint.starting;
    let is_table_gone = |outbox: &OutboxState| outbox.table().is_some_and(|oid| seen.table(oid).is_none());
    state.outboxes.retain(|outbox| !(outbox.has_left() && is_table_gone(outbox)));

    let by_table: HashMap<_, _> =
        state.outboxes.iter().enumerate().filter_map(|(at, outbox)| Some((outbox.table()?, at))).collect();
    // Tables that have traded names would get each other's sections, so for them the name decides.
    let sections: HashSet<_> = seen.sources.iter().map(|(source, _)| source.to_string()).collect();
    let in_use = state.outboxes.iter().filter(|outbox| !outbox.has_left() && sections.contains(&outbox.name));
    let kept_names: HashSet<_> = in_use.map(|outbox| outbox.name.clone()).collect();
    let mut stored: Vec<_> = state.outboxes.drain(..).map(Some).collect();
    let by_oid = |(source, oid): &(Source, Option<u32>)| {
        let name = source.to_string();
        stored[*by_table.get(oid.as_ref()?)?].take_if(|outbox| {
            outbox.name == name || !kept_names.contains(&name) || !kept_names.contains(&outbox.name)
        })
    };
    let found: Vec<_> = seen.sources.iter().map(by_oid).collect();
    for ((source, _), found) in seen.sources.iter().zip(found) {
        let name = source.to_string();
        let mut by_name = || {
            let named =
                stored.iter_mut().filter(|outbox| outbox.as_ref().is_some_and(|outbox| outbox.name == name));
            named.min_by_key(|outbox| outbox.as_ref().is_some_and(OutboxState::has_left))?.take()
        };
        let outbox = found
            .or_else(&mut by_name)
            .unwrap_or_else(|| OutboxState::new(unused_id(&name, &mut ids), String::new()));
        state.outboxes.push(OutboxState { name, ..outbox });
    }
    // An outbox that was never owed an event may be taken out of the config again.
    let is_owed =
        |outbox: &OutboxState| !starting && (outbox.phase != Phase::Undecided || outbox.held.is_some());
    state.outboxes.extend(stored.into_iter().flatten().filter(is_owed));
}

fn unused_id(name: &str, ids: &mut HashSet<String>) -> String {
    let numbered = (2..).map(|number| format!("{name}#{number}"));
    [name.to_owned()]
        .into_iter()
        .chain(numbered)
        .find(|id| ids.insert(id.clone()))
        .expect("there is always another")
}

/// The relation of the config's outbox number `at`, in an aligned state: the table that has its name or,
/// if none does, the table that had it.
pub fn table_of<'a>(state: &State, seen: &'a Observed, at: usize) -> Option<&'a ObservedTable> {
    let named = seen.sources[at].1.and_then(|oid| seen.table(oid));
    let known = state.outboxes[at].table().and_then(|oid| seen.table(oid));
    named.filter(|named| named.is_table()).or(known).or(named)
}

/// Makes what the server shows the state that later looks are compared with. Says whether that changed it.
pub fn remember_catalog(state: &mut State, seen: &Observed) -> bool {
    let mut changed = state.publication != seen.publication;
    state.publication.clone_from(&seen.publication);
    for at in 0..seen.sources.len() {
        let now = table_of(state, seen, at).map(|table| &table.membership);
        if state.outboxes[at].membership.as_ref() != now {
            state.outboxes[at].membership = now.cloned();
            changed = true;
        }
    }
    changed
}
