//! Runs one session after another.

use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::warn;
use walpost_core::Result;
use walpost_kafka::Refusals;
use walpost_runtime::{Monitor, Until, interrupted};

use crate::{
    Relay,
    meters::Meters,
    session::{self, End, Orders},
};

/// After a stop is asked for, a session that is past its start-up gets this long to drain.
const GRACE: Duration = Duration::from_secs(10);

impl Relay {
    /// Relays until `stop` is cancelled or, with [`Until::Drained`], until it has caught up. With a
    /// `monitor` that someone watches, it stays up when it halts.
    pub async fn run(&self, until: Until, monitor: Option<&Monitor>, stop: &CancellationToken) -> Result<()> {
        let meters = Meters::new(&monitor.cloned().unwrap_or_default());
        let orders = Orders { until, stop: stop.clone(), skip: false, meters };
        let mut refusals = Refusals::default();
        let attempt = async || {
            let error = match session::run(self, &orders, &mut refusals).await {
                Ok(End::Finished | End::Skipped(_)) => return Ok(()),
                Ok(End::Stopped(error)) | Err(error) => error,
            };
            // While it is halted, a person may mend the topic that refused an event.
            if !error.is_transient() {
                refusals = Refusals::default();
            }
            Err(error)
        };
        let overdue = async {
            stop.cancelled().await;
            sleep(GRACE).await;
            warn!(
                "stopping without having drained; nothing is lost, and the next start goes on from the checkpoint"
            );
        };
        tokio::select! {
            outcome = orders.meters.monitor.supervise(stop, monitor.is_some() && until == Until::Stopped, attempt) => outcome,
            never = orders.meters.watch_slot(self), if monitor.is_some() => never,
            () = overdue => Ok(()),
        }?;
        if until == Until::Drained && stop.is_cancelled() { Err(interrupted()) } else { Ok(()) }
    }
}
