//! `walpost inbox`.

use clap::{Args, builder::BoolishValueParser};
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Result};
use walpost_inbox::{Inbox, InboxConfig, Settings, Target, Watch};
use walpost_relay::Relay;
use walpost_runtime::{Checklist, Until, interrupted};
use walpost_saga::{Participant, outbox};

use crate::{Status, cli, config::Config, http};

#[derive(Args)]
#[command(after_help = "Examples:
  walpost inbox --config walpost.toml --http :9464
  walpost inbox --config walpost.toml --drain")]
pub struct Arguments {
    /// Apply what the topics hold now, and exit
    #[arg(long, env = "WALPOST_DRAIN", value_parser = BoolishValueParser::new())]
    drain: bool,
    #[command(flatten)]
    http: cli::Http,
    #[command(flatten)]
    target: cli::Target,
}

pub(super) type Job<'a> = LocalBoxFuture<'a, Result<()>>;

/// Evaluates `$work` with the handler of `$target`, whichever type that has.
macro_rules! with_handler {
    ($target:expr, |$handler:ident| $work:expr) => {
        match $target {
            Target::Table($handler) => $work,
            Target::Function($handler) => $work,
            Target::Participant(name) => {
                let $handler = Participant(name);
                $work
            }
        }
    };
}

pub async fn run(Arguments { drain, http, target }: Arguments, stop: &CancellationToken) -> Result<Status> {
    let config = Config::load(&target)?;
    let inboxes = InboxConfig::parse_all(&config.file.inbox)?;
    if inboxes.is_empty() {
        return Err(Error::config("the config has no [[inbox]] section")
            .help("pass --config a file with one, which sets topics, group, and table or function"));
    }
    let (base, stop, watch) =
        (config.relay()?, &stop.child_token(), &Watch::new(http.address.is_some() && !drain));
    let until = if drain { Until::Drained } else { Until::Stopped };
    let replies = inboxes.iter().any(is_participant).then(|| outbox::relay(&base)).transpose()?;
    let work = async {
        let mut jobs = jobs(&base, inboxes, until, watch, stop).await?;
        let mut relay = replies.as_ref().map(|relay| outbox::run(relay, until, watch, stop).boxed_local());
        // A drain sends the replies once they are all there.
        jobs.extend(relay.take_if(|_| !drain));
        together(jobs, stop).await?;
        together(relay, stop).await
    };
    let title = format!("inbox of {}", config.postgres()?.database());
    http::serving(http.address.as_deref(), title, &watch.monitor, work).await.map(|()| Status::Done)
}

/// Tests each `[[inbox]]` section.
pub(super) async fn check(config: &Config, list: &mut Checklist) -> Result<()> {
    let base = config.relay()?;
    for (settings, target) in InboxConfig::parse_all(&config.file.inbox)? {
        with_handler!(target, |handler| on_servers_of(&base, settings).check(handler, list).await);
    }
    Ok(())
}

fn on_servers_of(relay: &Relay, settings: Settings) -> Inbox {
    Inbox::new(relay.postgres.clone(), relay.kafka.clone(), settings)
}

pub(super) fn is_participant((_, target): &(Settings, Target)) -> bool {
    matches!(target, Target::Participant(_))
}

/// A job for each inbox, on the servers of `relay`.
pub(super) async fn jobs<'a>(
    relay: &Relay,
    inboxes: Vec<(Settings, Target)>,
    until: Until,
    watch: &'a Watch,
    stop: &'a CancellationToken,
) -> Result<Vec<Job<'a>>> {
    if inboxes.iter().any(is_participant) {
        Participant::install(relay, stop).await?;
    }
    let job = |(settings, target)| {
        let inbox = on_servers_of(relay, settings);
        async move { with_handler!(target, |handler| inbox.run(handler, until, watch, stop).await) }
            .boxed_local()
    };
    Ok(inboxes.into_iter().map(job).collect())
}

/// Runs the jobs to their ends. One that fails stops the others in good order, and its error is
/// the one returned: that a job was interrupted is the least that can be said.
pub(super) async fn together(
    jobs: impl IntoIterator<Item = Job<'_>>,
    stop: &CancellationToken,
) -> Result<()> {
    let mut running: FuturesUnordered<_> = jobs.into_iter().collect();
    let mut failure = None;
    while let Some(outcome) = running.next().await {
        let Err(error) = outcome else { continue };
        stop.cancel();
        if failure.as_ref().is_none_or(|earlier| *earlier == interrupted()) {
            failure = Some(error);
        }
    }
    failure.map_or(Ok(()), Err)
}
