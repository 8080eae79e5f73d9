//! `walpost inbox`.

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Result};
use walpost_inbox::{HandlerConfig, Inbox, InboxConfig, ProcessMonitor, Settings};
use walpost_relay::Relay;
use walpost_runtime::{Checklist, Until, interrupted};
use walpost_saga::{Participant, outbox};

use crate::{Status, cli::inbox::Arguments, config::Config, http};

pub(super) type Job<'a> = LocalBoxFuture<'a, Result<()>>;

/// Evaluates `$work` with the handler of `$config`, whichever type that has.
macro_rules! with_handler {
    ($config:expr, |$handler:ident| $work:expr) => {
        match $config {
            HandlerConfig::Table($handler) => $work,
            HandlerConfig::Function($handler) => $work,
            HandlerConfig::Participant(name) => {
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
    let base = config.relay()?;
    let stop = &stop.child_token();
    let process = &ProcessMonitor::new(http.address.is_some() && !drain);
    let until = if drain { Until::Drained } else { Until::Stopped };
    let replies = inboxes.iter().any(is_participant).then(|| outbox::relay(&base)).transpose()?;
    let work = async {
        let mut jobs = jobs(&base, inboxes, until, process, stop).await?;
        let mut relay = replies.as_ref().map(|relay| outbox::run(relay, until, process, stop).boxed_local());
        // A drain sends the replies once they are all there.
        jobs.extend(relay.take_if(|_| !drain));
        together(jobs, stop).await?;
        together(relay, stop).await
    };
    let title = format!("inbox of {}", config.postgres()?.database());
    http::serving(http.address.as_deref(), title, &process.monitor, work).await.map(|()| Status::Done)
}

/// Tests each `[[inbox]]` section.
pub(super) async fn check(config: &Config, list: &mut Checklist) -> Result<()> {
    let base = config.relay()?;
    for (settings, config) in InboxConfig::parse_all(&config.file.inbox)? {
        with_handler!(config, |handler| on_servers_of(&base, settings).check(handler, list).await);
    }
    Ok(())
}

fn on_servers_of(relay: &Relay, settings: Settings) -> Inbox {
    Inbox::new(relay.postgres.clone(), relay.kafka.clone(), settings)
}

pub(super) fn is_participant((_, config): &(Settings, HandlerConfig)) -> bool {
    matches!(config, HandlerConfig::Participant(_))
}

/// A job for each inbox, on the servers of `relay`.
pub(super) async fn jobs<'a>(
    relay: &Relay,
    inboxes: Vec<(Settings, HandlerConfig)>,
    until: Until,
    process: &'a ProcessMonitor,
    stop: &'a CancellationToken,
) -> Result<Vec<Job<'a>>> {
    if inboxes.iter().any(is_participant) {
        Participant::install(relay, stop).await?;
    }
    let job = |(settings, config)| {
        let inbox = on_servers_of(relay, settings);
        async move { with_handler!(config, |handler| inbox.run(handler, until, process, stop).await) }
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
