//! Jobs that run beside a relay and send events again: replay, verify with repair, and redrive.
//! Each has its own transactional id, and none writes the checkpoint.

mod dead_letters;
mod replay;
mod tally;
mod verify;

pub use dead_letters::{Redriven, ShownLetter};
use jiff::Timestamp;
pub use replay::Replayed;
pub use verify::{Audit, Findings};
use walpost_core::{Error, Result, TableName, mapping::Layout};
use walpost_kafka::{Cluster, receipts};
use walpost_postgres::{
    Connection, Primary,
    cleanup::{self, DeliveredRows},
    scan::Scan,
};

use crate::{Relay, prepared::Prepared};

/// Which retained rows a job looks at.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub outbox: Option<TableName>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub time_column: Option<String>,
    /// SQL.
    pub condition: Option<String>,
}

/// A job's connections. It holds no lock.
struct Workbench {
    primary: Primary,
    connection: Connection,
    cluster: Cluster,
    outboxes: Vec<Prepared>,
}

impl Workbench {
    async fn open(relay: &Relay) -> Result<Self> {
        let (primary, mut connection) = Primary::find(&(relay.postgres)()?).await?;
        let outboxes = Prepared::all(&mut connection, &primary, &relay.outboxes).await?;
        Ok(Self { primary, connection, cluster: Cluster::connect(&(relay.kafka)()?).await?, outboxes })
    }

    /// For a job that delivers events for the first time, and so may write receipts.
    async fn open_to_deliver(relay: &Relay) -> Result<Self> {
        let bench = Self::open(relay).await?;
        if let Some(age) = relay.longest_delete_after() {
            receipts::ensure_topic(&bench.cluster, age).await?;
        }
        Ok(bench)
    }
}

/// Does for rows that a job has delivered what `after_delivery` asks.
async fn clean_up(primary: &Primary, prepared: &Prepared, keys: DeliveredRows) -> Result<()> {
    match prepared.cleanup.as_ref().filter(|_| prepared.cleans_at_once() && keys.rows() > 0) {
        Some(statement) => statement.run(&mut cleanup::connect(primary).await?, keys).await.map(drop),
        None => Ok(()),
    }
}

impl Selection {
    /// The outboxes that have a table and are picked, with their places among all.
    fn pick<'a>(&self, outboxes: &'a [Prepared]) -> Result<Vec<(usize, &'a Prepared)>> {
        let picked = |prepared: &Prepared| {
            prepared
                .outbox
                .table()
                .is_some_and(|table| self.outbox.as_ref().is_none_or(|named| named == table))
        };
        let found: Vec<_> = outboxes.iter().enumerate().filter(|(_, prepared)| picked(prepared)).collect();
        if found.is_empty() {
            let known: Vec<_> = outboxes.iter().map(|prepared| prepared.name.as_str()).collect();
            return Err(Error::config("there is no such outbox table to read rows from")
                .detail(format!("the config has: {}", known.join(", "))));
        }
        Ok(found)
    }

    fn narrow<'a>(&self, prepared: &Prepared, scan: Scan<'a>) -> Result<Scan<'a>> {
        let mut scan = scan.matching(self.condition.as_deref());
        for (operator, time) in [(">=", self.since), ("<", self.until)] {
            if let Some(time) = time {
                scan = scan.comparing(self.time_column(prepared)?, operator, &time.to_string());
            }
        }
        Ok(scan)
    }

    /// The one that was named, or else `order_by`, or else the only timestamp that is never NULL.
    fn time_column(&self, prepared: &Prepared) -> Result<usize> {
        let columns = prepared.table.as_ref().map_or(&[][..], |table| &table.columns);
        let layout = Layout::new(&prepared.outbox.source, columns);
        let named = self.time_column.as_ref().map(|name| layout.column(name, "--time-column")).transpose()?;
        let always_set: Vec<_> =
            (0..columns.len()).filter(|&at| columns[at].is_time() && columns[at].not_null).collect();
        let only = <[usize; 1]>::try_from(always_set).ok().map(|[only]| only);
        let is_time = |at: &usize| columns[*at].is_time();
        named.or(prepared.order_by.filter(is_time)).or(only).filter(is_time).ok_or_else(|| {
            Error::config(format!("--since and --until need a timestamp column of {}", prepared.name))
                .help("name one with --time-column, or pick rows with --where")
        })
    }
}
