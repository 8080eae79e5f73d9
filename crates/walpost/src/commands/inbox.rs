//! `walpost inbox`.

use clap::{Args, builder::BoolishValueParser};
use futures_util::future::{FutureExt, LocalBoxFuture, join_all};
use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Result};
use walpost_inbox::{Inbox, InboxConfig, Metrics, Settings, Target};
use walpost_relay::{Relay, Until};
use walpost_saga::Participant;

use crate::{Status, cli, config::Config};

#[derive(Args)]
#[command(after_help = "Examples:
  walpost inbox --config walpost.toml
  walpost inbox --config walpost.toml --drain")]
pub struct Arguments {
    /// Apply what the topics hold now, and exit
    #[arg(long, env = "WALPOST_DRAIN", value_parser = BoolishValueParser::new())]
    drain: bool,
    #[command(flatten)]
    target: cli::Target,
}

pub(super) type Job<'a> = LocalBoxFuture<'a, Result<()>>;

pub async fn run(Arguments { drain, target }: Arguments, stop: &CancellationToken) -> Result<Status> {
    let config = Config::load(&target)?;
    let inboxes = InboxConfig::parse_all(&config.file.inbox)?;
    if inboxes.is_empty() {
        return Err(Error::config("the config has no [[inbox]] section")
            .help("pass --config a file with one, which sets topics, group, and table or function"));
    }
    let (base, stop) = (config.relay()?, &stop.child_token());
    let (until, metrics) = (if drain { Until::Drained } else { Until::Stopped }, Metrics::default());
    let replies =
        inboxes.iter().any(is_participant).then(|| walpost_saga::outbox::relay(&base)).transpose()?;
    let mut jobs = jobs(replies.as_ref().unwrap_or(&base), inboxes, &metrics, until, stop).await?;
    let mut relay_replies = replies.as_ref().map(|relay| relay.run(until, stop).boxed_local());
    // A drain sends the replies once they are all there.
    jobs.extend(relay_replies.take_if(|_| !drain));
    together(jobs, stop).await?;
    together(relay_replies, stop).await.map(|()| Status::Done)
}

pub(super) fn is_participant((_, target): &(Settings, Target)) -> bool {
    matches!(target, Target::Participant(_))
}

/// A job for each inbox, on the servers of `relay`.
pub(super) async fn jobs<'a>(
    relay: &Relay,
    inboxes: Vec<(Settings, Target)>,
    metrics: &Metrics,
    until: Until,
    stop: &'a CancellationToken,
) -> Result<Vec<Job<'a>>> {
    if inboxes.iter().any(is_participant) {
        Participant::install(relay, stop).await?;
    }
    let job = |(settings, target)| {
        let inbox = Inbox {
            postgres: relay.postgres.clone(),
            kafka: relay.kafka.clone(),
            settings,
            metrics: metrics.clone(),
        };
        let consume = async move {
            match target {
                Target::Table(table) => inbox.run(table, until, stop).await,
                Target::Function(function) => inbox.run(function, until, stop).await,
                Target::Participant(name) => inbox.run(Participant(name), until, stop).await,
            }
        };
        consume.boxed_local()
    };
    Ok(inboxes.into_iter().map(job).collect())
}

/// Runs the jobs to their ends. One that fails stops the others in good order.
pub(super) async fn together(
    jobs: impl IntoIterator<Item = Job<'_>>,
    stop: &CancellationToken,
) -> Result<()> {
    let watched = jobs.into_iter().map(|job| job.map(|outcome| outcome.inspect_err(|_| stop.cancel())));
    join_all(watched).await.into_iter().collect()
}
