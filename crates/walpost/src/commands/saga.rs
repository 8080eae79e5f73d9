//! `walpost saga`.

use clap::{Args, Subcommand, builder::PossibleValuesParser};
use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Result};
use walpost_inbox::InboxConfig;
use walpost_relay::{Relay, Until};
use walpost_saga::{
    Coordinator, Definition, SagaId,
    operate::{self, Order, STATUSES, Shown, Summary},
};

use super::{inbox, patiently};
use crate::{
    Status,
    cli::{Format, Target},
    config::Config,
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
    Arguments { action, format, target }: Arguments,
    stop: &CancellationToken,
) -> Result<Status> {
    let config = Config::load(&target)?;
    let relay = walpost_saga::outbox::relay(&config.relay()?)?;
    match action {
        None => coordinate(&config, relay, &stop.child_token()).await?,
        Some(Action::List { status, limit }) => {
            let sagas =
                patiently(stop, async |_| operate::list(&relay, status.as_deref(), limit).await).await?;
            format.print(&sagas, |sagas| listing(sagas));
        }
        Some(Action::Show { id }) => {
            format.print(&patiently(stop, async |_| operate::show(&relay, id).await).await?, shown)
        }
        Some(ref action @ (Action::Retry { id } | Action::Abort { id })) => {
            let order = if matches!(action, Action::Retry { .. }) { Order::Retry } else { Order::Abort };
            format.print(&patiently(stop, async |_| operate::order(&relay, id, order).await).await?, shown);
        }
    }
    Ok(Status::Done)
}

/// Runs the coordinator, the relay of its commands, and the steps that this service does itself.
async fn coordinate(config: &Config, relay: Relay, stop: &CancellationToken) -> Result<()> {
    let definitions = Definition::parse_all(&config.file.saga)?;
    if definitions.is_empty() {
        return Err(Error::config("the config has no [[saga]] section")
            .help("pass --config a file with one, which has a name and a [[saga.step]] for each step"));
    }
    let mut participants = InboxConfig::parse_all(&config.file.inbox)?;
    participants.retain(inbox::is_participant);
    let coordinator =
        Coordinator { relay, definitions, metrics: Default::default(), inbox_metrics: Default::default() };
    let Coordinator { relay, inbox_metrics, .. } = &coordinator;
    coordinator.install(stop).await?;
    let mut jobs = inbox::jobs(relay, participants, inbox_metrics, Until::Stopped, stop).await?;
    jobs.extend([coordinator.run(stop).boxed_local(), relay.run(Until::Stopped, stop).boxed_local()]);
    inbox::together(jobs, stop).await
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
