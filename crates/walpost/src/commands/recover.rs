//! `walpost recover` and `walpost teardown`.

use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Result};
use walpost_relay::commands::{Recovery, Teardown};

use super::{interrupted, patiently};
use crate::{
    Status, cli,
    config::Config,
    output::{gap_list, list},
};

pub async fn recover(arguments: cli::Recover, stop: &CancellationToken) -> Result<Status> {
    let relay = Config::load(&arguments.target)?.relay()?;
    let recovery =
        patiently(stop, async |refusals| relay.recover(arguments.accept_gap, refusals).await).await?;
    arguments.format.print(&recovery, recovered);
    Ok(Status::Done)
}

fn recovered(recovery: &Recovery) -> String {
    let Some(consequence) = &recovery.consequence else {
        return "Nothing is wrong with the slot, the publication or the checkpoint.".into();
    };
    let next = if recovery.gap {
        ", then run `walpost verify --repair`: it sends what is missing from the retained rows, and names any gap that only `walpost gaps dismiss` can close"
    } else {
        ""
    };
    format!(
        "{}So {consequence}.\n{}{}Start the relay{next}.",
        list("What happened:", &recovery.findings),
        list("What walpost did:", &recovery.actions),
        gap_list("What stays on record until it is repaired or dismissed:", &recovery.gaps)
    )
}

pub async fn teardown(arguments: cli::Teardown, stop: &CancellationToken) -> Result<Status> {
    let relay = Config::load(&arguments.target)?.relay()?;
    if !arguments.yes {
        let plan = patiently(stop, async |refusals| relay.teardown(false, refusals).await).await?;
        if !plan.removes.is_empty() {
            eprint!("{}Remove them? [y/N] ", torn_down(&plan));
            let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()?.ok());
            let answer = stop
                .run_until_cancelled(answer)
                .await
                .ok_or_else(interrupted)?
                .ok()
                .flatten()
                .unwrap_or_default();
            if !matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
                return Err(Error::config("nothing was removed").help("answer y, or pass --yes"));
            }
        }
    }
    arguments
        .format
        .print(&patiently(stop, async |refusals| relay.teardown(true, refusals).await).await?, torn_down);
    Ok(Status::Done)
}

fn torn_down(plan: &Teardown) -> String {
    let removes = match plan.removes.as_slice() {
        [] => "There is nothing that walpost made.\n".into(),
        removes => list(if plan.done { "Removed:" } else { "To remove:" }, removes),
    };
    removes + &list("Not this relay's own, and so kept:", &plan.keeps)
}
