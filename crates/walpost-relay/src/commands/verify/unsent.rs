//! The rows that are not due in Kafka: their events wait in the slot, or are dead letters.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use tokio::time::sleep;
use walpost_core::{
    Error, Lsn, Mapper, Result,
    decoder::{Change, Decoder},
    formats::state::{OutboxState, State},
    row::Row,
};
use walpost_kafka::{Cluster, checkpoints, letters::DeadLetters};
use walpost_postgres::{Leader, Primary, catalog, publication, slot, stream};

use crate::{outbox::BoundOutbox, tally::hash};

/// One outbox's.
#[derive(Default)]
pub struct Unsent {
    /// Hashes of the keys in the slot, and of those rows.
    keys_in_slot: HashSet<u64>,
    rows_in_slot: HashSet<u64>,
    /// The last letter for each row's fingerprint.
    letters: HashMap<String, SetAside>,
}

pub struct SetAside {
    pub redriven: bool,
    at: Timestamp,
    xid: Option<u32>,
}

/// The relay, once it has dealt with all that is committed now or is down.
pub struct Settled {
    /// `None` before its first start.
    pub state: Option<State>,
    /// By each outbox's place.
    pub unsent: Vec<Unsent>,
}

impl Unsent {
    /// For a row that `is_new`, an event with its key and other contents is an earlier row's.
    pub fn is_in_slot(&self, mapper: &Mapper, row: &Row, is_new: bool) -> bool {
        if self.keys_in_slot.is_empty() {
            return false;
        }
        let key = hash(mapper.identity(row));
        let is_same =
            || self.rows_in_slot.contains(&key) || self.rows_in_slot.contains(&hash(mapper.row_hash(row)));
        self.keys_in_slot.contains(&key) && (!is_new || is_same())
    }

    /// For a row that cannot have been read before `unread_until`, an older letter is an earlier row's.
    pub fn letter(
        &self,
        mapper: &Mapper,
        row: &Row,
        xmin: u32,
        unread_until: Option<Timestamp>,
    ) -> Option<&SetAside> {
        if self.letters.is_empty() {
            return None;
        }
        let letter = self.letters.get(&mapper.fingerprint(row))?;
        (letter.xid == Some(xmin) || Some(letter.at) >= unread_until).then_some(letter)
    }
}

impl Settled {
    pub async fn wait(primary: &Primary, cluster: &Cluster, outboxes: &[BoundOutbox]) -> Result<Self> {
        let mut connection = primary.connect().await?;
        let (horizon, slot_name) = (catalog::horizon(&mut connection).await?, &primary.postgres.slot);
        let start = Instant::now();
        let (state, running) = loop {
            let running = Leader::holder(&mut connection, slot_name).await?.is_some();
            let state = checkpoints::peek(cluster).await?.stored.and_then(Result::ok);
            let backfilling = state.as_ref().is_some_and(|state| {
                state.checkpoint.starting || state.outboxes.iter().any(OutboxState::needs_scan)
            });
            let has_passed = |state: &State| state.first_held().is_none() && state.checkpoint.idle >= horizon;
            if !backfilling && (!running || state.as_ref().is_some_and(has_passed)) {
                break (state, running);
            } else if !running {
                return Err(
                    Error::config("a backfill is not finished").help("let `walpost run` finish it first")
                );
            } else if start.elapsed() > Duration::from_secs(30) {
                return Err(Error::transient("the relay has yet to catch up"));
            }
            sleep(Duration::from_millis(100)).await;
        };

        let mut unsent = Vec::from_iter(outboxes.iter().map(|_| Unsent::default()));
        let has_slot = slot::is_readable(&mut connection, slot_name).await?;
        if let Some(state) = state.as_ref().filter(|_| has_slot && !running) {
            let read = read_slot(primary, outboxes, state, &mut unsent).await;
            read.map_err(|error| error.context("cannot read the slot"))?;
        }
        for stored in DeadLetters::read(cluster).await?.letters {
            let letter = stored.letter;
            if let Some(outbox) = outboxes.iter().find(|outbox| outbox.id == letter.outbox_id()) {
                let xid = letter.commit.map(|commit| commit.transaction.xid);
                let set_aside = SetAside { redriven: stored.redriven, at: letter.set_aside_at, xid };
                unsent[outbox.place].letters.insert(letter.row, set_aside);
            }
        }
        Ok(Self { state, unsent })
    }
}

/// Notes the events that the relay will send once it runs.
async fn read_slot(
    primary: &Primary,
    outboxes: &[BoundOutbox],
    state: &State,
    unsent: &mut [Unsent],
) -> Result<()> {
    let sent = |outbox: &BoundOutbox| {
        let stored = state.outboxes.iter().find(|stored| stored.id == outbox.id);
        stored.map(|stored| state.position_of(stored)).unwrap_or_default()
    };
    let sent: Vec<_> = outboxes.iter().map(sent).collect();
    let today: Vec<_> = outboxes.iter().map(BoundOutbox::mapper).collect();
    let mut decoder = Decoder::new(outboxes.iter().map(BoundOutbox::binding).collect());
    let mut each = |data: &[u8]| {
        if let Change::Event(event) = decoder.decode(data)?
            && event.commit.position() > sent[event.outbox]
        {
            let (mapper, today) = (&*event.mapper, &today[event.outbox]);
            let key = hash(mapper.identity(&event.row));
            // A row of an older layout can be told only by its key.
            let is_comparable = mapper.names(&mapper.hashed).eq(today.names(&today.hashed));
            unsent[event.outbox].keys_in_slot.insert(key);
            unsent[event.outbox].rows_in_slot.insert(if is_comparable {
                hash(mapper.row_hash(&event.row))
            } else {
                key
            });
        }
        Ok(())
    };
    match (stream::read_backlog(primary, Lsn::default(), &mut each).await, state.checkpoint.undecodable_until)
    {
        // The relay skips that part too.
        (Err(error), Some(until)) if publication::was_missing(&error) => {
            stream::read_backlog(primary, until, each).await
        }
        (outcome, _) => outcome,
    }
}
