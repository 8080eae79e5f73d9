//! The Prometheus registry, and the metrics that every long-running command has.

use std::sync::{Arc, Mutex, MutexGuard};

use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::{Metric, Registry},
};
use walpost_core::Error;

use super::health::{Health, Role};

type Labelled<M> = Family<[(&'static str, &'static str); 1], M>;

#[derive(Default)]
pub(super) struct Metrics {
    registry: Arc<Mutex<Registry>>,
    roles: Labelled<Gauge>,
    healthy: Gauge,
    errors: Labelled<Counter>,
}

impl Metrics {
    pub fn new() -> Self {
        let metrics =
            Self { registry: Arc::new(Mutex::new(Registry::with_prefix("walpost"))), ..Self::default() };
        let build = Labelled::<Gauge>::default();
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
        for kind in ["retried", "halt"] {
            metrics.errors.get_or_create(&[("kind", kind)]).inc_by(0);
        }
        metrics.register("build_info", "The version that runs", build);
        metrics.register("role", "1 for the role that this copy has", metrics.roles.clone());
        metrics.register("healthy", "1 while /healthz passes", metrics.healthy.clone());
        metrics.register("errors", "Errors that ended a session", metrics.errors.clone());
        metrics
    }

    /// Shares the registry. Its own role, health and errors are in no registry.
    pub fn apart(&self) -> Self {
        Self { registry: self.registry.clone(), ..Self::default() }
    }

    pub fn register(&self, name: &str, help: &str, metric: impl Metric) {
        self.registry().register(name, help, metric);
    }

    pub fn count_error(&self, error: &Error) {
        let kind = if error.is_transient() { "retried" } else { "halt" };
        self.errors.get_or_create(&[("kind", kind)]).inc();
    }

    pub fn encode(&self, health: &Health) -> String {
        self.healthy.set(health.healthy.into());
        for role in Role::ALL {
            self.roles.get_or_create(&[("role", role.name())]).set((role == health.role).into());
        }
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry()).expect("a string takes any text");
        text
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().expect("no holder panics")
    }
}
