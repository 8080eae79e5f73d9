//! `walpost dead-letters`.

use tokio_util::sync::CancellationToken;
use walpost_core::{Result, formats::letter::Letter};
use walpost_relay::commands::ShownLetter;

use super::{interrupted, patiently};
use crate::{
    Status,
    cli::{DeadLetters, LetterAction},
    config::Config,
    output::{count, printable, table},
};

pub async fn run(
    DeadLetters { action, format, target }: DeadLetters,
    stop: &CancellationToken,
) -> Result<Status> {
    let relay = Config::load(&target)?.relay()?;
    match action {
        LetterAction::List => format
            .print(&patiently(stop, async |_| relay.dead_letters().await).await?, |letters| listing(letters)),
        LetterAction::Show { id } => {
            format.print(&patiently(stop, async |_| relay.dead_letter(&id).await).await?, shown)
        }
        LetterAction::Redrive { ids, to_topic } => {
            let redriven = relay.redrive(&ids, to_topic.as_deref(), stop).await?;
            format.print(&redriven, |redriven| {
                format!("Redrove {}.", count(redriven.letters.len() as u64, "dead letter"))
            });
        }
        LetterAction::Skip => format.print(&relay.skip(stop).await?, |skipped| match skipped {
            Some(letter) => format!(
                "Set event {} of {} aside as dead letter {}: {}",
                letter.event, letter.outbox, letter.id, letter.reason
            ),
            None => "No event was set aside.".into(),
        }),
    }
    if stop.is_cancelled() { Err(interrupted()) } else { Ok(Status::Done) }
}

fn listing(letters: &[Letter]) -> String {
    if letters.is_empty() {
        return "There are no dead letters.".into();
    }
    let row = |letter: &Letter| {
        [
            letter.id.clone(),
            format!("{:.0}", letter.set_aside_at),
            letter.outbox.clone(),
            letter.event.clone(),
            letter.reason.clone(),
        ]
    };
    table(
        [["ID", "SET ASIDE", "OUTBOX", "EVENT", "REASON"].map(String::from)]
            .into_iter()
            .chain(letters.iter().map(row)),
    )
}

fn shown(ShownLetter { letter, redriven, columns }: &ShownLetter) -> String {
    let state = if *redriven { "redriven" } else { "open" };
    let mut text = format!(
        "Dead letter {} ({state}): event {} of {}\nReason: {}\n\n",
        letter.id, letter.event, letter.outbox, letter.reason
    );
    text.extend(columns.iter().map(|(name, cell)| format!("{name}: {}\n", printable(cell.as_ref()))));
    text
}
