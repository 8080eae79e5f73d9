//! The one recovery path: drop the session, with its connections and its producer, and start again
//! from what is stored.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};
use walpost_core::Result;
use walpost_kafka::Lessons;

use crate::{
    Monitor, Relay,
    meters::Meters,
    session::{self, End, Orders},
};

/// An attempt that lasted this long did work, so the next failure starts with a short pause again.
const HEALTHY_AFTER: Duration = Duration::from_secs(5);
/// After a stop is asked for, a session that is past its start-up gets this long to drain.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    Stopped,
    /// All that was committed before the start is delivered and confirmed.
    Drained,
}

impl Relay {
    /// Relays until `stop` is cancelled or, with [`Until::Drained`], until it has caught up. With a
    /// `monitor` that someone watches, it stays up when it halts.
    pub async fn run(&self, until: Until, monitor: Option<&Monitor>, stop: &CancellationToken) -> Result<()> {
        let meters = Meters::new(&monitor.cloned().unwrap_or_default());
        let orders = Orders { until, stop: stop.clone(), skip: false, meters };
        let attempt = async |lessons: &mut Lessons| match session::run(self, &orders, lessons).await? {
            End::Finished | End::Skipped(_) => Ok(()),
            End::Stopped(error) => Err(error),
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
        }
    }
}

/// Tries until `attempt` succeeds or fails for good. `None` means that `stop` came first.
pub async fn retrying<T>(
    stop: &CancellationToken,
    mut attempt: impl AsyncFnMut(&mut Lessons) -> Result<T>,
) -> Result<Option<T>> {
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(2));
    let pauses = pauses.without_max_times();
    let (mut backoff, mut lessons) = (pauses.build(), Lessons::default());
    let mut reported: Option<(String, Instant)> = None;
    while !stop.is_cancelled() {
        let start = Instant::now();
        let error = match attempt(&mut lessons).await {
            Err(error) if error.is_transient() => error,
            outcome => return outcome.map(Some),
        };
        if lessons.take_fresh() {
            debug!("{error}; looking for the event that caused it");
            continue;
        }
        if start.elapsed() > HEALTHY_AFTER {
            backoff = pauses.build();
        }
        // A long outage says the same twice a minute, and not at each try.
        if reported
            .as_ref()
            .is_none_or(|(message, at)| *message != error.message || at.elapsed() > Duration::from_secs(30))
        {
            warn!("{error}; trying again");
            reported = Some((error.message, Instant::now()));
        }
        stop.run_until_cancelled(sleep(backoff.next().unwrap_or_default())).await;
    }
    Ok(None)
}
