//! Cleans up delivered rows beside the stream. The slot is confirmed only behind it, so after a
//! crash the stream gives the keys back.

use std::time::Duration;

use foldhash::HashSet;
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};
use walpost_core::{Result, ledger::Confirmable, mapping::Mapper, row::Row};
use walpost_kafka::{Cluster, letters::DeadLetters};
use walpost_postgres::{
    Primary,
    cleanup::{self, DeliveredRows},
};

use crate::{meters::Meters, prepared::Prepared};

/// Lets the keys of many small commits gather into one statement.
const PAUSE: Duration = Duration::from_millis(50);

/// The rows of one or more batches.
#[derive(Default)]
pub struct Chores {
    /// For each outbox.
    keys: Vec<DeliveredRows>,
    xids: Vec<u32>,
}

impl Chores {
    pub fn add(&mut self, outbox: usize, mapper: &Mapper, row: &Row) {
        // Rows from before the table had its key cannot be found by it.
        if let Some(commit) = row.commit.filter(|_| !mapper.key.is_empty()) {
            self.of(outbox).push(mapper, row);
            self.xids.extend(Some(commit.transaction.xid).filter(|xid| self.xids.last() != Some(xid)));
        }
    }

    pub fn rows(&self) -> usize {
        self.keys.iter().map(DeliveredRows::rows).sum()
    }

    fn of(&mut self, outbox: usize) -> &mut DeliveredRows {
        self.keys.resize_with(self.keys.len().max(outbox + 1), DeliveredRows::default);
        &mut self.keys[outbox]
    }

    fn append(&mut self, other: Self) {
        other.keys.into_iter().enumerate().for_each(|(outbox, keys)| self.of(outbox).append(keys));
        self.xids.extend(other.xids);
    }
}

/// Takes the chores of stored batches, in order, and passes on their LSN once they are done.
pub async fn run(
    primary: &Primary,
    outboxes: &[Prepared],
    mut stored: mpsc::UnboundedReceiver<(Chores, Confirmable)>,
    cleaned: watch::Sender<Confirmable>,
    meters: &Meters,
) -> Result<()> {
    let mut connection = None;
    while let Some((mut chores, mut lsn)) = stored.recv().await {
        while chores.rows() < 50_000
            && let Ok((more, later)) = stored.try_recv()
        {
            chores.append(more);
            lsn = later;
        }
        let rows = chores.rows();
        if rows > 0 {
            let connection = match &mut connection {
                Some(connection) => connection,
                none => none.insert(cleanup::connect(primary).await?),
            };
            cleanup::wait_until_visible(connection, &chores.xids).await?;
            for (keys, prepared) in chores.keys.into_iter().zip(outboxes) {
                if let Some(cleanup) = &prepared.cleanup {
                    cleanup.run(connection, keys).await?;
                }
            }
            meters.cleanup_backlog.dec_by(rows as i64);
            meters.cleaned.inc_by(rows as u64);
        }
        cleaned.send_replace(lsn);
        if rows > 0 && stored.is_empty() {
            sleep(PAUSE).await;
        }
    }
    Ok(())
}

/// The rows whose events are dead letters. The relay has passed them, but they are not delivered.
#[derive(Default)]
pub struct SetAside {
    rows: HashSet<(String, String)>,
}

impl SetAside {
    pub async fn read(cluster: &Cluster) -> Result<Self> {
        let shelf = DeadLetters::read(cluster).await?;
        let rows =
            shelf.open().map(|shelved| (shelved.letter.outbox.clone(), shelved.letter.row.clone())).collect();
        Ok(Self { rows })
    }

    pub fn holds(&self, mapper: &Mapper, row: &Row) -> bool {
        !self.rows.is_empty() && self.rows.contains(&(mapper.outbox.name(), mapper.fingerprint(row)))
    }

    /// Whether Kafka has the event of a row that the relay has passed.
    pub fn was_delivered(&self, mapper: &Mapper, row: &Row) -> bool {
        mapper.passes(row) == Ok(true) && !self.holds(mapper, row)
    }
}
