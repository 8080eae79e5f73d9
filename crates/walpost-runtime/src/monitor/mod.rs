//! What a long-running command shows of itself: its role, its health, its metrics, and the charts
//! and tables of its status page.

mod charts;
mod health;
mod metrics;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use charts::Sampler;
pub use charts::{CHART_SAMPLES, Chart, Panel, Unit};
use health::HealthState;
pub use health::{Health, Role};
use metrics::Metrics;
use prometheus_client::registry::Metric;
use walpost_core::Error;

/// A handle that jobs report to and the HTTP server reads from.
#[derive(Clone)]
pub struct Monitor(Arc<Mutex<State>>);

struct State {
    health: HealthState,
    metrics: Metrics,
    charts: Vec<Sampler>,
    panels: BTreeMap<&'static str, Panel>,
}

impl Default for Monitor {
    fn default() -> Self {
        Self::with(Metrics::new())
    }
}

impl Monitor {
    fn with(metrics: Metrics) -> Self {
        let state =
            State { health: HealthState::default(), metrics, charts: Vec::new(), panels: BTreeMap::new() };
        Self(Arc::new(Mutex::new(state)))
    }

    /// A monitor with a role and a health of its own, whose other metrics show in this one.
    pub fn apart(&self) -> Self {
        Self::with(self.state().metrics.apart())
    }

    /// Adds the metric `walpost_NAME`, and hands it back.
    pub fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        self.state().metrics.register(name, help, metric.clone());
        metric
    }

    /// Adds a chart of what `source` gives each second.
    pub fn chart(
        &self,
        title: &'static str,
        unit: Unit,
        source: impl FnMut() -> Option<f64> + Send + 'static,
    ) {
        self.state().charts.push(Sampler::new(title, unit, Box::new(source)));
    }

    /// Adds or replaces a table.
    pub fn panel(&self, title: &'static str, panel: Panel) {
        self.state().panels.insert(title, panel);
    }

    /// Work was acknowledged, or there is provably none to do. Health rests on this alone.
    pub fn progress(&self, role: Role) {
        self.state().health.progress(role);
    }

    /// An error has ended a session.
    pub(crate) fn note(&self, error: &Error) {
        let mut state = self.state();
        state.metrics.count_error(error);
        state.health.fail(error);
    }

    pub fn health(&self) -> Health {
        self.state().health.health()
    }

    /// In Prometheus's text format.
    pub fn metrics(&self) -> String {
        let state = self.state();
        state.metrics.encode(&state.health.health())
    }

    /// Gives each chart its next sample. Call it each second.
    pub fn sample(&self) {
        self.state().charts.iter_mut().for_each(Sampler::sample);
    }

    pub fn charts(&self) -> Vec<Chart> {
        self.state().charts.iter().map(|sampler| sampler.chart.clone()).collect()
    }

    pub fn panels(&self) -> BTreeMap<&'static str, Panel> {
        self.state().panels.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder panics")
    }
}
