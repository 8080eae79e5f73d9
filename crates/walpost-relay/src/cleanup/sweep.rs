//! Deletes the rows whose receipts have come of age. It holds no WAL, and so has no say in what is
//! confirmed. Going over a receipt twice, as after a crash, does no harm.

use std::time::Duration;

use jiff::Timestamp;
use tokio::{sync::mpsc, time::sleep};
use walpost_core::Result;
use walpost_kafka::{Cluster, receipts};
use walpost_postgres::cleanup::DeliveredRows;

use super::Cleaner;

pub enum Swept {
    /// The outbox's receipts below `offset` are dealt with, and named so many more `rows`.
    Receipts { outbox: usize, offset: i64, rows: u64 },
    /// It has been through every outbox.
    Round,
}

/// `offsets` has each outbox's first receipt that is not dealt with.
pub async fn run(
    mut cleaner: Cleaner<'_>,
    cluster: &Cluster,
    mut offsets: Vec<i64>,
    swept: mpsc::UnboundedSender<Swept>,
) -> Result<()> {
    let outboxes = cleaner.outboxes;
    let ages =
        || outboxes.iter().enumerate().filter_map(|(at, outbox)| Some((at, outbox.config.delete_after()?)));
    loop {
        for (outbox, age) in ages() {
            let cutoff = Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN).as_millisecond();
            let mut more = true;
            while more {
                let due = receipts::due(cluster, &outboxes[outbox].id, offsets[outbox], cutoff).await?;
                let mut rows = DeliveredRows::default();
                due.receipts.iter().for_each(|receipt| rows.push_receipt(receipt));
                let rows = cleaner.clean_outbox(outbox, rows).await?;
                offsets[outbox] = due.next;
                swept.send(Swept::Receipts { outbox, offset: due.next, rows }).ok();
                more = due.more;
            }
        }
        swept.send(Swept::Round).ok();
        let Some(age) = ages().map(|(_, age)| age).min() else { return Ok(()) };
        sleep((age / 10).clamp(Duration::from_secs(1), Duration::from_secs(10))).await;
    }
}
