//! `walpost verify` and `walpost replay`.

use tokio_util::sync::CancellationToken;
use walpost_core::Result;
use walpost_relay::commands::{Audit, Findings, Mode, Selection};

use super::interrupted;
use crate::{
    Status, cli,
    config::Config,
    output::{count, gap_list, list},
};

pub async fn verify(arguments: cli::Verify, stop: &CancellationToken) -> Result<Status> {
    let relay = Config::load(&arguments.target)?.relay()?;
    let mode = if arguments.repair {
        Mode::Repair { include_unknown: arguments.include_unknown }
    } else {
        Mode::Verify
    };
    let audit = relay.verify(&arguments.rows.into(), mode, stop).await?.ok_or_else(interrupted)?;
    arguments.format.print(&audit, |audit| {
        audit.outboxes.iter().map(findings).collect::<String>() + &gaps(audit) + &conclusion(audit, mode)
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
        (found.sent, "sent and no longer in their topic"),
        (found.pending, "pending"),
        (found.dead_letters, "set aside as dead letters"),
    ];
    let counts = always.into_iter().chain(if_any.into_iter().filter(|(rows, _)| *rows > 0));
    let counts: Vec<_> = counts.map(|(rows, what)| format!("{rows} {what}")).collect();
    let unknown = match (found.unknown, found.unknown_in_gaps) {
        (0, _) => String::new(),
        (rows, in_gaps) => format!(
            "  {rows} unknown, of which {in_gaps} may lie in an open gap: not found, but their records may have expired \
            or been compacted, or the rows or the config have changed since\n"
        ),
    };
    format!("{}: {}\n{unknown}{}", found.outbox, counts.join(", "), list("For example:", &found.examples))
}

fn gaps(audit: &Audit) -> String {
    let closed = "Closed, as each row in the table is sent or set aside. Events whose rows were deleted, or are in another table, cannot be brought back:";
    let beyond = "Open, and no repair can bring their events back, since the config has no table with their rows. \
        `walpost gaps dismiss ID` closes one:";
    let (beyond_repair, open): (Vec<_>, Vec<_>) =
        audit.open_gaps.iter().cloned().partition(|gap| audit.beyond_repair.contains(&gap.id));
    gap_list(closed, &audit.closed_gaps) + &gap_list("Open:", &open) + &gap_list(beyond, &beyond_repair)
}

fn conclusion(audit: &Audit, mode: Mode) -> String {
    let sum = |count: fn(&Findings) -> u64| audit.outboxes.iter().map(count).sum::<u64>();
    let can_be_repaired = audit.open_gaps.len() > audit.beyond_repair.len();
    let mut lines = Vec::new();
    if audit.repaired > 0 {
        lines.push(format!("Sent {}, with the header walpost.late.", count(audit.repaired, "missing event")));
    }
    if !audit.alarms.is_empty() {
        lines.push(list("Events may be missing, and the relay is halted:", &audit.alarms));
        lines.push("Run `walpost recover --accept-gap`, so that a repair knows the gap.".into());
    } else if mode == Mode::Verify && !audit.is_rehearsal && sum(|found| found.missing) > 0 {
        lines.push("`walpost verify --repair` sends what is missing.".into());
    } else if can_be_repaired && sum(|found| found.unknown_in_gaps) > 0 {
        lines.push(format!(
            "Unknown rows keep a gap open. `walpost verify --repair --include-unknown` sends those {}, \
            which consumers may already have; `walpost gaps dismiss ID` leaves them.",
            sum(|found| found.unknown_in_gaps)
        ));
    } else if can_be_repaired && mode == Mode::Verify {
        lines.push("`walpost verify --repair` closes a gap that lacks no row.".into());
    } else if can_be_repaired {
        lines.push("A gap stays open while a row of it is unsendable or left out by a flag, or a transaction from its time has not ended.".into());
    }
    lines.join("\n")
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
