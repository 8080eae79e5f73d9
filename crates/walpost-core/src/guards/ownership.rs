//! Keeps two relays off one slot, and a relay from leaving its slot behind, by the marks in the database.

use super::observed::Observed;
use crate::{
    Error, RelayName, Result, SlotName,
    formats::{
        log::Stored,
        mark::{Mark, Status},
    },
};

/// A mark, with what the database shows of its relay.
#[derive(Clone, Debug)]
pub struct Claim {
    pub mark: Mark,
    /// `None` if a mark of version 1 gives no clue.
    pub slot: Option<SlotName>,
    pub publication: Option<String>,
    pub slot_exists: bool,
    /// A relay holds the lock of that slot.
    pub at_work: bool,
    /// For a mark of version 1, the tables of its publication.
    pub published: Vec<u32>,
}

/// The marks in a database, as one relay sees them.
#[derive(Clone, Debug)]
pub struct Claims {
    relay: RelayName,
    /// Newest first, and one for each relay.
    all: Vec<Claim>,
}

/// The relay as it was under another name or on another slot.
#[derive(Debug)]
pub struct Predecessor {
    pub relay: RelayName,
    pub slot: SlotName,
}

impl Claim {
    /// Whether its relay has an outbox of the config.
    fn overlaps(&self, seen: &Observed) -> bool {
        let marked = self.mark.summary.iter().flat_map(|summary| &summary.outboxes);
        let marked: Vec<_> = marked.filter(|outbox| outbox.status != Status::Left).collect();
        seen.sources.iter().any(|(source, oid)| {
            let name = source.to_string();
            let is_table = |table: u32| Some(table) == *oid;
            self.published.iter().copied().any(is_table)
                || marked.iter().any(|outbox| {
                    outbox.name == name
                        || outbox.membership.as_ref().is_some_and(|membership| is_table(membership.table))
                })
        })
    }

    /// A dump or a template carries marks into other databases.
    fn is_from_here(&self, seen: &Observed) -> bool {
        self.mark.summary.as_ref().is_none_or(|summary| {
            // A look without a replication connection does not learn the system.
            let same_system = seen.history.system.is_empty() || summary.history.system == seen.history.system;
            same_system && summary.database_oid == seen.database_oid
        })
    }
}

impl Claims {
    pub fn new(relay: &RelayName, mut all: Vec<Claim>) -> Self {
        all.sort_by_key(|claim| std::cmp::Reverse(claim.mark.serial));
        let mut relays = std::collections::HashSet::new();
        all.retain(|claim| relays.insert(claim.mark.relay.to_string()));
        Self { relay: relay.clone(), all }
    }

    pub fn of(&self, relay: &RelayName) -> Option<&Claim> {
        self.all.iter().find(|claim| claim.mark.relay == *relay)
    }

    pub fn own(&self) -> Option<&Mark> {
        self.of(&self.relay).map(|claim| &claim.mark)
    }

    /// Whether another relay reads the publication.
    pub fn is_shared(&self, publication: &str) -> bool {
        self.all
            .iter()
            .any(|claim| claim.mark.relay != self.relay && claim.publication.as_deref() == Some(publication))
    }

    pub fn owner(&self, slot: &SlotName, seen: &Observed) -> Option<&Claim> {
        self.all.iter().find(|claim| claim.slot.as_ref() == Some(slot) && claim.is_from_here(seen))
    }

    /// Whether the config's slot is one that a relay with other outboxes has.
    pub fn is_taken(&self, seen: &Observed) -> bool {
        self.owner(&seen.history.slot, seen).is_some_and(|owner| !owner.overlaps(seen))
    }

    /// Refuses to stand by for a relay of which this one is no copy. Says whether it is known to be one.
    pub fn require_copy(&self, seen: &Observed) -> Result<bool> {
        match self.owner(&seen.history.slot, seen).filter(|owner| owner.mark.summary.is_some()) {
            None => Ok(false),
            Some(owner) if owner.mark.relay == self.relay && owner.overlaps(seen) => Ok(true),
            Some(owner) => Err(taken(owner, seen)),
        }
    }

    /// Refuses another relay's slot, and a new slot in place of an old one.
    pub fn require_own(&self, stored: &Stored, seen: &Observed) -> Result<()> {
        if let Some(owner) = self.other_owner(stored, seen) {
            return Err(taken(owner, seen));
        }
        match self.predecessor(stored, seen) {
            Some(predecessor) => Err(self.moved(&predecessor, stored, seen)),
            None => Ok(()),
        }
    }

    /// What `recover` carries the state over from.
    pub fn predecessor(&self, stored: &Stored, seen: &Observed) -> Option<Predecessor> {
        let begun = stored.iter().flatten().find(|state| !state.checkpoint.starting);
        let claim = match (self.other_owner(stored, seen), begun) {
            (Some(owner), _) => Some(owner).filter(|owner| owner.overlaps(seen)),
            (None, Some(state)) if !state.checkpoint.history.same_database(&seen.history) => None,
            (None, Some(state)) => match self.successor(seen) {
                None => {
                    let slot = state.checkpoint.history.slot.clone();
                    return (slot != seen.history.slot)
                        .then(|| Predecessor { relay: self.relay.clone(), slot });
                }
                successor => successor,
            },
            (None, None) => match self.of(&self.relay).filter(|own| own.is_from_here(seen)) {
                Some(own) => self.successor(seen).or(Some(own)),
                None => self.left_behind(seen),
            },
        }?;
        let slot = claim.slot.clone()?;
        let differs = claim.mark.relay != self.relay || slot != seen.history.slot;
        differs.then(|| Predecessor { relay: claim.mark.relay.clone(), slot })
    }

    fn other_owner(&self, stored: &Stored, seen: &Observed) -> Option<&Claim> {
        // A mark of version 1 names no slot, so a checkpoint is better evidence.
        let counts =
            |owner: &&Claim| owner.mark.summary.is_some() || stored.is_none() && self.own().is_none();
        self.owner(&seen.history.slot, seen).filter(|owner| owner.mark.relay != self.relay).filter(counts)
    }

    /// A relay of the same outboxes on another slot. It is a second reader on purpose only if it is at
    /// work and this one has a name of its own.
    fn left_behind(&self, seen: &Observed) -> Option<&Claim> {
        let named = self.relay != RelayName::of(&seen.history.database, &seen.history.slot);
        self.with_same_outboxes(seen).find(|claim| {
            let adopting_instead = seen.slot.is_some() && !claim.slot_exists;
            let is_second_reader = claim.at_work && named;
            !adopting_instead && !is_second_reader
        })
    }

    /// The relay that this one has become. A move takes the slot and the full mark along. It leaves the
    /// checkpoint under the old name, and a short mark that the role may no longer change.
    fn successor(&self, seen: &Observed) -> Option<&Claim> {
        let has_moved = seen.slot.is_none() && self.own().is_none_or(|own| own.summary.is_none());
        self.with_same_outboxes(seen).find(|claim| has_moved && claim.mark.summary.is_some())
    }

    /// The relays that own a slot, and have an outbox of the config.
    fn with_same_outboxes(&self, seen: &Observed) -> impl Iterator<Item = &Claim> {
        self.all.iter().filter(|claim| {
            let owner = claim.slot.as_ref().and_then(|slot| self.owner(slot, seen));
            owner.is_some_and(|owner| owner.mark.relay == claim.mark.relay) && claim.overlaps(seen)
        })
    }

    fn moved(&self, predecessor: &Predecessor, stored: &Stored, seen: &Observed) -> Error {
        let Predecessor { relay, slot: old } = predecessor;
        let new = &seen.history.slot;
        let stored = stored.as_ref().and_then(|stored| stored.as_ref().ok()?.publication.as_ref());
        let publication =
            stored.map(|stored| stored.name.clone()).or_else(|| self.of(relay)?.publication.clone());
        let keep = publication
            .filter(|publication| *publication != seen.publication_name)
            .map(|publication| format!("set publication = {publication:?} and "))
            .unwrap_or_default();
        Error::config(format!(
            "relay {relay} reads these outboxes from slot {old}, and the config names slot {new}"
        ))
        .detail(format!(
            "slot {new} would lack the events that wait in slot {old}, which would hold WAL for ever"
        ))
        .detail("a second relay of the same outboxes needs a --name of its own, and the first one at work")
        .help(format!(
            "put slot = \"{old}\" back; or, to move the relay to slot {new}, {keep}run `walpost recover`"
        ))
    }
}

fn taken(owner: &Claim, seen: &Observed) -> Error {
    let relay = &owner.mark.relay;
    let error = Error::config(format!("slot {} belongs to relay {relay}", seen.history.slot));
    if owner.overlaps(seen) {
        error.help(format!(
            "put name = \"{relay}\" back; or, to give that relay or its clone this name, stop it and run `walpost recover`"
        ))
    } else {
        error
            .detail("that relay has other outboxes; if it is retired, its teardown frees the slot")
            .help("give this relay its own slot with --slot")
    }
}
