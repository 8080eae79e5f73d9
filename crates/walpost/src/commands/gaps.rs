//! `walpost gaps`.

use tokio_util::sync::CancellationToken;
use walpost_core::{Result, formats::state::Gap};

use super::patiently;
use crate::{
    Status,
    cli::{GapAction, Gaps},
    config::Config,
    output::{gap_list, table},
};

pub async fn run(Gaps { action, format, target }: Gaps, stop: &CancellationToken) -> Result<Status> {
    let relay = Config::load(&target)?.relay()?;
    match action {
        GapAction::List => {
            format.print(&patiently(stop, async |_| relay.gaps().await).await?, |gaps| listing(gaps))
        }
        GapAction::Dismiss { ids } => {
            let dismissed =
                patiently(stop, async |refusals| relay.dismiss_gaps(&ids, refusals).await).await?;
            format.print(&dismissed, |gaps| gap_list("Dismissed:", gaps));
        }
    }
    Ok(Status::Done)
}

fn listing(gaps: &[Gap]) -> String {
    if gaps.is_empty() {
        return "There are no open gaps.".into();
    }
    let rows =
        gaps.iter().map(|gap| [gap.id.to_string(), gap.outbox.clone(), gap.period(), gap.cause.clone()]);
    table([["ID", "OUTBOX", "EVENTS MAY BE MISSING", "CAUSE"].map(String::from)].into_iter().chain(rows))
}
