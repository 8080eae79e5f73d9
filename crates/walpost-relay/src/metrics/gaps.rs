//! Shows the open gaps. They are read from Kafka, since anyone may close one.

use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use tokio::time::sleep;
use tracing::debug;
use walpost_core::{Result, formats::state::Gap};
use walpost_kafka::{Cluster, checkpoints};
use walpost_runtime::{Monitor, monitor::Panel};

use crate::Relay;

const EVERY: Duration = Duration::from_secs(2);

/// While Kafka does not answer, what it said last stays.
pub async fn watch(relay: &Relay, monitor: &Monitor) -> ! {
    let gauge =
        monitor.register("open_gaps", "Gaps that are neither repaired nor dismissed", Gauge::default());
    loop {
        if let Err(error) = follow(relay, monitor, &gauge).await {
            debug!("cannot read the gaps: {error}");
        }
        sleep(EVERY).await;
    }
}

async fn follow(relay: &Relay, monitor: &Monitor, gauge: &Gauge) -> Result<()> {
    let cluster = Cluster::connect(&(relay.kafka)()?).await?;
    let mut latest = checkpoints::peek(&cluster).await?;
    loop {
        let gaps = latest.state().map_or(&[][..], |state| &state.gaps);
        let row = |gap: &Gap| vec![gap.id.to_string(), gap.outbox.clone(), gap.period(), gap.cause.clone()];
        gauge.set(gaps.len() as i64);
        let columns = vec!["Gap", "Outbox", "Events may be missing", "Cause"];
        monitor.panel("Open gaps", Panel { columns, rows: gaps.iter().map(row).collect() });
        sleep(EVERY).await;
        checkpoints::refresh_gaps(&cluster, &mut latest).await?;
    }
}
