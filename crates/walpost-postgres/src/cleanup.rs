//! Deletes or marks rows by key. The caller vouches that Kafka has them.

use std::time::Duration;

use tokio::time::sleep;
use walpost_core::{
    Error, Result,
    mapping::Layout,
    outbox::{AfterDelivery, Source},
    quote_identifier,
    row::{Row, types},
};

use crate::{Connection, Primary, literal, table::Table};

/// Keeps each transaction, and so each row lock, short.
const ROWS_PER_STATEMENT: usize = 5_000;

/// The keys of some rows, in groups of one statement's size.
#[derive(Debug, Default)]
pub struct Keys(Vec<Group>);

#[derive(Debug)]
struct Group {
    rows: usize,
    /// For each key column, the elements of an array literal, each led by a comma.
    columns: Vec<Vec<u8>>,
}

impl Keys {
    pub fn push(&mut self, row: &Row, key: &[usize]) {
        self.push_cells(key.iter().map(|&column| row.cell(column)));
    }

    pub fn push_cells<'a>(&mut self, key: impl ExactSizeIterator<Item = Option<&'a [u8]>>) {
        if self.0.last().is_none_or(|group| group.rows >= ROWS_PER_STATEMENT) {
            self.0.push(Group { rows: 0, columns: vec![Vec::new(); key.len()] });
        }
        let group = self.0.last_mut().expect("there is one by now");
        group.rows += 1;
        for (elements, cell) in group.columns.iter_mut().zip(key) {
            let Some(cell) = cell else {
                elements.extend_from_slice(b",NULL");
                continue;
            };
            elements.extend_from_slice(b",\"");
            for &byte in cell {
                elements.extend(matches!(byte, b'"' | b'\\').then_some(b'\\'));
                elements.push(byte);
            }
            elements.push(b'"');
        }
    }

    pub fn append(&mut self, other: Keys) {
        for group in other.0 {
            match self.0.last_mut().filter(|last| last.rows + group.rows <= ROWS_PER_STATEMENT) {
                Some(last) => {
                    last.rows += group.rows;
                    last.columns
                        .iter_mut()
                        .zip(group.columns)
                        .for_each(|(elements, more)| elements.extend(more));
                }
                None => self.0.push(group),
            }
        }
    }

    pub fn rows(&self) -> usize {
        self.0.iter().map(|group| group.rows).sum()
    }
}

/// The statement that cleans up one table.
#[derive(Clone, Debug)]
pub struct Cleanup {
    sql: String,
    table: String,
}

impl Cleanup {
    /// `None` if rows are kept. `key` indexes the table's columns.
    pub fn new(table: &Table, key: &[usize], after: &AfterDelivery, user: &str) -> Result<Option<Self>> {
        let (name, role) = (&table.name, quote_identifier(user));
        let denied = |right: String| {
            Error::config(format!("{user} may not clean up {name}, as after_delivery asks"))
                .help(format!("GRANT {right} ON {name} TO {role};"))
        };
        let (action, condition) = match after {
            AfterDelivery::Keep => return Ok(None),
            AfterDelivery::Delete | AfterDelivery::DeleteAfter(_) if !table.rights.delete => {
                return Err(denied("DELETE".into()));
            }
            AfterDelivery::Delete | AfterDelivery::DeleteAfter(_) => {
                (format!("DELETE FROM {}", name.sql()), "true".into())
            }
            AfterDelivery::Mark { column, value } => {
                let layout = Layout { source: &Source::Table(name.clone()), columns: &table.columns };
                let column = &table.columns[layout.column(column, "after_delivery")?];
                let quoted = quote_identifier(&column.name);
                if !table.rights.update.contains(&column.name) {
                    return Err(denied(format!("UPDATE ({quoted})")));
                }
                let value = match value {
                    Some(value) => literal(value),
                    None if column.is_time() => "now()".into(),
                    None if column.is_integer() => "1".into(),
                    None if column.type_oid == types::BOOL => "true".into(),
                    None => {
                        return Err(Error::config(format!(
                            "column {quoted} of {name} is neither a flag nor a time"
                        ))
                        .help(format!(
                            "say what to write: after_delivery = {{ mark = {quoted}, value = \"sent\" }}"
                        )));
                    }
                };
                let unmarked =
                    if value == "now()" { "IS NULL".into() } else { format!("IS DISTINCT FROM {value}") };
                (format!("UPDATE {} SET {quoted} = {value}", name.sql()), format!("{quoted} {unmarked}"))
            }
        };
        table.require_readable(user, "after_delivery")?;
        let columns: Vec<_> = key.iter().map(|&at| quote_identifier(&table.columns[at].name)).collect();
        let arrays: Vec<_> = key
            .iter()
            .enumerate()
            .map(|(place, &at)| format!("${}::{}[]", place + 1, table.sql_types[at]))
            .collect();
        let by_key = match (columns.as_slice(), arrays.as_slice()) {
            ([column], [array]) => format!("{column} = ANY ({array})"),
            _ => format!("({}) IN (SELECT * FROM unnest({}))", columns.join(", "), arrays.join(", ")),
        };
        Ok(Some(Self { sql: format!("{action} WHERE {by_key} AND {condition}"), table: name.to_string() }))
    }

    /// Running it twice on the same keys does no harm. Returns how many keys there were.
    pub async fn run(&self, connection: &mut Connection, keys: Keys) -> Result<u64> {
        let rows = keys.rows() as u64;
        for group in keys.0 {
            let arrays: Vec<_> =
                group.columns.iter().map(|elements| [b"{", &elements[1..], b"}"].concat()).collect();
            connection
                .start(&self.sql, &arrays.iter().map(|array| Some(array.as_slice())).collect::<Vec<_>>())
                .await?;
            connection
                .last_row()
                .await
                .map_err(|error| error.context(format!("cannot clean up {}", self.table)))?;
        }
        Ok(rows)
    }
}

/// Opens a connection whose commits outlast a crash, since the slot is confirmed on their word.
pub async fn connect(primary: &Primary) -> Result<Connection> {
    let mut connection = primary.connect().await?;
    let durable = "SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'";
    connection.query(durable).await?;
    Ok(connection)
}

/// The stream carries a transaction once it is flushed, but its rows can be seen only after a
/// synchronous standby has it too. Until then, cleaning up would miss them.
pub async fn wait_until_visible(connection: &mut Connection, xids: &[u32]) -> Result<()> {
    let sql = "SELECT json_build_array(pg_snapshot_xmax(s)::text::int8, ARRAY(SELECT pg_snapshot_xip(s)::text::int8))
        FROM pg_current_snapshot() AS s";
    while !xids.is_empty() {
        let (next, running): (u64, Vec<u64>) = connection.json(sql).await?;
        let visible = |&xid: &u32| {
            (xid.wrapping_sub(next as u32) as i32) < 0 && running.iter().all(|&other| other as u32 != xid)
        };
        if xids.iter().all(visible) {
            break;
        }
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}
