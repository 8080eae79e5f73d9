//! An outbox's config, bound to its table as it is now.

use tracing::warn;
use walpost_core::{
    Error, Mapper, Result,
    decoder::Binding,
    formats::state::State,
    guards::{self, Observed},
    mapping::Layout,
    outbox::{AfterDelivery, Outbox},
    row::{message, types},
};
use walpost_postgres::{
    Connection, Primary,
    cleanup::Cleanup,
    scan::Scan,
    table::{self, Table},
};

use crate::Relay;

#[derive(Clone)]
pub struct BoundOutbox {
    pub config: Outbox,
    /// Its place in the config, and in the aligned state.
    pub place: usize,
    pub id: String,
    pub name: String,
    /// `None` for logical messages.
    pub table: Option<Table>,
    /// These index the table's columns.
    pub key: Vec<usize>,
    pub order_by: Option<usize>,
    pub cleanup: Option<Cleanup>,
    user: String,
}

impl BoundOutbox {
    /// `state` is aligned.
    pub async fn all(
        relay: &Relay,
        connection: &mut Connection,
        primary: &Primary,
        state: &State,
        seen: &Observed,
    ) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for place in 0..relay.outboxes.len() {
            all.push(Self::new(relay, place, connection, primary, state, seen).await?);
        }
        Ok(all)
    }

    /// Refuses an outbox whose table is missing, is unfit, or does not fit the config.
    pub async fn new(
        relay: &Relay,
        place: usize,
        connection: &mut Connection,
        primary: &Primary,
        state: &State,
        seen: &Observed,
    ) -> Result<Self> {
        let config = &relay.outboxes[place];
        let mut bound = Self {
            config: config.clone(),
            place,
            id: state.outboxes[place].id.clone(),
            name: config.name(),
            table: None,
            key: Vec::new(),
            order_by: None,
            cleanup: None,
            user: primary.postgres.user().to_owned(),
        };
        if let Some(name) = config.table() {
            let Some(observed) = guards::table_of(state, seen, place) else {
                return Err(table::missing(name, primary, &table::list(connection).await?));
            };
            guards::table_refusal(observed, seen).map_or(Ok(()), Err)?;
            let table = Table::find(connection, primary, &observed.name)
                .await?
                .filter(|table| table.oid == observed.oid());
            bound.table =
                Some(table.ok_or_else(|| Error::transient(format!("table {name} has just been renamed")))?);
        }
        bound.fit()
    }

    fn fit(self) -> Result<Self> {
        let (outbox, mut bound) = (self.config.clone(), self);
        let Some(table) = &bound.table else { return bound.mapper().fits().map(|()| bound) };
        let explain = |error: Error| match table.unpublished.as_slice() {
            [] => error,
            columns => error.detail(format!(
                "generated, or left out by the publication, and so never streamed: {}",
                columns.join(", ")
            )),
        };
        bound.mapper().fits().map_err(explain)?;
        let layout = Layout::new(&outbox.source, &table.columns);
        let find = |name: &String, needed_by| layout.column(name, needed_by).map_err(explain);
        bound.key = match outbox.primary_key.as_slice() {
            [] => table
                .key
                .iter()
                .map(|name| find(name, "the primary key"))
                .collect::<Result<_>>()
                .unwrap_or_default(),
            stated => stated.iter().map(|name| find(name, "primary_key")).collect::<Result<_>>()?,
        };
        bound.order_by = outbox.order_by.as_ref().map(|name| find(name, "order_by")).transpose()?;
        if outbox.after_delivery != AfterDelivery::Keep {
            bound.require_key("after_delivery")?;
        }
        bound.cleanup = Cleanup::new(table, &bound.key, &outbox, &bound.user)?;
        Ok(bound)
    }

    pub fn binding(&self) -> Binding {
        Binding {
            outbox: self.config.clone(),
            table: self.table.as_ref().map(|table| (table.oid, table.name.clone())),
            columns: self.table.as_ref().map_or_else(message::columns, |table| table.columns.clone()),
            key: self.names(&self.key),
        }
    }

    /// For rows that are scanned now, and for messages.
    pub fn mapper(&self) -> Mapper {
        self.binding().mapper()
    }

    /// Says so if the table has been renamed, and the config has not followed.
    pub fn stale_name(&self) -> Option<Error> {
        let table = self.table.as_ref().filter(|table| self.config.table() != Some(&table.name))?;
        let doubt = Error::config(format!(
            "table {} is now called {}, and walpost follows it",
            self.name, table.name
        ));
        Some(doubt.help(format!("set table = {:?} in its [[outbox]] section", table.name.to_string())))
    }

    pub fn names(&self, columns: &[usize]) -> Vec<String> {
        self.table.iter().flat_map(|table| columns.iter().map(|&at| table.columns[at].name.clone())).collect()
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
            warn!(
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
