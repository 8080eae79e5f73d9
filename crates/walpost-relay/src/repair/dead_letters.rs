//! Lists, shows, redrives and makes dead letters.

use serde::Serialize;
use tokio_util::sync::CancellationToken;
use walpost_core::{
    Error, Result,
    letter::{Cell, Letter},
};
use walpost_kafka::{
    Cluster, Refusals, Sink,
    letters::{self, DeadLetters, StoredLetter},
};
use walpost_postgres::cleanup::DeliveredRows;

use super::{Workbench, clean_up};
use crate::{
    Monitor, Relay, Until,
    meters::Meters,
    post::{Fate, Post},
    retrying,
    session::{self, End, Orders},
};

/// Bounds the bodies that are in memory at once, and so one transaction.
const BATCH_BYTES: usize = 8 << 20;

#[derive(Debug, Serialize)]
pub struct ShownLetter {
    #[serde(flatten)]
    pub letter: Letter,
    pub redriven: bool,
    /// Each column's name and value.
    #[serde(serialize_with = "as_object")]
    pub columns: Vec<(String, Option<Cell>)>,
}

fn as_object<S: serde::Serializer>(
    pairs: &[(String, Option<Cell>)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, cell)| (name, cell)))
}

#[derive(Debug, Default, Serialize)]
pub struct Redriven {
    pub letters: Vec<String>,
}

impl Relay {
    /// The letters that have not been redriven, oldest first.
    pub async fn dead_letters(&self) -> Result<Vec<Letter>> {
        let shelf = DeadLetters::read(&Cluster::connect(&(self.kafka)()?).await?).await?;
        Ok(shelf.open().map(|shelved| shelved.letter.clone()).collect())
    }

    pub async fn dead_letter(&self, id: &str) -> Result<ShownLetter> {
        let cluster = Cluster::connect(&(self.kafka)()?).await?;
        let shelf = DeadLetters::read(&cluster).await?;
        let shelved = shelf.find(id)?;
        let body = letters::bodies(&cluster, &[shelved]).await?.remove(0);
        let columns = body.columns.into_iter().map(|column| column.name).zip(body.cells).collect();
        Ok(ShownLetter { letter: shelved.letter.clone(), redriven: shelved.redriven, columns })
    }

    /// Maps the letters again with today's config and sends them; with no `ids`, all that are open.
    /// A letter is closed in the transaction that sends it, so it is sent once.
    pub async fn redrive(
        &self,
        ids: &[String],
        topic: Option<&str>,
        stop: &CancellationToken,
    ) -> Result<Redriven> {
        let mut done = Redriven::default();
        let lessons = &mut Refusals::default();
        retrying(stop, async || self.redrive_once(ids, topic, lessons, &mut done).await).await?;
        Ok(done)
    }

    async fn redrive_once(
        &self,
        ids: &[String],
        topic: Option<&str>,
        lessons: &mut Refusals,
        done: &mut Redriven,
    ) -> Result<()> {
        let bench = Workbench::open_to_deliver(self).await?;
        let mut post = Post::late(Sink::beside(&bench.cluster, "redrive", lessons).await?, "redrive", topic);
        let shelf = DeadLetters::read(&bench.cluster).await?;
        let named = ids
            .iter()
            .map(|id| shelf.find(id).map(|shelved| &shelved.letter.id))
            .collect::<Result<Vec<_>>>()?;
        let mut open =
            shelf.open().filter(|shelved| ids.is_empty() || named.contains(&&shelved.letter.id)).peekable();
        while open.peek().is_some() {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(shelved) = open.next_if(|_| bytes < BATCH_BYTES) {
                bytes += shelved.letter.bytes;
                batch.push(shelved);
            }
            redrive_batch(&bench, &mut post, &batch, done).await?;
        }
        Ok(())
    }

    /// Runs the relay up to the event that stops or stalls it, and sets that one aside.
    pub async fn skip(&self, stop: &CancellationToken) -> Result<Option<Letter>> {
        let orders = Orders {
            until: Until::Drained,
            stop: stop.clone(),
            skip: true,
            meters: Meters::new(&Monitor::default()),
        };
        let lessons = &mut Refusals::default();
        let attempt = async || match session::run(self, &orders, lessons).await? {
            End::Finished => Ok(None),
            End::Skipped(letter) => Ok(Some(*letter)),
            End::Stopped(error) => Err(error),
        };
        Ok(retrying(stop, attempt).await?.flatten())
    }
}

async fn redrive_batch(
    bench: &Workbench,
    post: &mut Post<'_>,
    batch: &[&StoredLetter],
    done: &mut Redriven,
) -> Result<()> {
    let mut keys: Vec<DeliveredRows> = bench.outboxes.iter().map(|_| DeliveredRows::default()).collect();
    let (mut sent, mut stopped) = (Vec::new(), None);
    for (StoredLetter { letter, .. }, body) in
        batch.iter().copied().zip(letters::bodies(&bench.cluster, batch).await?)
    {
        let unfit = |why: &str| Error::config(format!("dead letter {} cannot be redriven: {why}", letter.id));
        let outbox = bench.outboxes.iter().position(|prepared| prepared.name == letter.outbox);
        let (Some(outbox), Some(cells)) = (outbox, body.row()) else {
            stopped =
                Some(unfit(&format!("the config has no outbox {}, or the letter is damaged", letter.outbox)));
            break;
        };
        let (mut mapper, row) = (bench.outboxes[outbox].mapper_for(body.columns), cells.row(letter.commit));
        stopped = match post.send(&mut mapper, &row).await? {
            Fate::Stopped(error) => Some(error.context(format!("dead letter {}", letter.id))),
            Fate::LeftOut => Some(unfit("the filter leaves it out")),
            Fate::Sent | Fate::SetAside => None,
        };
        if stopped.is_some() {
            break;
        }
        post.courier.close_letter(&letter.id).await?;
        sent.push(letter.id.clone());
        if !mapper.key.is_empty() {
            keys[outbox].push(&mapper, &row);
        }
    }
    post.courier.commit(Vec::new()).await?;
    done.letters.append(&mut sent);
    for (prepared, keys) in bench.outboxes.iter().zip(keys) {
        clean_up(&bench.primary, prepared, keys).await?;
    }
    stopped.map_or(Ok(()), Err)
}
