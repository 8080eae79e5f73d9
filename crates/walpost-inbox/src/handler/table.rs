//! Copies records into a table of the user's.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IntoDeserializer};
use walpost_core::{Error, Origin, Result, TableName, quote_identifier};
use walpost_postgres::{Connection, literal};

use super::{Handler, restore_settings};
use crate::{Record, store::binary::Rows};

#[derive(Clone, Debug)]
pub struct Table {
    pub name: TableName,
    /// The columns that are not named after their part.
    pub columns: BTreeMap<String, Part>,
}

/// A part of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Topic,
    Partition,
    Offset,
    Timestamp,
    EventId,
    Key,
    Value,
    Headers,
}

#[derive(Deserialize)]
struct Column {
    name: String,
    /// For a domain, its base type.
    kind: String,
    /// It is NOT NULL and has no default.
    needed: bool,
    allowed: bool,
}

/// Writes one cell.
type Encode = fn(&mut Rows, Part, &Record) -> Result<()>;

impl Table {
    /// The table with the columns that are filled, as SQL, and how each is.
    async fn plan(&self, connection: &mut Connection, first: &str) -> Result<(String, Vec<(Part, Encode)>)> {
        let (name, mut names, mut plan) = (&self.name, Vec::new(), Vec::new());
        let sql = format!(
            "{first} SELECT json_agg(json_build_object(
                'name', attname, 'kind', coalesce(nullif(typbasetype, 0), atttypid)::regtype,
                'needed', attnotnull AND NOT atthasdef AND attidentity = '' AND typdefault IS NULL,
                'allowed', has_column_privilege(attrelid, attnum, 'INSERT')) ORDER BY attnum)
            FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
            WHERE attrelid = to_regclass({}) AND attnum > 0 AND NOT attisdropped AND attgenerated = ''",
            literal(&name.sql())
        );
        connection.send_query(&sql).await?;
        let columns = connection.last_json::<Option<Vec<Column>>>().await?.ok_or_else(|| {
            Error::config(format!("table {name} does not exist")).help(format!(
                r#"CREATE TABLE {name} (topic text, partition int, "offset" bigint, timestamp timestamptz, key bytea, value bytea, headers jsonb);"#
            ))
        })?;
        if let Some(unknown) =
            self.columns.keys().find(|name| columns.iter().all(|column| column.name != **name))
        {
            return Err(
                Error::config(format!("table {name} has no column {unknown:?}")).help("correct columns")
            );
        }
        for Column { name: column, kind, needed, allowed } in &columns {
            let own_name = || {
                Part::deserialize(column.as_str().into_deserializer())
                    .map_err(|_: serde::de::value::Error| ())
            };
            let Some(part) = self.columns.get(column).copied().or_else(|| own_name().ok()) else {
                if *needed {
                    return Err(Error::config(format!(
                        "nothing fills column {column:?} of {name}, which is NOT NULL"
                    ))
                    .help(format!(
                        r#"give it a default, or a part of the record: columns = {{ {column} = "value" }}"#
                    )));
                }
                continue;
            };
            if !allowed {
                return Err(Error::config(format!("this role may not insert into {name}"))
                    .help(format!("GRANT INSERT ON {name} TO role;")));
            }
            let unfit = |types| {
                Error::config(format!("column {column:?} of {name} is {kind}"))
                    .help(format!("make it {types}"))
            };
            plan.push((part, encoder(part, kind).map_err(unfit)?));
            names.push(quote_identifier(column));
        }
        if plan.iter().all(|(part, _)| *part != Part::Value) {
            return Err(Error::config(format!("no column of {name} takes the record's value"))
                .help(r#"call one "value", or name one: columns = { payload = "value" }"#));
        }
        Ok((format!("{} ({})", name.sql(), names.join(", ")), plan))
    }
}

impl Handler for Table {
    async fn prepare(&mut self, connection: &mut Connection) -> Result<()> {
        self.plan(connection, "").await?;
        restore_settings(connection).await
    }

    async fn apply(&mut self, connection: &mut Connection, records: &[Record<'_>]) -> Result<()> {
        // Binary cells carry no types, so the table must not change between the plan and the copy.
        let lock = format!("LOCK ONLY {} IN ROW EXCLUSIVE MODE;", self.name.sql());
        let (target, plan) = self.plan(connection, &lock).await?;
        let size = |record: &Record| record.value.map_or(0, <[u8]>::len) + record.headers.len() + 160;
        let mut rows = Rows::with_capacity(records.iter().map(size).sum());
        for record in records {
            rows.begin_row(plan.len());
            plan.iter().try_for_each(|(part, encode)| encode(&mut rows, *part, record))?;
        }
        rows.copy_into(connection, &target).await
    }
}

/// How `part` goes into a column of type `kind`, or else the types that it can go into.
fn encoder(part: Part, kind: &str) -> Result<Encode, &'static str> {
    macro_rules! cell {
        (|$rows:ident, $part:pat_param, $record:ident| $write:expr) => {
            Ok(|$rows, $part, $record| {
                $write;
                Ok(())
            })
        };
    }
    match (part, kind) {
        (Part::Partition, "integer") => {
            cell!(|rows, _, record| rows.cell(Some(&record.partition.to_be_bytes())))
        }
        (Part::Partition, _) => Err("integer"),
        (Part::Offset, "bigint") => cell!(|rows, _, record| rows.cell(Some(&record.offset.to_be_bytes()))),
        (Part::Offset, _) => Err("bigint"),
        (Part::Timestamp, "timestamp with time zone") => cell!(|rows, _, record| rows.time(record.timestamp)),
        (Part::Timestamp, _) => Err("timestamptz"),
        (_, "bytea" | "text" | "character varying" | "json") => {
            cell!(|rows, part, record| rows.cell(bytes(part, record)))
        }
        (_, "jsonb") => cell!(|rows, part, record| rows.jsonb(bytes(part, record))),
        (_, "uuid") => cell!(|rows, part, record| rows
            .cell(bytes(part, record).map(uuid).transpose()?.as_ref().map(|id| &id[..]))),
        _ => Err("bytea, text, json, jsonb or uuid"),
    }
}

fn bytes<'a>(part: Part, record: &Record<'a>) -> Option<&'a [u8]> {
    match part {
        Part::Topic => Some(record.topic.as_bytes()),
        Part::EventId => record.event_id,
        Part::Key => record.key,
        Part::Value => record.value,
        Part::Headers => Some(record.headers),
        Part::Partition | Part::Offset | Part::Timestamp => None,
    }
}

/// Fails as the server would, so that the record counts as bad.
fn uuid(text: &[u8]) -> Result<[u8; 16]> {
    let mut digits = text.iter().copied().filter(|&byte| byte != b'-');
    let hex: [u8; 32] = std::array::from_fn(|_| digits.next().unwrap_or(0));
    const_hex::decode_to_array(hex).ok().filter(|_| digits.next().is_none()).ok_or_else(|| Error {
        origin: Some(Box::new(Origin { sqlstate: "22P02".into(), routine: String::new() })),
        ..Error::config("invalid input syntax for type uuid")
    })
}
