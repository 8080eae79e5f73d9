//! Which retained rows `replay` and `verify` look at.

use jiff::Timestamp;
use walpost_core::{Error, Result, TableName, mapping::Layout};
use walpost_postgres::scan::Scan;

use crate::outbox::BoundOutbox;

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

impl Selection {
    /// The outboxes that have a table and are picked.
    pub(super) fn pick<'a>(&self, outboxes: &'a [BoundOutbox]) -> Result<Vec<&'a BoundOutbox>> {
        let picked = |outbox: &&BoundOutbox| {
            let is_named = |named| outbox.config.table() == Some(named);
            outbox.table.as_ref().is_some_and(|table| {
                self.outbox.as_ref().is_none_or(|named| is_named(named) || *named == table.name)
            })
        };
        let found: Vec<_> = outboxes.iter().filter(picked).collect();
        if found.is_empty() {
            let known: Vec<_> = outboxes.iter().map(|outbox| outbox.name.as_str()).collect();
            return Err(Error::config("there is no such outbox table to read rows from")
                .detail(format!("the config has: {}", known.join(", "))));
        }
        Ok(found)
    }

    pub(super) fn narrow<'a>(&self, outbox: &BoundOutbox, scan: Scan<'a>) -> Result<Scan<'a>> {
        let mut scan = scan.matching(self.condition.as_deref());
        for (operator, time) in [(">=", self.since), ("<", self.until)] {
            if let Some(time) = time {
                scan = scan.comparing(self.time_column(outbox)?, operator, &time.to_string());
            }
        }
        Ok(scan)
    }

    /// The one that was named, or else `order_by`, or else the only timestamp that is never NULL.
    pub(super) fn time_column(&self, outbox: &BoundOutbox) -> Result<usize> {
        let columns = outbox.table.as_ref().map_or(&[][..], |table| &table.columns);
        let layout = Layout::new(&outbox.config.source, columns);
        let named = self.time_column.as_ref().map(|name| layout.column(name, "--time-column")).transpose()?;
        let always_set: Vec<_> =
            (0..columns.len()).filter(|&at| columns[at].is_time() && columns[at].not_null).collect();
        let only = <[usize; 1]>::try_from(always_set).ok().map(|[only]| only);
        let is_time = |at: &usize| columns[*at].is_time();
        named.or(outbox.order_by.filter(is_time)).or(only).filter(is_time).ok_or_else(|| {
            Error::config(format!("--since and --until need a timestamp column of {}", outbox.name))
                .help("name one with --time-column, or pick rows with --where")
        })
    }
}
