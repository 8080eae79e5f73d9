//! Deletes delivered rows once they are old enough. It holds no WAL, and so stands outside the
//! ledger: a row counts as delivered once the slot is confirmed past the scan that found it.

use std::time::Duration;

use jiff::Timestamp;
use tokio::{sync::watch, time::sleep};
use tracing::{debug, warn};
use walpost_core::{
    Lsn, Result,
    checkpoint::{Checkpoint, Gap},
    outbox::AfterDelivery,
};
use walpost_kafka::{Cluster, checkpoints};
use walpost_postgres::{
    Primary, catalog,
    cleanup::{self, Keys},
};

use super::janitor::SetAside;
use crate::{meters::Meters, prepared::Prepared};

/// Bounds how long one scan holds its snapshot.
const ROWS_PER_SCAN: usize = 1_000_000;
const ROWS_PER_DELETE: usize = 20_000;

/// What the sweep tells the stream's loop.
#[derive(Clone, Copy, Default)]
pub struct Report {
    /// It has been through every outbox once.
    pub swept: bool,
    pub gap_verified: bool,
}

pub struct Sweep<'a> {
    pub primary: &'a Primary,
    pub cluster: &'a Cluster,
    pub outboxes: &'a [Prepared],
    pub meters: &'a Meters,
    pub checkpoint: Checkpoint,
    pub confirmed: watch::Receiver<Lsn>,
    pub report: watch::Sender<Report>,
}

impl Sweep<'_> {
    pub async fn run(mut self) -> Result<()> {
        let age = |prepared: &Prepared| match prepared.outbox.after_delivery {
            AfterDelivery::DeleteAfter { age, .. } => Some(age),
            _ => None,
        };
        let mut gap = self.checkpoint.gap.filter(|gap| !gap.verified);
        let shortest = self.outboxes.iter().filter_map(age).min();
        if gap.is_some() && shortest.is_some() {
            warn!(
                "delete_after is off since a gap was accepted, until `walpost verify` finds nothing missing"
            );
        }
        let mut set_aside = SetAside::default();
        loop {
            if let Some(Gap { until, .. }) = gap
                && checkpoints::verified(self.cluster).await.ok().flatten() == Some(until)
            {
                self.report.send_modify(|report| report.gap_verified = true);
                gap = None;
            }
            for (at, prepared) in self.outboxes.iter().enumerate().filter(|_| gap.is_none()) {
                while let Some(age) = age(prepared)
                    && self.sweep(at, age, &mut set_aside).await?
                {}
            }
            self.report.send_modify(|report| report.swept = true);
            match (gap, shortest) {
                (None, None) => return std::future::pending().await,
                (Some(_), _) => sleep(Duration::from_secs(5)).await,
                (_, Some(age)) => {
                    sleep((age / 10).clamp(Duration::from_secs(1), Duration::from_secs(600))).await
                }
            }
        }
    }

    /// Says whether there may be more to delete at once.
    async fn sweep(&mut self, at: usize, age: Duration, set_aside: &mut SetAside) -> Result<bool> {
        let prepared = &self.outboxes[at];
        let (Some(column), Some(cleanup)) = (prepared.aged_by, &prepared.cleanup) else { return Ok(false) };
        let (mut reader, mut writer) = (self.primary.connect().await?, cleanup::connect(self.primary).await?);
        let now: Timestamp = reader.json("SELECT to_json(now())").await?;
        let Ok(cutoff) = now.checked_sub(age) else { return Ok(false) };
        let mut scan = prepared.scan("after_delivery")?.comparing(column, "<", &cutoff.to_string());
        if let Some(began) = self.checkpoint.outboxes[at].unsent_before {
            scan = scan.comparing(column, ">=", &began.to_string());
        }
        if prepared.outbox.filter.is_none() {
            scan = scan.only(&prepared.key).limit(ROWS_PER_SCAN);
        }
        let mut rows = scan.rows(&mut reader).await?;
        let mut more = rows.advance().await?;
        if more {
            let horizon = catalog::horizon(&mut writer).await?;
            if self.confirmed.wait_for(|confirmed| *confirmed >= horizon).await.is_err() {
                return Ok(false);
            }
            *set_aside = std::mem::take(set_aside).refresh(self.cluster).await?;
        }
        let (mapper, mut deleted) = (prepared.mapper(), 0);
        while more {
            let mut keys = Keys::default();
            for _ in 0..ROWS_PER_DELETE {
                if more && set_aside.was_delivered(&mapper, &rows.row()) {
                    keys.push(&rows.row(), &mapper.key);
                }
                more = more && rows.advance().await?;
            }
            deleted += keys.rows();
            self.meters.cleaned.inc_by(cleanup.run(&mut writer, keys).await?);
        }
        debug!("deleted {deleted} rows of {} by age", prepared.name);
        Ok(deleted > ROWS_PER_SCAN / 2)
    }
}
