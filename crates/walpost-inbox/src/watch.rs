//! Joins the parts of a process on one [`Monitor`]. It is healthy only while each of them is.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;
use walpost_core::Result;
use walpost_runtime::{Monitor, monitor::Role};

use crate::metrics::Metrics;

/// A part's last progress vouches for it this long.
const VOUCHES_FOR: Duration = Duration::from_secs(5);

pub struct Watch {
    pub monitor: Monitor,
    /// Someone is looking, so a part that halts stays up.
    pub stays_up: bool,
    pub(crate) metrics: Metrics,
    progressed: RefCell<Vec<Option<Instant>>>,
}

#[derive(Clone, Copy)]
pub struct Part<'a> {
    watch: &'a Watch,
    place: usize,
}

impl Watch {
    pub fn new(stays_up: bool) -> Self {
        let monitor = Monitor::default();
        Self { metrics: Metrics::new(&monitor), monitor, stays_up, progressed: RefCell::default() }
    }

    /// Adds a part, which has made no progress yet.
    pub fn part(&self) -> Part<'_> {
        let mut parts = self.progressed.borrow_mut();
        parts.push(None);
        Part { watch: self, place: parts.len() - 1 }
    }
}

impl Part<'_> {
    /// Work was done, or there is none to do.
    pub fn progress(self) {
        let mut parts = self.watch.progressed.borrow_mut();
        parts[self.place] = Some(Instant::now());
        if parts.iter().all(|last| last.is_some_and(|at| at.elapsed() < VOUCHES_FOR)) {
            self.watch.monitor.progress(Role::Leader);
        }
    }

    /// Tries until `attempt` succeeds, fails for good, or `stop` is cancelled.
    pub async fn supervise(
        self,
        stop: &CancellationToken,
        mut attempt: impl AsyncFnMut() -> Result<()>,
    ) -> Result<()> {
        let Watch { monitor, stays_up, progressed, .. } = self.watch;
        let watched = async || attempt().await.inspect_err(|_| progressed.borrow_mut()[self.place] = None);
        monitor.supervise(stop, *stays_up, watched).await
    }
}
