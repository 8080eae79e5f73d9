//! Shows the open gaps.

use prometheus_client::metrics::gauge::Gauge;
use tokio::time::sleep;
use tracing::debug;
use walpost_core::{Result, formats::state::Gap};
use walpost_kafka::Cluster;
use walpost_runtime::{Monitor, monitor::Panel};

use crate::{Relay, gaps};

/// While Kafka does not answer, what it said last stays.
pub async fn watch(relay: &Relay, monitor: &Monitor) -> ! {
    let gauge =
        monitor.register("open_gaps", "Gaps that are neither repaired nor dismissed", Gauge::default());
    loop {
        if let Err(error) = follow(relay, monitor, &gauge).await {
            debug!("cannot read the gaps: {error}");
        }
        sleep(gaps::EVERY).await;
    }
}

async fn follow(relay: &Relay, monitor: &Monitor, gauge: &Gauge) -> Result<()> {
    let cluster = Cluster::connect(&(relay.kafka)()?).await?;
    let show = |open: &[Gap]| {
        let row = |gap: &Gap| vec![gap.id.to_string(), gap.outbox.clone(), gap.period(), gap.cause.clone()];
        gauge.set(open.len() as i64);
        let columns = vec!["Gap", "Outbox", "Events may be missing", "Cause"];
        monitor.panel("Open gaps", Panel { columns, rows: open.iter().map(row).collect() });
        true
    };
    gaps::follow(&cluster, show).await
}
