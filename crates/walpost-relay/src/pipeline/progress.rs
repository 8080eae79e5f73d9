//! Shows how far a scan has got: as a bar on a terminal, and elsewhere as a line in the log now and then.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use tracing::info;
use walpost_core::Result;
use walpost_postgres::{Connection, scan::Scan};

const LOG_EVERY: Duration = Duration::from_secs(10);

pub struct Progress {
    bar: ProgressBar,
    logged: Instant,
}

impl Progress {
    pub async fn new(what: String, scan: &Scan<'_>, connection: &mut Connection) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len} rows, {eta} left");
        let bar = ProgressBar::new(0).with_message(what).with_style(style.expect("the template is valid"));
        if !bar.is_hidden() {
            bar.set_length(scan.count(connection).await?);
        }
        Ok(Self { bar, logged: Instant::now() })
    }

    pub fn add(&mut self, rows: u64) {
        self.bar.inc(rows);
        if self.bar.is_hidden() && self.logged.elapsed() > LOG_EVERY {
            info!("{}: {} rows so far", self.bar.message(), self.bar.position());
            self.logged = Instant::now();
        }
    }
}
