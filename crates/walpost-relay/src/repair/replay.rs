//! Sends retained rows again, oldest first.

use serde::Serialize;
use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Result};
use walpost_kafka::{Refusals, Sink};
use walpost_postgres::scan::{self, Cursor};

use super::{Selection, Workbench};
use crate::{
    Relay,
    post::{Post, REPLAY},
    pour::Pour,
    retrying,
    session::SetAside,
};

#[derive(Debug, Default, Serialize)]
pub struct Replayed {
    pub events: u64,
    pub finished: bool,
}

/// How far the replay has got, so that it goes on from there after a failure.
#[derive(Default)]
struct Progress {
    events: u64,
    outbox: usize,
    cursor: Option<Cursor>,
}

impl Relay {
    pub async fn replay(
        &self,
        selection: &Selection,
        topic: Option<&str>,
        stop: &CancellationToken,
    ) -> Result<Replayed> {
        if let Some(topic) = topic {
            (self.kafka)()?.admits(topic).map_err(|why| Error::config(why).help("name another topic"))?;
        }
        let mut progress = Progress::default();
        let lessons = &mut Refusals::default();
        let attempt = async || self.replay_from(&mut progress, selection, topic, lessons, stop).await;
        let finished = retrying(stop, attempt).await? == Some(true);
        Ok(Replayed { events: progress.events, finished })
    }

    async fn replay_from(
        &self,
        progress: &mut Progress,
        selection: &Selection,
        topic: Option<&str>,
        lessons: &mut Refusals,
        stop: &CancellationToken,
    ) -> Result<bool> {
        let Workbench { mut connection, cluster, outboxes, .. } = Workbench::open(self).await?;
        let mut post = Post::late(Sink::beside(&cluster, "replay", lessons).await?, REPLAY, topic);
        let set_aside = SetAside::read(&cluster).await?;
        connection.query(scan::BEGIN).await?;
        for (_, prepared) in selection.pick(&outboxes)?.into_iter().skip(progress.outbox) {
            let mut prepared = prepared.clone();
            if !prepared.has_order() {
                prepared.order_by = selection.time_column(&prepared).ok();
            }
            prepared.warn_unless_ordered();
            let scan = selection
                .narrow(&prepared, prepared.ordered_scan("a replay")?)?
                .after(progress.cursor.as_ref());
            let mut pour = Pour::start("replay", &prepared, &scan, &mut connection).await?;
            loop {
                let batch = pour.next(&mut post, |mapper, row| !set_aside.holds(mapper, row)).await?;
                post.courier.commit(Vec::new()).await?;
                progress.events += batch.sent;
                progress.cursor = batch.cursor.or(progress.cursor.take());
                match batch.stopped {
                    Some(error) => return Err(error),
                    None if batch.last => break,
                    None if stop.is_cancelled() => return Ok(false),
                    None => {}
                }
            }
            (progress.outbox, progress.cursor) = (progress.outbox + 1, None);
        }
        Ok(true)
    }
}
