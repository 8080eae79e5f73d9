//! What the coordinator shows: its metrics, and the sagas on the status page.

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use walpost_core::Result;
use walpost_postgres::Connection;
use walpost_runtime::{Monitor, monitor::Panel};

use crate::operate::{self, Count, Summary};

const STUCK_SHOWN: u32 = 20;

type Labels = [(&'static str, String); 2];

pub struct Metrics {
    monitor: Monitor,
    open: Family<Labels, Gauge>,
    ended: Family<Labels, Counter>,
    pub ignored_replies: Counter,
}

impl Metrics {
    pub fn new(monitor: &Monitor) -> Self {
        Self {
            open: monitor.register("sagas_open", "Sagas in flight in the database", Family::default()),
            ended: monitor.register(
                "sagas_ended",
                "Sagas that this coordinator has ended",
                Family::default(),
            ),
            ignored_replies: monitor.register(
                "saga_ignored_replies",
                "Late, repeated and unknown replies",
                Counter::default(),
            ),
            monitor: monitor.clone(),
        }
    }

    pub fn count_ended(&self, name: &str, status: &str) {
        self.ended.get_or_create(&labels(name, status)).inc();
    }

    /// Looks at the sagas in flight.
    pub async fn refresh(&self, connection: &mut Connection) -> Result<()> {
        let counts = operate::count_open(connection).await?;
        let row = |Count { name, status, sagas, oldest }: &Count| {
            self.open.get_or_create(&labels(name, status)).set(*sagas);
            vec![
                name.clone(),
                status.clone(),
                sagas.to_string(),
                oldest.map(|at| format!("{at:.0}")).unwrap_or_default(),
            ]
        };
        let columns = vec!["Saga", "Status", "Count", "Oldest began"];
        self.monitor.panel("Sagas in flight", Panel { columns, rows: counts.iter().map(row).collect() });

        let any_stuck = counts.iter().any(|count| count.status == "stuck" && count.sagas > 0);
        let stuck = if any_stuck {
            operate::newest(connection, Some("stuck"), STUCK_SHOWN).await?
        } else {
            Vec::new()
        };
        let row = |Summary { id, name, step, moved_at, .. }| {
            vec![format!("{id}"), name, step.unwrap_or_default(), format!("{moved_at:.0}")]
        };
        let columns = vec!["Id", "Saga", "Step", "Stuck since"];
        self.monitor.panel("Stuck sagas", Panel { columns, rows: stuck.into_iter().map(row).collect() });
        Ok(())
    }
}

fn labels(name: &str, status: &str) -> Labels {
    [("saga", name.into()), ("status", status.into())]
}
