//! Deletes the rows whose receipts have come of age. It holds no WAL, and so stands outside the
//! ledger. Going over a receipt twice, as after a crash, does no harm.

use std::time::Duration;

use jiff::Timestamp;
use tokio::{sync::watch, time::sleep};
use walpost_core::{Result, checkpoint::Checkpoint};
use walpost_kafka::{Cluster, receipts};
use walpost_postgres::{
    Primary,
    cleanup::{self, DeliveredRows},
};

use crate::{meters::Meters, prepared::Prepared};

/// What the sweep tells the stream's loop.
pub struct Report {
    /// It has been through every outbox once.
    pub swept: bool,
    /// For each outbox, the offset of its first receipt that is not dealt with.
    pub offsets: Vec<i64>,
}

impl Report {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        Self { swept: false, offsets: checkpoint.outboxes.iter().map(|state| state.swept).collect() }
    }

    pub fn store_in(&self, checkpoint: &mut Checkpoint) {
        checkpoint.outboxes.iter_mut().zip(&self.offsets).for_each(|(state, offset)| state.swept = *offset);
    }
}

pub async fn run(
    primary: &Primary,
    cluster: &Cluster,
    outboxes: &[Prepared],
    report: watch::Sender<Report>,
    meters: &Meters,
) -> Result<()> {
    let mut connection = None;
    loop {
        for (at, prepared) in outboxes.iter().enumerate() {
            let (Some(age), Some(cleanup)) = (prepared.outbox.delete_after(), &prepared.cleanup) else {
                continue;
            };
            let cutoff = Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN).as_millisecond();
            let mut more = true;
            while more {
                let from = report.borrow().offsets[at];
                let (due, mut keys) =
                    (receipts::due(cluster, &prepared.name, from, cutoff).await?, DeliveredRows::default());
                for receipt in &due.receipts {
                    keys.push_receipt(receipt);
                }
                if keys.rows() > 0 {
                    let connection = match &mut connection {
                        Some(connection) => connection,
                        none => none.insert(cleanup::connect(primary).await?),
                    };
                    meters.cleaned.inc_by(cleanup.run(connection, keys).await?);
                }
                report.send_modify(|report| report.offsets[at] = due.next);
                more = due.more;
            }
        }
        report.send_modify(|report| report.swept = true);
        match outboxes.iter().filter_map(|prepared| prepared.outbox.delete_after()).min() {
            Some(age) => sleep((age / 10).clamp(Duration::from_secs(1), Duration::from_secs(10))).await,
            None => return std::future::pending().await,
        }
    }
}
