//! `walpost verify` and `walpost replay`.

use tokio_util::sync::CancellationToken;
use walpost_core::Result;
use walpost_relay::commands::{Audit, Findings, Selection};

use super::interrupted;
use crate::{
    Status, cli,
    config::Config,
    output::{count, gap_list, list},
};

pub async fn verify(arguments: cli::Verify, stop: &CancellationToken) -> Result<Status> {
    let relay = Config::load(&arguments.target)?.relay()?;
    let audit =
        relay.verify(&arguments.rows.into(), arguments.repair, stop).await?.ok_or_else(interrupted)?;
    arguments.format.print(&audit, |audit| {
        audit.outboxes.iter().map(findings).collect::<String>() + &gaps(audit) + &conclusion(audit)
    });
    Ok(if audit.passed { Status::Done } else { Status::Finding })
}

fn findings(found: &Findings) -> String {
    let always = [
        (found.present, "in Kafka"),
        (found.missing, "missing"),
        (found.doubled, "doubled"),
        (found.different, "different"),
    ];
    let if_any = [
        (found.unsendable, "unsendable"),
        (found.pending, "pending"),
        (found.dead_letters, "set aside as dead letters"),
        (found.unknown, "unknown (expired or compacted)"),
    ];
    let counts = always.into_iter().chain(if_any.into_iter().filter(|(rows, _)| *rows > 0));
    let counts: Vec<_> = counts.map(|(rows, what)| format!("{rows} {what}")).collect();
    format!("{}: {}\n{}", found.outbox, counts.join(", "), list("For example:", &found.examples))
}

fn gaps(audit: &Audit) -> String {
    let closed =
        "Closed, as Kafka has every retained row. Events whose rows are gone could not be brought back:";
    let open = "Open. `walpost verify --repair` closes a table's gap once no row is unknown. \
        One of messages or of a removed outbox needs `walpost gaps dismiss ID`:";
    gap_list(closed, &audit.closed_gaps) + &gap_list(open, &audit.open_gaps)
}

fn conclusion(audit: &Audit) -> String {
    match audit.repaired {
        0 if audit.outboxes.iter().any(|found| found.missing > 0) => {
            "`walpost verify --repair` sends what is missing.".into()
        }
        0 => String::new(),
        repaired => format!("Sent {}, with the header walpost.late.", count(repaired, "missing event")),
    }
}

pub async fn replay(arguments: cli::Replay, stop: &CancellationToken) -> Result<Status> {
    let relay = Config::load(&arguments.target)?.relay()?;
    let replayed = relay.replay(&arguments.rows.into(), arguments.to_topic.as_deref(), stop).await?;
    arguments.format.print(&replayed, |replayed| format!("Replayed {}.", count(replayed.events, "event")));
    replayed.finished.then_some(Status::Done).ok_or_else(interrupted)
}

impl From<cli::RowFilter> for Selection {
    fn from(cli::RowFilter { outbox, since, until, time_column, condition }: cli::RowFilter) -> Self {
        Self { outbox, since, until, time_column, condition }
    }
}
