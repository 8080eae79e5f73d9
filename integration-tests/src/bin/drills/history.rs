//! What a drill does: a set-up and a list of actions. An action that makes no sense where it stands
//! is skipped, so any part of a history is a history too.

use std::fmt;

/// The outboxes that a history can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Id {
    /// The table that each history begins with.
    Alpha,
    Beta,
    Gamma,
    /// Logical messages, with no table.
    Notes,
    /// The second service's table.
    Other,
}

impl Id {
    pub const ALL: [Self; 5] = [Self::Alpha, Self::Beta, Self::Gamma, Self::Notes, Self::Other];
    pub const MAIN: [Self; 4] = [Self::Alpha, Self::Beta, Self::Gamma, Self::Notes];
    pub const MAIN_TABLES: [Self; 3] = [Self::Alpha, Self::Beta, Self::Gamma];

    /// Is part of each name that the outbox ever has.
    pub fn stem(self) -> &'static str {
        ["alpha", "beta", "gamma", "notes", "other"][self as usize]
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// Skip each action that could rightly raise an alarm.
    pub harmless: bool,
    pub least_rights: bool,
    pub all_tables: bool,
    pub partitioned: bool,
    pub rows: Rows,
    /// The config sets `name`, so that it does not follow the slot.
    pub named: bool,
    pub dead_letters: bool,
    pub at_least_once: bool,
    pub backfill: Option<Backfill>,
    pub cleanup: Cleanup,
}

/// What the application does with the rows that it inserts.
#[derive(Clone, Copy, Debug)]
pub enum Rows {
    Kept,
    DeletedAtOnce,
    Mixed,
}

/// Each sends all that those before it send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backfill {
    None,
    Pending,
    All,
}

impl Backfill {
    pub fn word(self) -> &'static str {
        ["none", "pending", "all"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cleanup {
    Keep,
    Delete,
    Mark,
    DeleteAfter,
}

/// The kind of event that a filter leaves out.
pub type Filter = Option<char>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mapping {
    Plain,
    MoreHeaders,
    /// Adds a column, and maps it as `{extra ?? 'none'}`.
    NewColumnWithDefault,
    /// Adds a column, and maps it as `{extra}`.
    NewColumn,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blow {
    Sigterm,
    Sigkill,
    CancelStatements,
    TerminateBackends,
}

#[derive(Clone, Copy, Debug)]
pub enum Moment {
    AfterMillis(u64),
    /// A backfill of pending rows is reading its table.
    Scanning,
    /// The first record has reached the broker.
    Sending,
}

#[derive(Clone, Copy, Debug)]
pub struct Interrupt(pub Blow, pub Moment);

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Start,
    /// Waits until the running relay has confirmed all that is committed.
    CatchUp,
    /// Catches up, and sends SIGTERM.
    Stop,
    Strike(Blow),
    /// Ends a running relay first.
    Drain(Option<Interrupt>),
    InterruptNextRecover(Interrupt),
    Repair(Option<Interrupt>),
    DismissGaps,

    // A change of the config restarts a running relay.
    /// Also brings one back.
    AddOutbox(Id, Option<Backfill>),
    RemoveOutbox(Id),
    SetFilter(Id, Filter),
    SetMapping(Id, Mapping),
    SetCleanup(Id, Cleanup),
    SwitchDelivery,
    ChangeSlot,
    ChangeName,
    /// To the slot and the name from before the last of those changes.
    MoveBack,
    DrainSecondService {
        on_same_slot: bool,
    },

    // These create the table if need be.
    Write(Id, usize),
    WriteBadEvent(Id),
    HoldTransaction {
        outbox: Id,
        millis: u64,
    },
    ReuseKeys(Id),

    AddOrDropColumn(Id),
    ChangeKeyType(Id),
    VacuumFull(Id),
    Cluster(Id),
    Truncate(Id),
    Rename {
        outbox: Id,
        to_other_schema: bool,
        config_follows: bool,
    },
    Replace {
        outbox: Id,
        drop_old: bool,
    },
    AddPartition {
        outbox: Id,
        attach_with_rows: bool,
    },
    RemovePartition {
        outbox: Id,
        drop: bool,
    },
    AddChild(Id),
    SetUnlogged {
        outbox: Id,
        undo: bool,
    },

    Publish(Id),
    PublishOrUnpublishOtherTable,
    PublishUpdatesOrNot,
    PublishGeneratedColumnsOrNot,
    ChangePublicationOwner,
    StopPublishingInserts {
        undo: bool,
    },
    StopPublishingViaRoot {
        undo: bool,
    },
    Unpublish {
        outbox: Id,
        undo: bool,
    },
    DropPublication {
        undo: bool,
    },
    DropSlot {
        undo: bool,
    },
    AdvanceSlot,

    ExpireRecords,
    CompactEvents,
    CompactCheckpoints,
    AddKafkaPartition,
    LoseCheckpoint,
}

impl Action {
    /// Whether a row that Kafka lacks may afterwards have been sent, or left out on purpose.
    pub fn can_hide_evidence(&self) -> bool {
        use Action::*;
        matches!(
            self,
            ExpireRecords
                | CompactEvents
                | SetFilter(..)
                | SetMapping(..)
                | ChangeKeyType(_)
                | SetUnlogged { .. }
                | LoseCheckpoint
        )
    }

    /// Its name without its arguments.
    pub fn kind(&self) -> String {
        format!("{self:?}").chars().take_while(char::is_ascii_alphabetic).collect()
    }
}

#[derive(Clone)]
pub struct History {
    pub seed: u64,
    pub setup: Setup,
    /// Each with its place in the seed's whole history.
    pub actions: Vec<(usize, Action)>,
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "  {:?}", self.setup)?;
        self.actions.iter().try_for_each(|(place, action)| write!(f, "\n  {place:3}  {action:?}"))
    }
}
