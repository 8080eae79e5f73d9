//! Sends retained rows again, oldest first.

use serde::Serialize;
use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Result, admit_topic, engine::Duty, formats::state::Cursor, row::Row};
use walpost_kafka::{Refusals, letters};
use walpost_postgres::scan;
use walpost_runtime::{interrupted, retrying};

use super::selection::Selection;
use crate::{
    Relay,
    pipeline::{Late, Pipeline, Publisher, Sent, send_scan},
    servers::Servers,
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
            admit_topic(topic, self.allowed_topics.as_deref())
                .map_err(|why| Error::config(why).help("name another topic"))?;
        }
        let mut progress = Progress::default();
        let refusals = &mut Refusals::default();
        let attempt = async || self.replay_from(&mut progress, selection, topic, refusals, stop).await;
        let finished = retrying(stop, attempt).await?.is_some();
        Ok(Replayed { events: progress.events, finished })
    }

    async fn replay_from(
        &self,
        progress: &mut Progress,
        selection: &Selection,
        topic: Option<&str>,
        refusals: &mut Refusals,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (Servers { mut connection, cluster, .. }, outboxes) = Servers::beside(self).await?;
        let mut publisher =
            Publisher::beside(&cluster, Pipeline::late(self, Late::Replay, topic), refusals).await?;
        let set_aside = letters::set_aside(&cluster).await?;
        connection.query(scan::BEGIN).await?;
        for outbox in selection.pick(&outboxes)?.into_iter().skip(progress.outbox) {
            let mut outbox = outbox.clone();
            if !outbox.has_order() {
                outbox.order_by = selection.time_column(&outbox).ok();
            }
            outbox.warn_unless_ordered();
            let scan =
                selection.narrow(&outbox, outbox.ordered_scan("a replay")?)?.after(progress.cursor.as_ref());
            scan.lock(&mut connection).await?;
            let committed = async |sent: Sent, _: &mut Publisher<'_>| {
                progress.events += sent.events;
                progress.cursor = sent.cursor.or(progress.cursor.take());
                if stop.is_cancelled() { Err(interrupted().at_once()) } else { Ok(()) }
            };
            let duty = |mapper: &mut _, row: &Row, _: &Row| {
                if set_aside.holds(&outbox.id, mapper, row) { Duty::Nothing } else { Duty::Send }
            };
            send_scan("replay", (&outbox, &scan), &mut connection, &mut publisher, duty, committed).await?;
            progress.outbox += 1;
            progress.cursor = None;
        }
        Ok(())
    }
}
