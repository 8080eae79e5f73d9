//! Turns pgoutput's messages into rows of our outboxes, each with the mapper for its layout.

use foldhash::{HashMap, HashSet};
use walpost_core::{
    Commit, Error, Lsn, Result, Transaction,
    mapping::Mapper,
    outbox::Source,
    pgoutput::{self, Message, Relation},
    reading::Reading,
    row::{self, Row, Spans, message, types},
};
use walpost_postgres::{Primary, slot};

use crate::prepared::Prepared;

pub struct Decoder<'p> {
    outboxes: &'p [Prepared],
    /// `None` for a table that is not ours.
    relations: HashMap<u32, Option<Target>>,
    messages: Vec<Target>,
    /// The built-in type that each domain rests on.
    domains: HashMap<u32, u32>,
    spans: Spans,
}

pub struct Target {
    /// Indexes the outboxes.
    pub outbox: usize,
    pub mapper: Mapper,
}

pub enum Change<'a> {
    Begin(Transaction),
    Commit(Lsn),
    /// One of our tables was described, as it is after any change to it or to the publication.
    Described,
    Ours(&'a mut Target, Row<'a>),
    /// An insert or a transactional message for someone else. It counts towards the position.
    Foreign,
    Nothing,
}

impl<'p> Decoder<'p> {
    pub fn new(outboxes: &'p [Prepared]) -> Self {
        let messages = outboxes.iter().enumerate().filter(|(_, prepared)| prepared.table.is_none());
        let messages =
            messages.map(|(outbox, prepared)| Target { outbox, mapper: prepared.mapper() }).collect();
        Self {
            outboxes,
            relations: HashMap::default(),
            messages,
            domains: HashMap::default(),
            spans: Spans::new(),
        }
    }

    pub fn decode<'a>(&'a mut self, data: &'a [u8]) -> Result<Change<'a>> {
        Ok(match pgoutput::decode(data, &mut self.spans)? {
            Message::Begin(transaction) => Change::Begin(transaction),
            Message::Commit { end_lsn } => Change::Commit(end_lsn),
            Message::Insert { relation } => match self.relations.get_mut(&relation) {
                Some(None) => Change::Foreign,
                Some(Some(target)) if target.mapper.columns.len() == self.spans.len() => {
                    Change::Ours(target, Row::new(data, &self.spans, None))
                }
                _ => {
                    return Err(Error::transient(format!(
                        "PostgreSQL sent a row that does not fit its table (OID {relation})"
                    )));
                }
            },
            Message::Logical { transactional: true } => self.message(data),
            Message::Relation(relation) => self.describe(relation),
            Message::Type { oid, namespace: b"", name } => {
                self.domains.extend(types::named(name).map(|base| (oid, base)));
                Change::Nothing
            }
            Message::Type { .. } | Message::Logical { .. } | Message::Other => Change::Nothing,
        })
    }

    /// A table is ours by the name that it had then, or by being the one that has the name now.
    fn describe(&mut self, mut relation: Relation) -> Change<'static> {
        let ours = self.outboxes.iter().enumerate().find_map(|(outbox, prepared)| {
            let table = prepared.table.as_ref()?;
            let named = (&table.name.schema, &table.name.table) == (&relation.schema, &relation.table);
            (named || table.oid == relation.oid).then_some((outbox, prepared, table))
        });
        let target = ours.map(|(outbox, prepared, table)| {
            for column in &mut relation.columns {
                if let Some(now) = row::find(&table.columns, &column.name) {
                    column.learn(&table.columns[now]);
                }
                column.type_oid = self.domains.get(&column.type_oid).copied().unwrap_or(column.type_oid);
            }
            Target { outbox, mapper: prepared.mapper_for(relation.columns) }
        });
        let change = if target.is_some() { Change::Described } else { Change::Nothing };
        self.relations.insert(relation.oid, target);
        change
    }

    /// A message is ours if its prefix is a configured one, alone or followed by a JSON object.
    /// A last `*` in the configured one matches any ending.
    fn message<'a>(&'a mut self, data: &'a [u8]) -> Change<'a> {
        let Some((start, end)) = self.spans[message::PREFIX] else { return Change::Foreign };
        for target in &mut self.messages {
            if let Source::Messages(prefix) = &target.mapper.outbox.source
                && let Some(rest @ ([] | [b'{', ..])) = match prefix.strip_suffix('*') {
                    Some(lead) => data[start..end].starts_with(lead.as_bytes()).then_some(&[][..]),
                    None => data[start..end].strip_prefix(prefix.as_bytes()),
                }
            {
                self.spans.push((!rest.is_empty()).then_some((end - rest.len(), end)));
                return Change::Ours(target, Row::new(data, &self.spans, None));
            }
        }
        Change::Foreign
    }
}

/// For each outbox, the [`Mapper::identity`] of the rows that the slot holds below `until` and
/// that `wanted` picks.
pub async fn rows_in_slot(
    primary: &Primary,
    outboxes: &[Prepared],
    until: Lsn,
    wanted: impl Fn(usize, Commit) -> bool,
) -> Result<Vec<HashSet<u128>>> {
    let (mut decoder, mut reading) = (Decoder::new(outboxes), Reading::new(Lsn::default(), None));
    let mut found = vec![HashSet::default(); outboxes.len()];
    let each = |data: &[u8]| {
        match decoder.decode(data)? {
            Change::Begin(transaction) => drop(reading.begin(transaction)),
            Change::Foreign => drop(reading.change()),
            Change::Ours(target, row)
                if reading.change().is_some_and(|commit| wanted(target.outbox, commit)) =>
            {
                found[target.outbox].insert(target.mapper.identity(&row));
            }
            _ => {}
        }
        Ok(())
    };
    slot::peek(primary, until, each).await.map(|()| found)
}
