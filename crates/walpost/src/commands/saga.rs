//! `walpost saga`.

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Result};
use walpost_inbox::{InboxConfig, ProcessMonitor};
use walpost_relay::Relay;
use walpost_runtime::{Checklist, Until};
use walpost_saga::{
    Coordinator, Definition,
    operate::{self, Details, Intervention, Summary},
    outbox,
};

use super::{at_once, inbox};
use crate::{
    Status,
    cli::{
        Http,
        saga::{Action, Arguments},
    },
    config::Config,
    http,
    output::table,
};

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
        Some(Action::Retry { id }) => {
            at_once(stop, operate::intervene(&relay, id, Intervention::Retry)).await
        }
        Some(Action::Abort { id }) => {
            at_once(stop, operate::intervene(&relay, id, Intervention::Abort)).await
        }
    };
    format.print(&saga?, details);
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
    let coordinator = Coordinator { relay, definitions };
    let process = &ProcessMonitor::new(http.address.is_some());
    let work = async {
        coordinator.install(stop).await?;
        let mut jobs = inbox::jobs(&coordinator.relay, participants, Until::Stopped, process, stop).await?;
        jobs.push(coordinator.run(process, stop).boxed_local());
        jobs.push(outbox::run(&coordinator.relay, Until::Stopped, process, stop).boxed_local());
        inbox::together(jobs, stop).await
    };
    let title = format!("sagas of {}", config.postgres()?.database());
    http::serving(http.address.as_deref(), title, &process.monitor, work).await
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

fn details(Details { summary: Summary { id, name, status, .. }, input, results, log }: &Details) -> String {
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
