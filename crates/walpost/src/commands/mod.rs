//! One function for each command: it loads the config, calls the work and prints the result.

mod dead_letters;
mod init;
mod recover;
mod repair;

use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Result, outbox::Backfill};
use walpost_kafka::{Delivery, Lessons};
use walpost_relay::{Until, retrying};

use crate::{
    Status,
    cli::{self, Command},
    config::Config,
};

pub async fn run(command: Command, stop: &CancellationToken) -> Result<Status> {
    match command {
        Command::Run(arguments) => relay(arguments, stop).await,
        Command::Init(arguments) => init::init(arguments).await,
        Command::Verify(arguments) => repair::verify(arguments, stop).await,
        Command::Replay(arguments) => repair::replay(arguments, stop).await,
        Command::DeadLetters(arguments) => dead_letters::run(arguments, stop).await,
        Command::Recover(arguments) => recover::recover(arguments, stop).await,
        Command::Teardown(arguments) => recover::teardown(arguments, stop).await,
    }
}

async fn relay(arguments: cli::Run, stop: &CancellationToken) -> Result<Status> {
    let mut config = Config::load(&arguments.target)?;
    config.file.kafka.delivery = match arguments.delivery {
        Some(cli::Delivery::ExactlyOnce) => Delivery::ExactlyOnce,
        Some(cli::Delivery::AtLeastOnce) => Delivery::AtLeastOnce,
        None => config.file.kafka.delivery,
    };
    for outbox in &mut config.file.outbox {
        outbox.backfill = match arguments.backfill {
            Some(cli::Backfill::All) => Some(Backfill::All),
            Some(cli::Backfill::None) => Some(Backfill::None),
            Some(cli::Backfill::Pending) => Some(Backfill::Pending),
            None => outbox.backfill,
        };
    }
    let until = if arguments.drain { Until::Drained } else { Until::Stopped };
    config.relay()?.run(until, stop).await.map(|()| Status::Done)
}

/// Tries `work` until it is done, and gives up at a signal.
async fn patiently<T>(
    stop: &CancellationToken,
    work: impl AsyncFnMut(&mut Lessons) -> Result<T>,
) -> Result<T> {
    stop.run_until_cancelled(retrying(stop, work)).await.transpose()?.flatten().ok_or_else(interrupted)
}

fn interrupted() -> Error {
    Error::transient("stopped by a signal before the work was done")
}
