//! What the inboxes count, by group.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

type ByGroup<Metric> = Family<[(&'static str, String); 1], Metric>;

/// Declares each metric once, for all groups and for one.
macro_rules! metrics {
    ($($field:ident: $kind:ty, $name:literal, $help:literal;)*) => {
        #[derive(Clone, Default)]
        pub struct Metrics {
            $($field: ByGroup<$kind>,)*
        }

        pub(crate) struct Meters {
            $(pub $field: $kind,)*
        }

        impl Metrics {
            pub fn register(&self, registry: &mut Registry) {
                $(registry.register($name, $help, self.$field.clone());)*
            }

            pub(crate) fn of(&self, group: &str) -> Meters {
                let labels = [("group", group.replace(['"', '\\'], "_"))];
                Meters { $($field: self.$field.get_or_create_owned(&labels),)* }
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
