//! What the coordinator counts.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::operate::Count;

type Labels = [(&'static str, String); 2];

#[derive(Clone, Default)]
pub struct Metrics {
    open: Family<Labels, Gauge>,
    ended: Family<Labels, Counter>,
    pub(crate) ignored_replies: Counter,
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        registry.register("sagas_open", "Sagas in flight in the database", self.open.clone());
        registry.register("sagas_ended", "Sagas that this coordinator has ended", self.ended.clone());
        registry.register(
            "saga_ignored_replies",
            "Late, repeated and unknown replies",
            self.ignored_replies.clone(),
        );
    }

    pub(crate) fn count_ended(&self, name: &str, status: &str) {
        self.ended.get_or_create(&labels(name, status)).inc();
    }

    pub(crate) fn show(&self, census: Vec<Count>) {
        for Count { name, status, sagas, .. } in &census {
            self.open.get_or_create(&labels(name, status)).set(*sagas);
        }
    }
}

fn labels(name: &str, status: &str) -> Labels {
    [("saga", name.into()), ("status", status.into())]
}
