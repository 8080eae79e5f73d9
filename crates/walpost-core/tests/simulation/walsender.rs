//! A model of the walsender, which turns the log into pgoutput's bytes.

use std::collections::VecDeque;

use fastrand::Rng;
use walpost_core::{
    Lsn,
    pgoutput::POSTGRES_EPOCH,
    row::{Column, types},
};

use crate::postgres::{Committed, Postgres, Row, TABLES};

pub enum Message {
    Data(Vec<u8>),
    Keepalive(Lsn),
}

pub struct Walsender {
    /// What was sent and not yet read.
    pub socket: VecDeque<Message>,
    sent_through: Lsn,
    /// The version of the catalog at which each table was last described.
    described: [Option<u32>; TABLES],
    /// As from PostgreSQL 15 on.
    skips_empty: bool,
}

pub fn columns() -> Vec<Column> {
    vec![Column::new("id", types::INT8), Column::new("kind", types::TEXT)]
}

impl Walsender {
    pub fn new(start: Lsn, skips_empty: bool) -> Self {
        Self { socket: VecDeque::new(), sent_through: start, described: [None; TABLES], skips_empty }
    }

    /// Sends the next transaction, with keepalives before, inside, after or instead of it.
    pub fn send(&mut self, postgres: &Postgres, rng: &mut Rng) {
        let at = postgres.log.partition_point(|next| next.transaction.commit_lsn < self.sent_through);
        let Some(next) = postgres.log.get(at).filter(|next| next.end <= postgres.flushed) else {
            if self.socket.is_empty() {
                self.sent_through = postgres.flushed;
                self.socket.push_back(Message::Keepalive(self.sent_through));
            }
            return;
        };
        let mut messages = vec![begin(next)];
        for &id in next.rows.iter().filter(|&&id| postgres.rows[id].entry.is_some()) {
            let row = &postgres.rows[id];
            let oid = postgres.tables[row.table].oid;
            if self.described[row.table].replace(row.catalog_version) != Some(row.catalog_version) {
                messages.push(relation(oid, row));
            }
            messages.push(insert(oid, row.cells(id)));
        }
        self.sent_through = next.end;
        if messages.len() == 1 && self.skips_empty {
            return;
        }
        if rng.bool() {
            let commit_lsn = next.transaction.commit_lsn;
            let at = rng.usize(..=messages.len());
            let lsn = match rng.u8(..3) {
                // The protocol does not say that one inside a transaction stays below its commit.
                0 if at > 0 => next.end,
                1 => commit_lsn,
                _ => Lsn(rng.u64(..=commit_lsn.0)),
            };
            messages.insert(at, Message::Keepalive(lsn));
        }
        messages.push(commit(next));
        self.socket.extend(messages);
    }
}

fn time(committed: &Committed) -> [u8; 8] {
    (committed.transaction.commit_time - POSTGRES_EPOCH).to_be_bytes()
}

fn begin(committed: &Committed) -> Message {
    let lsn = committed.transaction.commit_lsn.0.to_be_bytes();
    Message::Data([&b"B"[..], &lsn, &time(committed), &committed.transaction.xid.to_be_bytes()].concat())
}

fn commit(committed: &Committed) -> Message {
    let lsn = committed.transaction.commit_lsn.0.to_be_bytes();
    Message::Data([&b"C\0"[..], &lsn, &committed.end.0.to_be_bytes(), &time(committed)].concat())
}

fn relation(oid: u32, row: &Row) -> Message {
    let name = row.table_name.table.as_bytes();
    let mut data = [&b"R"[..], &oid.to_be_bytes(), b"public\0", name, b"\0d\0\x02"].concat();
    for Column { name, type_oid, .. } in columns() {
        data.extend([b"\0", name.as_bytes(), b"\0", &type_oid.to_be_bytes(), &[0xff; 4]].concat());
    }
    Message::Data(data)
}

fn insert(oid: u32, cells: [String; 2]) -> Message {
    let mut data = [&b"I"[..], &oid.to_be_bytes(), b"N\0\x02"].concat();
    for cell in cells {
        data.extend([&b"t"[..], &(cell.len() as u32).to_be_bytes(), cell.as_bytes()].concat());
    }
    Message::Data(data)
}
