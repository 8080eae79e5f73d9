//! Deletes or marks the rows whose events were delivered. The caller vouches that Kafka has them.
//!
//! A key can be used again, so a row is touched only if its hash, too, is that of a delivered row.

use std::time::Duration;

use tokio::time::sleep;
use walpost_core::{
    Error, ErrorKind, Mapper, Result, Source,
    formats::receipt::Receipt,
    mapping::Layout,
    outbox::AfterDelivery,
    quote_identifier,
    row::{Row, types},
};

use crate::{Connection, Primary, literal, table::Table};

/// Keeps each transaction, and so each row lock, short.
const ROWS_PER_STATEMENT: usize = 5_000;
/// The SQLSTATEs of an undefined table, column and schema.
const UNDEFINED: [&str; 3] = ["42P01", "42703", "3F000"];

/// The keys and hashes of some rows, in groups of one statement's size.
#[derive(Debug, Default)]
pub struct DeliveredRows(Vec<Group>);

#[derive(Debug)]
struct Group {
    /// The names of the key's columns.
    key: Vec<String>,
    /// The names of the other hashed columns. `None` for a version 1 receipt, which has no hashes.
    hashed: Option<Vec<String>>,
    rows: usize,
    /// The statement's parameters: one for each key column, and then one for the hashes.
    arrays: Vec<Array>,
}

impl DeliveredRows {
    /// Ignores a row from before its table had the key, since it cannot be found by it.
    pub fn push(&mut self, mapper: &Mapper, row: &Row) {
        if mapper.key.is_empty() {
            return;
        }
        let has_room = |group: &Group| {
            group.rows < ROWS_PER_STATEMENT
                && mapper.names(&mapper.key).eq(&group.key)
                && group.hashed.as_ref().is_some_and(|hashed| mapper.names(&mapper.hashed).eq(hashed))
        };
        if !self.0.last().is_some_and(has_room) {
            let names = |columns| mapper.names(columns).cloned().collect();
            self.0.push(Group::new(names(&mapper.key), Some(names(&mapper.hashed))));
        }
        let group = self.0.last_mut().expect("there is one by now");
        group.push(mapper.key.iter().map(|&at| row.cell(at)), Some(&mapper.row_hash(row)));
    }

    pub fn push_receipt(&mut self, receipt: &Receipt) {
        let hashed = receipt.has_hashes().then_some(&receipt.hashed);
        let mut hashes = receipt.hashes.iter();
        for keys in receipt.keys.chunks(ROWS_PER_STATEMENT) {
            let mut group = Group::new(receipt.columns.clone(), hashed.cloned());
            for key in keys {
                let hash = hashes.next();
                if key.len() == receipt.columns.len() {
                    group.push(key.iter().map(|text| Some(text.as_bytes())), hash.map(String::as_str));
                }
            }
            self.add(group);
        }
    }

    pub fn append(&mut self, other: Self) {
        for group in other.0 {
            self.add(group);
        }
    }

    pub fn rows(&self) -> usize {
        self.0.iter().map(|group| group.rows).sum()
    }

    fn add(&mut self, group: Group) {
        let has_room = |last: &Group| {
            last.rows + group.rows <= ROWS_PER_STATEMENT
                && last.key == group.key
                && last.hashed == group.hashed
        };
        match self.0.last_mut() {
            Some(last) if has_room(last) => {
                last.rows += group.rows;
                for (array, more) in last.arrays.iter_mut().zip(group.arrays) {
                    array.0.extend(more.0);
                }
            }
            _ => self.0.push(group),
        }
    }
}

impl Group {
    fn new(key: Vec<String>, hashed: Option<Vec<String>>) -> Self {
        let arrays = vec![Array::default(); key.len() + usize::from(hashed.is_some())];
        Self { key, hashed, rows: 0, arrays }
    }

    fn push<'a>(&mut self, key: impl Iterator<Item = Option<&'a [u8]>>, hash: Option<&'a str>) {
        self.rows += 1;
        for (array, element) in self.arrays.iter_mut().zip(key.chain([hash.map(str::as_bytes)])) {
            array.push(element);
        }
    }
}

/// The elements of an array literal, each led by a comma.
#[derive(Clone, Debug, Default)]
struct Array(Vec<u8>);

impl Array {
    fn push(&mut self, element: Option<&[u8]>) {
        let Some(element) = element else {
            self.0.extend_from_slice(b",NULL");
            return;
        };
        self.0.extend_from_slice(b",\"");
        for &byte in element {
            if matches!(byte, b'"' | b'\\') {
                self.0.push(b'\\');
            }
            self.0.push(byte);
        }
        self.0.push(b'"');
    }

    fn literal(&self) -> Vec<u8> {
        [b"{", self.0.get(1..).unwrap_or_default(), b"}"].concat()
    }
}

/// The statements that clean up one table.
#[derive(Clone, Debug)]
pub struct Cleanup {
    /// What comes before `WHERE`. It calls the table `t`.
    action: String,
    /// The keyword by which the action joins other rows.
    join: &'static str,
    /// What must hold for any row.
    condition: String,
    /// Gives the table's columns as they are now, and none if its name has gone to another table.
    columns_query: String,
    key: Vec<String>,
    /// The key's types, as SQL.
    key_types: Vec<String>,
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
        let target = format!("{} AS t", table.sql());
        let (action, condition) = match after {
            AfterDelivery::Keep => return Ok(None),
            AfterDelivery::Delete | AfterDelivery::DeleteAfter(_) if !table.rights.delete => {
                return Err(denied("DELETE".into()));
            }
            AfterDelivery::Delete | AfterDelivery::DeleteAfter(_) => {
                (format!("DELETE FROM {target}"), "true".into())
            }
            AfterDelivery::Mark { column, value } => {
                let source = Source::Table(name.clone());
                let layout = Layout::new(&source, &table.columns);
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
                (format!("UPDATE {target} SET {quoted} = {value}"), format!("t.{quoted} {unmarked}"))
            }
        };
        table.require_readable(user, "after_delivery")?;
        // A statement looks this name up once it has locked its table, so no swap can come between.
        let same_table = format!("{}::regclass = {}::oid", literal(&name.sql()), table.oid);
        Ok(Some(Self {
            action,
            join: if matches!(after, AfterDelivery::Mark { .. }) { "FROM" } else { "USING" },
            condition: format!("{same_table} AND {condition}"),
            columns_query: format!(
                "SELECT to_json(ARRAY(SELECT attname FROM pg_attribute
                    WHERE attrelid = {}::oid AND attnum > 0 AND NOT attisdropped AND {same_table}))",
                table.oid
            ),
            key: key.iter().map(|&at| table.columns[at].name.clone()).collect(),
            key_types: key.iter().map(|&at| table.sql_types[at].clone()).collect(),
            table: name.to_string(),
        }))
    }

    /// Returns how many rows it has looked for: not those that are known by another key, or by a
    /// column that is gone. Running it twice on the same rows does no harm.
    pub async fn run(&self, connection: &mut Connection, rows: DeliveredRows) -> Result<u64> {
        let groups: Vec<_> = rows.0.into_iter().filter(|group| group.key == self.key).collect();
        if groups.is_empty() {
            return Ok(0);
        }
        self.run_groups(connection, &groups).await.map_err(|mut error| {
            // The table has changed, and the next session looks at it again.
            if UNDEFINED.iter().any(|sqlstate| error.is(sqlstate)) {
                error.kind = ErrorKind::Transient;
            }
            error.context(format!("cannot clean up {}", self.table))
        })
    }

    async fn run_groups(&self, connection: &mut Connection, groups: &[Group]) -> Result<u64> {
        // Streamed rows can have columns that were added after the session looked at the table.
        let columns: Vec<String> = connection.json(&self.columns_query).await?;
        if columns.is_empty() {
            return Ok(0);
        }
        let mut rows = 0;
        for group in groups {
            if group.hashed.iter().flatten().any(|name| !columns.contains(name)) {
                continue;
            }
            let arrays: Vec<_> = group.arrays.iter().map(Array::literal).collect();
            let parameters: Vec<_> = arrays.iter().map(|array| Some(array.as_slice())).collect();
            connection.start(&self.statement(group), &parameters).await?;
            connection.last_row().await?;
            rows += group.rows as u64;
        }
        Ok(rows)
    }

    /// The key finds a group's rows, and only those are hashed.
    fn statement(&self, group: &Group) -> String {
        let Self { action, join, condition, .. } = self;
        let hash = group.hashed.as_ref().map(|hashed| row_hash(self.key.iter().chain(hashed)));
        // This needs no join, whose plan would suffer from an outbox's stale statistics. The hash
        // covers the key, so one row cannot pass by another's.
        if let ([name], [sql_type]) = (self.key.as_slice(), self.key_types.as_slice()) {
            let by_key = format!(
                "{action} WHERE {condition} AND t.{} = ANY ($1::{sql_type}[])",
                quote_identifier(name)
            );
            return match hash {
                Some(hash) => format!("{by_key} AND {hash} = ANY ($2::text[])"),
                None => by_key,
            };
        }
        let (mut arrays, mut aliases, mut conditions) = (Vec::new(), Vec::new(), Vec::new());
        for (number, (name, sql_type)) in (1..).zip(self.key.iter().zip(&self.key_types)) {
            arrays.push(format!("${number}::{sql_type}[]"));
            aliases.push(format!("key{number}"));
            conditions.push(format!("t.{} = d.key{number}", quote_identifier(name)));
        }
        if let Some(hash) = hash {
            arrays.push(format!("${}::text[]", self.key.len() + 1));
            aliases.push("hash".into());
            // IS TRUE keeps the planner from joining on the hash, for which it would hash every row.
            conditions.push(format!("({hash} = d.hash) IS TRUE"));
        }
        format!(
            "{action} {join} unnest({}) AS d ({}) WHERE {condition} AND {}",
            arrays.join(", "),
            aliases.join(", "),
            conditions.join(" AND ")
        )
    }
}

/// [`Mapper::row_hash`] in SQL. `concat` prints a value as the stream does, which a cast to text
/// does not, and `num_nulls`, unlike `IS NULL`, tells a NULL from a composite of NULLs.
fn row_hash<'a>(columns: impl Iterator<Item = &'a String>) -> String {
    let cell = |name: &String| {
        let column = format!("t.{}", quote_identifier(name));
        format!(
            "convert_to(concat(num_nulls({column}), {column}), pg_client_encoding()) || decode('00', 'hex')"
        )
    };
    let cells: Vec<_> = columns.map(cell).collect();
    format!("encode(substr(sha256({}), 1, 8), 'hex')", cells.join(" || "))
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
