//! `walpost saga`.

use clap::{Args, Subcommand, builder::PossibleValuesParser};
use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Result};
use walpost_inbox::{InboxConfig, Watch};
use walpost_relay::Relay;
use walpost_runtime::{Checklist, Until};
use walpost_saga::{
    Coordinator, Definition, SagaId,
    operate::{self, Order, STATUSES, Shown, Summary},
    outbox,
};

use super::{at_once, inbox};
use crate::{
    Status,
    cli::{Format, Http, Target},
    config::Config,
    http,
    output::table,
};

#[derive(Args)]
#[command(after_help = "Without a command, it coordinates until stopped.

Examples:
  walpost saga --config walpost.toml
  walpost saga list --config walpost.toml --status stuck
  walpost saga retry --config walpost.toml 019cb2f4-6a10-7c1e-9d52-0f6b1a7e3c44")]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    http: Http,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

#[derive(Subcommand)]
enum Action {
    /// List sagas, newest first
    #[command(after_help = "Example:\n  walpost saga list --config walpost.toml --status stuck")]
    List {
        /// [default: all that are in flight]
        #[arg(long, env = "WALPOST_STATUS", value_parser = PossibleValuesParser::new(STATUSES))]
        status: Option<String>,
        /// The most to list
        #[arg(long, env = "WALPOST_LIMIT", default_value_t = 100)]
        limit: u32,
    },
    /// Print one saga with its log
    #[command(after_help = "Example:\n  walpost saga show --config walpost.toml ID --json")]
    Show { id: SagaId },
    /// Give a stuck saga a new round of attempts
    #[command(after_help = "Example:\n  walpost saga retry --config walpost.toml ID")]
    Retry { id: SagaId },
    /// Compensate a saga that has not passed its point of no return
    #[command(after_help = "Example:\n  walpost saga abort --config walpost.toml ID")]
    Abort { id: SagaId },
}

pub async fn run(
    Arguments { action, http, format, target }: Arguments,
    stop: &CancellationToken,
) -> Result<Status> {
    let config = Config::load(&target)?;
    let relay = outbox::relay(&config.relay()?)?;
    let saga = match action {
        None => return coordinate(&config, relay, http, &stop.child_token()).await.map(|()| Status::Done),
        Some(Action::List { status, limit }) => {
            format.print(&at_once(stop, operate::list(&relay, status.as_deref(), limit)).await?, |sagas| {
                listing(sagas)
            });
            return Ok(Status::Done);
        }
        Some(Action::Show { id }) => at_once(stop, operate::show(&relay, id)).await,
        Some(Action::Retry { id }) => at_once(stop, operate::order(&relay, id, Order::Retry)).await,
        Some(Action::Abort { id }) => at_once(stop, operate::order(&relay, id, Order::Abort)).await,
    };
    format.print(&saga?, shown);
    Ok(Status::Done)
}

/// Runs the coordinator, the relay of its commands, and the steps that this service does itself.
async fn coordinate(config: &Config, relay: Relay, http: Http, stop: &CancellationToken) -> Result<()> {
    let definitions = Definition::parse_all(&config.file.saga)?;
    if definitions.is_empty() {
        return Err(Error::config("the config has no [[saga]] section")
            .help("pass --config a file with one, which has a name and a [[saga.step]] for each step"));
    }
    let mut participants = InboxConfig::parse_all(&config.file.inbox)?;
    participants.retain(inbox::is_participant);
    let (coordinator, watch) = (Coordinator { relay, definitions }, &Watch::new(http.address.is_some()));
    let work = async {
        coordinator.install(stop).await?;
        let mut jobs = inbox::jobs(&coordinator.relay, participants, Until::Stopped, watch, stop).await?;
        jobs.push(coordinator.run(watch, stop).boxed_local());
        jobs.push(outbox::run(&coordinator.relay, Until::Stopped, watch, stop).boxed_local());
        inbox::together(jobs, stop).await
    };
    let title = format!("sagas of {}", config.postgres()?.database());
    http::serving(http.address.as_deref(), title, &watch.monitor, work).await
}

/// Tests each `[[inbox]]` and `[[saga]]` section, and the relay that sagas need.
pub(super) async fn check(config: &Config, list: &mut Checklist) -> Result<()> {
    inbox::check(config, list).await?;
    let definitions = Definition::parse_all(&config.file.saga)?;
    if !definitions.is_empty() || config.file.inbox.iter().any(|inbox| inbox.participant.is_some()) {
        let coordinator = Coordinator { relay: outbox::relay(&config.relay()?)?, definitions };
        outbox::check(&coordinator.relay, list).await;
        if !coordinator.definitions.is_empty() {
            coordinator.check(list).await;
        }
    }
    Ok(())
}

fn listing(sagas: &[Summary]) -> String {
    if sagas.is_empty() {
        return "There are no such sagas.".into();
    }
    let rows = sagas.iter().map(|Summary { id, name, status, step, started_at, .. }| {
        [
            id.to_string(),
            name.clone(),
            status.clone(),
            step.clone().unwrap_or_default(),
            format!("{started_at:.0}"),
        ]
    });
    table([["ID", "SAGA", "STATUS", "STEP", "STARTED"].map(String::from)].into_iter().chain(rows))
}

fn shown(Shown { summary: Summary { id, name, status, .. }, input, results, log }: &Shown) -> String {
    let rows = log.iter().map(|entry| {
        // A participant's words are quoted, so that they cannot drive the terminal.
        let reason = entry.reason.as_ref().map(|reason| format!(": {reason:?}")).unwrap_or_default();
        let action = if entry.action == operate::Action::Do { "do" } else { "compensate" };
        [
            format!("{:.3}", entry.at),
            entry.step.clone(),
            action.into(),
            entry.attempt.to_string(),
            entry.event.clone() + &reason,
        ]
    });
    let log =
        table([["TIME", "STEP", "ACTION", "ATTEMPT", "EVENT"].map(String::from)].into_iter().chain(rows));
    format!("Saga {id} ({name}): {status}\nInput: {input}\nResults: {results}\n\n{log}")
}
