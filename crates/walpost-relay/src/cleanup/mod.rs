//! Deletes or marks delivered rows beside the stream. The slot is confirmed only behind it, so after a
//! crash the stream brings those rows again.

pub mod sweep;

use std::{collections::BTreeMap, time::Duration};

use tokio::{sync::mpsc, time::sleep};
use walpost_core::{Mapper, Result, row::Row};
use walpost_postgres::{
    Connection, Primary,
    cleanup::{self, DeliveredRows},
};

use crate::outbox::BoundOutbox;

/// Lets the rows of many small commits gather into one statement.
const PAUSE: Duration = Duration::from_millis(50);
const ROWS_AT_ONCE: usize = 50_000;

/// The rows of one or more batches.
#[derive(Default)]
pub struct RowsToClean {
    /// By outbox.
    rows: BTreeMap<usize, DeliveredRows>,
    xids: Vec<u32>,
    /// How many were added, also those that cannot be found by a key.
    count: usize,
}

impl RowsToClean {
    pub fn add(&mut self, outbox: usize, mapper: &Mapper, row: &Row) {
        self.rows.entry(outbox).or_default().push(mapper, row);
        self.xids.extend(
            row.commit.map(|commit| commit.transaction.xid).filter(|xid| self.xids.last() != Some(xid)),
        );
        self.count += 1;
    }

    fn append(&mut self, other: Self) {
        for (outbox, rows) in other.rows {
            self.rows.entry(outbox).or_default().append(rows);
        }
        self.xids.extend(other.xids);
        self.count += other.count;
    }
}

/// Connects once there is something to clean up.
pub struct Cleaner<'a> {
    primary: &'a Primary,
    outboxes: &'a [BoundOutbox],
    connection: Option<Connection>,
}

/// How many rows were dealt with, and how many of those were looked for in their table.
pub struct Cleaned {
    pub rows: usize,
    pub looked_for: u64,
}

impl<'a> Cleaner<'a> {
    pub fn new(primary: &'a Primary, outboxes: &'a [BoundOutbox]) -> Self {
        Self { primary, outboxes, connection: None }
    }

    /// Cleans up the rows of stored batches, in order.
    pub async fn run(
        mut self,
        mut stored: mpsc::UnboundedReceiver<RowsToClean>,
        cleaned: mpsc::UnboundedSender<Cleaned>,
    ) -> Result<()> {
        while let Some(mut rows) = stored.recv().await {
            while rows.count < ROWS_AT_ONCE
                && let Ok(more) = stored.try_recv()
            {
                rows.append(more);
            }
            cleanup::wait_until_visible(self.connection().await?, &rows.xids).await?;
            cleaned.send(self.clean(rows).await?).ok();
            if stored.is_empty() {
                sleep(PAUSE).await;
            }
        }
        Ok(())
    }

    pub async fn clean(&mut self, rows: RowsToClean) -> Result<Cleaned> {
        let mut cleaned = Cleaned { rows: rows.count, looked_for: 0 };
        for (outbox, rows) in rows.rows {
            cleaned.looked_for += self.clean_outbox(outbox, rows).await?;
        }
        Ok(cleaned)
    }

    async fn clean_outbox(&mut self, outbox: usize, rows: DeliveredRows) -> Result<u64> {
        match &self.outboxes[outbox].cleanup {
            Some(cleanup) if rows.rows() > 0 => cleanup.run(self.connection().await?, rows).await,
            _ => Ok(0),
        }
    }

    async fn connection(&mut self) -> Result<&mut Connection> {
        Ok(match &mut self.connection {
            Some(connection) => connection,
            none => none.insert(cleanup::connect(self.primary).await?),
        })
    }
}
