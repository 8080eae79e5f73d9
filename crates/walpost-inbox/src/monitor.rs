//! Joins the jobs of a process on one [`Monitor`]. It is healthy only while each of them is.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;
use walpost_core::Result;
use walpost_runtime::{Monitor, monitor::Role};

use crate::metrics::Metrics;

/// A job counts as healthy for this long after its last progress.
const HEALTHY_FOR: Duration = Duration::from_secs(5);

/// The monitor of a process that runs several jobs, such as inboxes, a coordinator and a relay.
pub struct ProcessMonitor {
    pub monitor: Monitor,
    /// Someone is looking, so a job that halts stays up.
    pub stays_up: bool,
    pub(crate) metrics: Metrics,
    /// For each job.
    last_progress: RefCell<Vec<Option<Instant>>>,
}

/// What one job reports to.
#[derive(Clone, Copy)]
pub struct JobMonitor<'a> {
    process: &'a ProcessMonitor,
    index: usize,
}

impl ProcessMonitor {
    pub fn new(stays_up: bool) -> Self {
        let monitor = Monitor::default();
        Self { metrics: Metrics::new(&monitor), monitor, stays_up, last_progress: RefCell::default() }
    }

    /// Adds a job, which has made no progress yet.
    pub fn add_job(&self) -> JobMonitor<'_> {
        let mut jobs = self.last_progress.borrow_mut();
        jobs.push(None);
        JobMonitor { process: self, index: jobs.len() - 1 }
    }
}

impl JobMonitor<'_> {
    /// Work was done, or there is none to do.
    pub fn progress(self) {
        let mut jobs = self.process.last_progress.borrow_mut();
        jobs[self.index] = Some(Instant::now());
        if jobs.iter().all(|last| last.is_some_and(|at| at.elapsed() < HEALTHY_FOR)) {
            self.process.monitor.progress(Role::Leader);
        }
    }

    /// Tries until `attempt` succeeds, fails for good, or `stop` is cancelled.
    pub async fn supervise(
        self,
        stop: &CancellationToken,
        mut attempt: impl AsyncFnMut() -> Result<()>,
    ) -> Result<()> {
        let ProcessMonitor { monitor, stays_up, last_progress, .. } = self.process;
        let noted = async || attempt().await.inspect_err(|_| last_progress.borrow_mut()[self.index] = None);
        monitor.supervise(stop, *stays_up, noted).await
    }
}
