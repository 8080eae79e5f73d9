//! What the inboxes count, by group.

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use walpost_runtime::{Monitor, monitor::Unit};

type ByGroup<Metric> = Family<[(&'static str, String); 1], Metric>;

/// Declares each metric once, for all groups and for one.
macro_rules! metrics {
    ($($field:ident: $kind:ty, $name:literal, $help:literal;)*) => {
        pub struct Metrics {
            monitor: Monitor,
            $($field: ByGroup<$kind>,)*
        }

        pub struct GroupMetrics {
            $(pub $field: $kind,)*
        }

        impl Metrics {
            pub fn new(monitor: &Monitor) -> Self {
                Self { monitor: monitor.clone(), $($field: monitor.register($name, $help, ByGroup::<$kind>::default()),)* }
            }

            fn labelled(&self, group: &str) -> GroupMetrics {
                let labels = [("group", group.replace(['"', '\\'], "_"))];
                GroupMetrics { $($field: self.$field.get_or_create_owned(&labels),)* }
            }
        }
    };
}

metrics! {
    applied: Counter, "inbox_applied", "Records applied";
    repeats: Counter, "inbox_repeats", "Records dropped because their event id was known";
    dead_letters: Counter, "inbox_dead_letters", "Records set aside";
    retries: Counter, "inbox_retries", "Transactions tried again after contention";
    connected: Gauge, "inbox_connected", "1 while the inbox has both servers";
    partitions: Gauge, "inbox_partitions", "Partitions assigned to this copy";
    stopped: Gauge, "inbox_stopped_partitions", "Partitions that wait behind a bad record";
    lag: Gauge, "inbox_lag_offsets", "Offsets not yet applied in this copy's partitions";
}

impl Metrics {
    /// One group's metrics. Call it once for each.
    pub fn of(&self, group: &str) -> GroupMetrics {
        let metrics = self.labelled(group);
        let (applied, lag) = (metrics.applied.clone(), metrics.lag.clone());
        // A chart lasts as long as the process, and so may its title.
        let title = |what: &str| &*format!("{what}, group {group}").leak();
        self.monitor.chart(title("Records applied"), Unit::PerSecond, move || Some(applied.get() as f64));
        self.monitor.chart(title("Lag in offsets"), Unit::Count, move || Some(lag.get() as f64));
        metrics
    }
}
