//! The core against a model of both servers, on random schedules: transactions, keepalives, orders
//! of acknowledgement, crashes, lost commit replies, slot rewinds and zombies.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;
use walpost_core::{
    Commit, Lsn, Position, Transaction,
    checkpoint::{Checkpoint, History, Server},
    guards::{self, Observed, Slot, Start},
    ledger::{Acknowledged, Batch, Confirmable, Ledger},
    reading::Reading,
};

const PARTITIONS: usize = 3;

struct Committed {
    transaction: Transaction,
    end: Lsn,
    /// Each change's partition; `None` for a change that is not ours.
    changes: Vec<Option<usize>>,
}

enum Wire {
    Begin(Transaction),
    Change(Option<usize>),
    Commit(Lsn),
    Keepalive(Lsn),
}

#[derive(Default)]
struct Postgres {
    log: Vec<Committed>,
    wal_end: u64,
    confirmed: Lsn,
    /// The slot's position on disk, which a crash goes back to.
    saved: Lsn,
    /// The epoch of the relay that holds the slot.
    reader: Option<u32>,
    sent_through: Lsn,
}

#[derive(Default)]
struct Kafka {
    /// What a `read_committed` consumer sees.
    partitions: [Vec<Position>; PARTITIONS],
    uncommitted: Vec<(usize, Position)>,
    checkpoint: Vec<u8>,
    epoch: u32,
}

struct Relay {
    epoch: u32,
    socket: VecDeque<Wire>,
    reading: Reading,
    ledger: Ledger,
    checkpoint: Checkpoint,
    in_flight: [VecDeque<(Position, Batch)>; PARTITIONS],
    committing: Option<Acknowledged>,
    confirmable: Confirmable,
}

struct World {
    rng: Rng,
    exactly_once: bool,
    postgres: Postgres,
    kafka: Kafka,
    /// The last is the newest. The others have lost the slot and may not know it.
    relays: Vec<Relay>,
}

fn observed(postgres: &Postgres) -> Observed {
    let slot = Slot {
        confirmed: Some(postgres.confirmed),
        restart: None,
        invalidated: false,
        active_pid: None,
        plugin: None,
        database: None,
        failover: false,
        headroom: None,
        catalog_xmin: None,
    };
    Observed {
        history: History {
            system: "1".into(),
            timeline: 1,
            database: "shop".into(),
            slot: Default::default(),
        },
        server: Server { started: String::new(), version: 0 },
        wal_end: Lsn(postgres.wal_end),
        now: Default::default(),
        forks: Vec::new(),
        slot: Some(slot),
        publication: None,
        mark: None,
        outboxes: Vec::new(),
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let postgres = Postgres::default();
        let Observed { history, server, .. } = observed(&postgres);
        let kafka = Kafka { checkpoint: Checkpoint::new(history, server).encode(), ..Kafka::default() };
        Self {
            rng: Rng::with_seed(seed),
            exactly_once: seed.is_multiple_of(2),
            postgres,
            kafka,
            relays: Vec::new(),
        }
    }

    fn fault_or_write(&mut self) {
        let (rng, postgres) = (&mut self.rng, &mut self.postgres);
        match rng.u8(..40) {
            0 if !self.relays.is_empty() => drop(self.relays.remove(rng.usize(..self.relays.len()))),
            1 => self.start(),
            2 => (postgres.confirmed, postgres.reader) = (postgres.saved, None),
            3 => postgres.saved = postgres.confirmed,
            4..10 => postgres.wal_end += rng.u64(1..50),
            _ => {
                // Often one commit record starts just where the one before it ends.
                let commit_lsn = Lsn(postgres.wal_end + rng.u64(..2) * 30);
                postgres.wal_end = commit_lsn.0 + 10;
                let changes = (0..rng.usize(..6))
                    .map(|_| Some(rng.usize(..=PARTITIONS)).filter(|at| *at < PARTITIONS))
                    .collect();
                let transaction = Transaction { commit_lsn, xid: rng.u32(..), commit_time: rng.i64(..) };
                postgres.log.push(Committed { transaction, end: Lsn(postgres.wal_end), changes });
            }
        }
    }

    fn start(&mut self) {
        self.kafka.epoch += 1;
        self.kafka.uncommitted.clear();
        let stored = Some(Checkpoint::decode(&self.kafka.checkpoint));
        let Ok(Start::Resume(checkpoint)) = guards::decide(&stored, &observed(&self.postgres)) else {
            panic!("a false alarm")
        };
        (self.postgres.reader, self.postgres.sent_through) =
            (Some(self.kafka.epoch), self.postgres.confirmed);
        self.relays.push(Relay {
            epoch: self.kafka.epoch,
            socket: VecDeque::new(),
            reading: Reading::new(self.postgres.confirmed, checkpoint.sent),
            ledger: Ledger::default(),
            checkpoint: *checkpoint,
            in_flight: Default::default(),
            committing: None,
            confirmable: Confirmable::default(),
        });
    }

    fn work(&mut self, faulty: bool) {
        if self.relays.last().is_none_or(|relay| Some(relay.epoch) != self.postgres.reader)
            && self.rng.u8(..20) == 0
        {
            self.start();
        }
        if self.relays.is_empty() {
            return;
        }
        let at =
            if self.rng.u8(..4) == 0 { self.rng.usize(..self.relays.len()) } else { self.relays.len() - 1 };
        let Self { rng, postgres, kafka, exactly_once, .. } = self;
        let relay = &mut self.relays[at];
        let (has_slot, fenced) = (postgres.reader == Some(relay.epoch), relay.epoch != kafka.epoch);
        match rng.u8(..16) {
            0..2 if has_slot => postgres.send(&mut relay.socket, rng),
            2..9 if !(*exactly_once && relay.ledger.is_sealed()) => relay.read(),
            9..13 => {
                let partition = rng.usize(..PARTITIONS);
                let Some((position, batch)) = relay.in_flight[partition].pop_front() else { return };
                match (*exactly_once, fenced) {
                    (true, true) => return drop(self.relays.remove(at)),
                    (true, false) => kafka.uncommitted.push((partition, position)),
                    (false, _) => kafka.partitions[partition].push(position),
                }
                relay.ledger.acknowledge(batch, 1);
            }
            13 if !relay.ledger.is_sealed() => {
                let Some(read) = relay.reading.through() else { return };
                relay.checkpoint.advance(relay.reading.sent(), read);
                relay.ledger.seal(read);
            }
            14 => {
                let Some(acknowledged) = relay.committing.take() else {
                    return relay.committing = relay.ledger.acknowledged();
                };
                let (request_lost, reply_lost) = (faulty && rng.u8(..20) == 0, faulty && rng.u8(..20) == 0);
                if !fenced && !request_lost {
                    kafka
                        .uncommitted
                        .drain(..)
                        .for_each(|(partition, position)| kafka.partitions[partition].push(position));
                    kafka.checkpoint = relay.checkpoint.encode();
                }
                if fenced || request_lost || reply_lost {
                    return drop(self.relays.remove(at));
                }
                relay.confirmable = relay.ledger.stored(acknowledged);
            }
            15 if has_slot && relay.confirmable.lsn() > postgres.confirmed => {
                postgres.confirmed = relay.confirmable.lsn();
                self.check(self.postgres.confirmed);
            }
            _ => {}
        }
    }

    /// Kafka holds all events below `lsn`, first in their order, and exactly once no event twice.
    fn check(&self, lsn: Lsn) {
        for (partition, records) in self.kafka.partitions.iter().enumerate() {
            let events = self.postgres.log.iter().flat_map(|Committed { transaction, changes, .. }| {
                let ours = (1..).zip(changes).filter(move |(_, change)| **change == Some(partition));
                ours.map(|(ordinal, _)| Commit { transaction: *transaction, ordinal }.position())
            });
            let events: Vec<_> = events.collect();
            let mut seen = BTreeSet::new();
            let firsts: Vec<_> = records
                .iter()
                .copied()
                .filter(|position| seen.insert(*position) || self.exactly_once)
                .collect();
            assert!(events.starts_with(&firsts), "an event was lost, doubled or reordered");
            assert!(
                firsts.len() >= events.partition_point(|event| event.commit_lsn < lsn),
                "{lsn} was confirmed too early"
            );
        }
    }
}

impl Postgres {
    /// Sends the next transaction, with keepalives before, inside or instead of it.
    fn send(&mut self, socket: &mut VecDeque<Wire>, rng: &mut Rng) {
        let Some(next) = self.log.iter().find(|next| next.transaction.commit_lsn >= self.sent_through) else {
            self.sent_through = Lsn(self.wal_end);
            return socket.push_back(Wire::Keepalive(self.sent_through));
        };
        let mut messages: Vec<_> = [Wire::Begin(next.transaction)]
            .into_iter()
            .chain(next.changes.iter().copied().map(Wire::Change))
            .collect();
        if rng.bool() {
            let lsn = if rng.bool() {
                next.transaction.commit_lsn
            } else {
                Lsn(rng.u64(..=next.transaction.commit_lsn.0))
            };
            messages.insert(rng.usize(..=messages.len()), Wire::Keepalive(lsn));
        }
        socket.extend(messages.into_iter().chain([Wire::Commit(next.end)]));
        self.sent_through = next.end;
    }
}

impl Relay {
    fn read(&mut self) {
        match self.socket.pop_front() {
            Some(Wire::Begin(transaction)) => self.reading.begin(transaction).expect("a false alarm"),
            Some(Wire::Keepalive(lsn)) => self.reading.keepalive(lsn).expect("a false alarm"),
            Some(Wire::Commit(end)) => self.reading.commit(end),
            Some(Wire::Change(partition)) => {
                let change = self.reading.change().unwrap();
                if let Some(partition) = partition.filter(|_| !self.reading.was_sent(change)) {
                    self.in_flight[partition].push_back((change.position(), self.ledger.admit()));
                    self.reading.mark_sent(change);
                }
            }
            None => {}
        }
    }
}

#[test]
fn no_schedule_loses_doubles_or_reorders_an_event() {
    let mut events = 0;
    for seed in 0..200 {
        println!("seed {seed}");
        let mut world = World::new(seed);
        for _ in 0..4000 {
            if world.rng.u8(..40) == 0 { world.fault_or_write() } else { world.work(true) }
        }
        let end = Lsn(world.postgres.wal_end);
        let caught_up = (0..100_000).any(|_| {
            world.work(false);
            world.postgres.confirmed == end
        });
        assert!(caught_up, "the slot never caught up");
        world.check(end);
        events += world.kafka.partitions.iter().map(Vec::len).sum::<usize>();
    }
    assert!(events > 5_000);
}
