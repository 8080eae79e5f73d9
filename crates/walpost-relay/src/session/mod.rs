//! One session: from taking the lock, through start-up and backfill, to the end of the stream.

mod backfill;
mod janitor;
mod pacing;
mod startup;
mod streaming;
mod sweep;
mod timing;
mod watch;

pub(crate) use janitor::SetAside;
pub(crate) use startup::{new_outbox, plan, require_logged};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Result, checkpoint::Checkpoint, letter::Letter};
use walpost_kafka::Refusals;
use walpost_postgres::{Primary, catalog, slot};

use crate::{
    Relay, Until,
    meters::Meters,
    post::Post,
    prepared::Prepared,
    seat::{Seat, Wait},
};

pub struct Orders {
    pub until: Until,
    pub stop: CancellationToken,
    /// Set aside the first event that cannot be sent, and end there.
    pub skip: bool,
    pub meters: Meters,
}

/// How a session ended that committed all it had sent.
pub enum End {
    Finished,
    Skipped(Box<Letter>),
    /// At an event that cannot be sent, or at an alarm.
    Stopped(Error),
}

/// A leader that has fenced its predecessors and passed the guards.
struct Session<'a> {
    seat: Seat,
    post: Post<'a>,
    checkpoint: Checkpoint,
    /// These line up with the checkpoint's outboxes.
    outboxes: Vec<Prepared>,
}

pub async fn run(relay: &Relay, orders: &Orders, lessons: &mut Refusals) -> Result<End> {
    let wait = if orders.skip {
        Wait::Briefly("dead-letters skip")
    } else {
        Wait::AsStandby(&orders.meters.monitor)
    };
    // Nothing is sent during start-up, so a stop need not wait for it.
    let started = orders.stop.run_until_cancelled(async {
        let seat = tokio::select! {
            seat = Seat::take(relay, wait) => seat?,
            Ok(()) = drained_by_another(relay), if orders.until == Until::Drained && !orders.skip => return Ok(None),
        };
        startup::start(relay, seat, orders, lessons).await.map(Some)
    });
    let Some((mut session, snapshot)) = started.await.transpose()?.flatten() else {
        return Ok(End::Finished);
    };
    session.checkpoint.writer =
        format!("process {} on {}", std::process::id(), gethostname::gethostname().display());
    match backfill::run(&mut session, snapshot, orders).await? {
        Some(end) => Ok(end),
        None => streaming::run(session, orders).await,
    }
}

/// Resolves when a running leader has confirmed all that is committed now.
async fn drained_by_another(relay: &Relay) -> Result<()> {
    let postgres = (relay.postgres)()?;
    let (_, mut connection) = Primary::find(&postgres).await?;
    let horizon = catalog::horizon(&mut connection).await?;
    while !slot::is_read_past(&mut connection, &postgres.slot, horizon).await? {
        sleep(std::time::Duration::from_millis(200)).await;
    }
    Ok(())
}

impl End {
    /// A session that has set an event aside on request ends there, whatever comes next.
    fn of(post: &mut Post, stopped: Option<Error>) -> Self {
        match (post.skipped.take(), stopped) {
            (Some(letter), _) => Self::Skipped(Box::new(letter)),
            (None, Some(error)) => Self::Stopped(error),
            (None, None) => Self::Finished,
        }
    }
}
