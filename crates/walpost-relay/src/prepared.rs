//! An outbox held against its table as it is now.

use walpost_core::{
    Error, Result,
    mapping::{Layout, Mapper},
    outbox::{AfterDelivery, Outbox},
    row::{Column, message, types},
};
use walpost_postgres::{Connection, Primary, cleanup::Cleanup, scan::Scan, table::Table};

#[derive(Clone)]
pub struct Prepared {
    pub outbox: Outbox,
    pub name: String,
    /// `None` for logical messages.
    pub table: Option<Table>,
    /// These index the table's columns.
    pub key: Vec<usize>,
    pub order_by: Option<usize>,
    pub cleanup: Option<Cleanup>,
    user: String,
}

impl Prepared {
    pub async fn all(
        connection: &mut Connection,
        primary: &Primary,
        outboxes: &[Outbox],
    ) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for outbox in outboxes {
            let table = match outbox.table() {
                Some(name) => Some(Table::require(connection, primary, name).await?),
                None => None,
            };
            all.push(Self::new(outbox, table, primary.postgres.user())?);
        }
        Ok(all)
    }

    /// Refuses an outbox whose config does not fit its table.
    pub fn new(outbox: &Outbox, table: Option<Table>, user: &str) -> Result<Self> {
        let (name, user) = (outbox.name(), user.to_owned());
        let mut prepared = Self {
            outbox: outbox.clone(),
            name,
            table,
            key: Vec::new(),
            order_by: None,
            cleanup: None,
            user,
        };
        let Some(table) = &prepared.table else { return prepared.mapper().fits().map(|()| prepared) };
        let explain = |error: Error| match table.unpublished.as_slice() {
            [] => error,
            columns => error.detail(format!(
                "generated, or left out by the publication, and so never streamed: {}",
                columns.join(", ")
            )),
        };
        prepared.mapper().fits().map_err(explain)?;
        let layout = Layout::new(&outbox.source, &table.columns);
        let find = |name: &String, needed_by| layout.column(name, needed_by).map_err(explain);
        prepared.key = match outbox.primary_key.as_slice() {
            [] => table
                .key
                .iter()
                .map(|name| find(name, "the primary key"))
                .collect::<Result<_>>()
                .unwrap_or_default(),
            stated => stated.iter().map(|name| find(name, "primary_key")).collect::<Result<_>>()?,
        };
        prepared.order_by = outbox.order_by.as_ref().map(|name| find(name, "order_by")).transpose()?;
        if outbox.after_delivery != AfterDelivery::Keep {
            prepared.require_key("after_delivery")?;
        }
        prepared.cleanup = Cleanup::new(table, &prepared.key, &outbox.after_delivery, &prepared.user)?;
        Ok(prepared)
    }

    /// For rows that are scanned now, and for messages.
    pub fn mapper(&self) -> Mapper {
        let columns = self.table.as_ref().map_or_else(message::columns, |table| table.columns.clone());
        Mapper::new(&self.outbox, columns, &self.names(&self.key))
    }

    /// For rows that had `columns` when they were written.
    pub fn mapper_for(&self, columns: Vec<Column>) -> Mapper {
        Mapper::for_older_layout(&self.outbox, columns, &self.names(&self.key))
    }

    pub fn names(&self, columns: &[usize]) -> Vec<String> {
        self.table.iter().flat_map(|table| columns.iter().map(|&at| table.columns[at].name.clone())).collect()
    }

    /// Whether each row is cleaned up as soon as Kafka has it.
    pub fn cleans_at_once(&self) -> bool {
        self.cleanup.is_some() && self.outbox.delete_after().is_none()
    }

    /// All its rows, in no order. `purpose` is what needs them, for errors.
    pub fn scan(&self, purpose: &str) -> Result<Scan<'_>> {
        let table = self
            .table
            .as_ref()
            .ok_or_else(|| Error::config(format!("{} leaves no rows for {purpose}", self.name)))?;
        table.require_readable(&self.user, purpose).map(|()| Scan::new(table))
    }

    /// All its rows, oldest first, in an order that a cursor can resume.
    pub fn ordered_scan(&self, purpose: &str) -> Result<Scan<'_>> {
        let scan = self.scan(purpose)?;
        self.require_key(purpose)?;
        let key = self.key.iter().copied().filter(|&at| Some(at) != self.order_by);
        Ok(scan.ordered_by(&self.order_by.into_iter().chain(key).collect::<Vec<_>>()))
    }

    /// Whether [`Self::ordered_scan`] gives the order of writing, as far as the column's type can tell.
    pub fn has_order(&self) -> bool {
        let first = self.table.as_ref().zip(self.key.first()).map(|(table, &at)| &table.columns[at]);
        self.order_by.is_some()
            || first.is_some_and(|column| {
                column.is_integer() || column.is_time() || column.type_oid == types::XID8
            })
    }

    pub fn warn_unless_ordered(&self) {
        if !self.has_order() {
            tracing::warn!(
                "the primary key of {} gives no order, so its rows may not go oldest first; set order_by to a time or a sequence",
                self.name
            );
        }
    }

    fn require_key(&self, purpose: &str) -> Result<()> {
        if self.key.is_empty() {
            return Err(Error::config(format!(
                "{} has no primary key in the stream, and {purpose} needs one",
                self.name
            ))
            .help(
                r#"add one, or name columns that are unique in its [[outbox]] section: primary_key = ["id"]"#,
            ));
        }
        Ok(())
    }
}
