//! Pours a table scan into Kafka, in batches of one transaction's size. Backfill, replay and repair
//! differ only in which rows they pick and what they store.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::sleep_until;
use tracing::info;
use walpost_core::{Error, Field, Result, mapping::Mapper, row::Row};
use walpost_postgres::{
    Connection,
    cleanup::DeliveredRows,
    scan::{Cursor, Rows, Scan},
};

use crate::{
    post::{Fate, Post},
    prepared::Prepared,
};

/// An open transaction holds up the consumers of its partitions, so each stays short.
const BATCH_AGE: Duration = Duration::from_millis(500);
const BATCH_KEYS: usize = 50_000;
const LOG_EVERY: Duration = Duration::from_secs(10);

pub struct Pour<'c> {
    rows: Rows<'c>,
    mapper: Mapper,
    /// The columns of the scan's order, and their values in the last row that was dealt with.
    cursor: Vec<(usize, Field)>,
    collect_keys: bool,
    progress: Progress,
}

/// What was handed to the courier, and is for the caller to commit.
#[derive(Default)]
pub struct Batch {
    pub sent: u64,
    /// `None` if no row was dealt with.
    pub cursor: Option<Cursor>,
    /// The rows that were sent, if they are to be cleaned up.
    pub keys: DeliveredRows,
    pub last: bool,
    /// The event that follows cannot be sent.
    pub stopped: Option<Error>,
}

impl<'c> Pour<'c> {
    /// `job` names the work in the progress bar and the log.
    pub async fn start(
        job: &str,
        prepared: &Prepared,
        scan: &Scan<'_>,
        connection: &'c mut Connection,
    ) -> Result<Self> {
        let progress = Progress::new(format!("{job} of {}", prepared.name), scan, connection).await?;
        Ok(Self {
            rows: scan.rows(connection).await?,
            mapper: prepared.mapper(),
            cursor: scan.order().iter().map(|&column| (column, Field::default())).collect(),
            collect_keys: false,
            progress,
        })
    }

    pub fn collecting_keys(mut self, collect: bool) -> Self {
        self.collect_keys = collect;
        self
    }

    /// Sends the next rows that `wanted` picks.
    pub async fn next(
        &mut self,
        post: &mut Post<'_>,
        mut wanted: impl FnMut(&mut Mapper, &Row) -> bool,
    ) -> Result<Batch> {
        let (mut batch, mut read) = (Batch::default(), 0);
        let deadline = Instant::now() + BATCH_AGE;
        let mut due = std::pin::pin!(sleep_until(deadline.into()));
        while read % 64 != 0 || Instant::now() < deadline && batch.keys.rows() < BATCH_KEYS {
            tokio::select! {
                biased;
                more = self.rows.advance() => batch.last = !more?,
                outcome = post.courier.progress() => { outcome?; continue }
                () = &mut due => break,
            }
            let row = self.rows.row();
            if batch.last {
                break;
            }
            if wanted(&mut self.mapper, &row) {
                match post.send(&mut self.mapper, &row).await? {
                    Fate::Sent => {
                        batch.sent += 1;
                        if self.collect_keys {
                            batch.keys.push(&self.mapper, &row);
                        }
                    }
                    Fate::LeftOut | Fate::SetAside => {}
                    Fate::Stopped(error) => {
                        batch.stopped = Some(error);
                        break;
                    }
                }
            }
            for (column, value) in &mut self.cursor {
                match row.cell(*column) {
                    Some(cell) => value.set(cell),
                    None => value.clear(),
                }
            }
            read += 1;
        }
        let text =
            |(_, value): &(usize, Field)| value.get().map(|text| String::from_utf8_lossy(text).into_owned());
        batch.cursor = (read > 0).then(|| self.cursor.iter().map(text).collect());
        self.progress.add(read);
        Ok(batch)
    }
}

/// A bar on a terminal, and a line in the log now and then elsewhere.
struct Progress {
    bar: ProgressBar,
    logged: Instant,
}

impl Progress {
    async fn new(what: String, scan: &Scan<'_>, connection: &mut Connection) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len} rows, {eta} left");
        let bar = ProgressBar::new(0).with_message(what).with_style(style.expect("the template is valid"));
        if !bar.is_hidden() {
            bar.set_length(scan.count(connection).await?);
        }
        Ok(Self { bar, logged: Instant::now() })
    }

    fn add(&mut self, rows: u64) {
        self.bar.inc(rows);
        if self.bar.is_hidden() && self.logged.elapsed() > LOG_EVERY {
            info!("{}: {} rows so far", self.bar.message(), self.bar.position());
            self.logged = Instant::now();
        }
    }
}
