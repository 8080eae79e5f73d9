//! What a long-running command shows of itself: its role, its health, its metrics, and the charts
//! and tables of its status page.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::{Metric, Registry},
};
use serde::Serialize;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::error;
use walpost_core::{Error, ErrorKind, Result};
use walpost_kafka::Lessons;

use crate::retrying;

/// Without acknowledged progress for this long, the process is not healthy.
const STALLED_AFTER: Duration = Duration::from_secs(20);
const LOOK_AGAIN_EVERY: Duration = Duration::from_secs(10);
/// How many samples a chart keeps.
pub const CHART_SAMPLES: usize = 300;

type Source = Box<dyn FnMut() -> Option<f64> + Send>;
type Label = [(&'static str, &'static str); 1];

#[derive(Clone)]
pub struct Monitor(Arc<Mutex<State>>);

struct State {
    registry: Arc<Mutex<Registry>>,
    role: Role,
    progressed: Option<Instant>,
    error: Option<Error>,
    charts: Vec<(Chart, Source)>,
    panels: BTreeMap<&'static str, Panel>,
    roles: Family<Label, Gauge>,
    healthy: Gauge,
    errors: Family<Label, Counter>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// Connecting, for the first time or again.
    Starting,
    Standby,
    /// At work.
    Leader,
    /// Stopped to protect data.
    Halted,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Standby => "standby",
            Self::Leader => "leader",
            Self::Halted => "halted",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Health {
    pub healthy: bool,
    pub role: Role,
    pub seconds_since_progress: Option<u64>,
    /// What has gone wrong since the last progress.
    pub error: Option<Error>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Count,
    /// The source is a counter, and the chart shows its growth from sample to sample.
    PerSecond,
    Seconds,
    Bytes,
}

#[derive(Clone, Debug)]
pub struct Chart {
    pub title: &'static str,
    pub unit: Unit,
    /// Oldest first, a second apart.
    pub samples: VecDeque<Option<f64>>,
}

/// A table on the status page.
#[derive(Clone, Debug, Default)]
pub struct Panel {
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

impl Default for Monitor {
    fn default() -> Self {
        let (roles, healthy, errors) =
            (Family::<Label, Gauge>::default(), Gauge::default(), Family::<Label, Counter>::default());
        let (mut registry, build) = (Registry::with_prefix("walpost"), Family::<Label, Gauge>::default());
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
        for kind in ["retried", "halt"] {
            errors.get_or_create(&[("kind", kind)]).inc_by(0);
        }
        registry.register("build_info", "The version that runs", build);
        registry.register("role", "1 for the role that this copy has", roles.clone());
        registry.register("healthy", "1 while /healthz passes", healthy.clone());
        registry.register("errors", "Errors that ended a session", errors.clone());
        let (charts, panels) = Default::default();
        Self(Arc::new(Mutex::new(State {
            registry: Arc::new(Mutex::new(registry)),
            role: Role::Starting,
            progressed: None,
            error: None,
            charts,
            panels,
            roles,
            healthy,
            errors,
        })))
    }
}

impl Monitor {
    /// A monitor with a role and a health of its own, whose other metrics show in this one.
    pub fn apart(&self) -> Self {
        let apart = Self::default();
        apart.state().registry = self.state().registry.clone();
        apart
    }

    /// Adds the metric `walpost_NAME`, and hands it back.
    pub fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        self.state().registry.lock().expect("no holder panics").register(name, help, metric.clone());
        metric
    }

    /// Adds a chart of what `source` gives each second.
    pub fn chart(
        &self,
        title: &'static str,
        unit: Unit,
        mut source: impl FnMut() -> Option<f64> + Send + 'static,
    ) {
        let mut before = None;
        let sample = move || match (unit, source()) {
            (Unit::PerSecond, now) => Some(now? - std::mem::replace(&mut before, now)?),
            (_, now) => now,
        };
        self.state().charts.push((Chart { title, unit, samples: VecDeque::new() }, Box::new(sample)));
    }

    /// Adds or replaces a table.
    pub fn panel(&self, title: &'static str, panel: Panel) {
        self.state().panels.insert(title, panel);
    }

    /// Work was acknowledged, or there is provably none to do. Health rests on this alone.
    pub fn progress(&self, role: Role) {
        let mut state = self.state();
        (state.role, state.progressed, state.error) = (role, Some(Instant::now()), None);
    }

    /// As [`retrying`], keeping count of the errors. With `stay_up`, an error that needs a person
    /// does not end it: it halts, and looks again now and then.
    pub async fn supervise(
        &self,
        stop: &CancellationToken,
        stay_up: bool,
        mut attempt: impl AsyncFnMut(&mut Lessons) -> Result<()>,
    ) -> Result<()> {
        let mut reported = None;
        loop {
            let counted =
                async |lessons: &mut Lessons| attempt(lessons).await.inspect_err(|error| self.note(error));
            match retrying(stop, counted).await {
                Err(halt) if stay_up && halt.kind == ErrorKind::Halt => {
                    if reported.replace(halt.message.clone()).as_ref() != Some(&halt.message) {
                        error!("halted: {halt}");
                    }
                    stop.run_until_cancelled(sleep(LOOK_AGAIN_EVERY)).await;
                }
                outcome => return outcome.map(drop),
            }
        }
    }

    fn note(&self, error: &Error) {
        let mut state = self.state();
        state.errors.get_or_create(&[("kind", if error.is_transient() { "retried" } else { "halt" })]).inc();
        // A halt stands until there is progress, whatever passes meanwhile.
        if !error.is_transient() || state.role != Role::Halted {
            state.role = if error.is_transient() { Role::Starting } else { Role::Halted };
            state.error = Some(error.clone());
        }
    }

    pub fn health(&self) -> Health {
        let state = self.state();
        let since = state.progressed.map(|at| at.elapsed());
        Health {
            healthy: state.role != Role::Halted && since.is_some_and(|since| since < STALLED_AFTER),
            role: state.role,
            seconds_since_progress: since.map(|since| since.as_secs()),
            error: state.error.clone(),
        }
    }

    /// In Prometheus's text format.
    pub fn metrics(&self) -> String {
        let (health, state, mut text) = (self.health(), self.state(), String::new());
        state.healthy.set(health.healthy.into());
        for role in [Role::Starting, Role::Standby, Role::Leader, Role::Halted] {
            state.roles.get_or_create(&[("role", role.name())]).set((role == health.role).into());
        }
        prometheus_text::encode(&mut text, &state.registry.lock().expect("no holder panics"))
            .expect("a string takes any text");
        text
    }

    /// Gives each chart its next sample. Call it each second.
    pub fn sample(&self) {
        for (chart, source) in &mut self.state().charts {
            chart.samples.push_back(source());
            chart.samples.drain(..chart.samples.len().saturating_sub(CHART_SAMPLES));
        }
    }

    pub fn charts(&self) -> Vec<Chart> {
        self.state().charts.iter().map(|(chart, _)| chart.clone()).collect()
    }

    pub fn panels(&self) -> BTreeMap<&'static str, Panel> {
        self.state().panels.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder panics")
    }
}
