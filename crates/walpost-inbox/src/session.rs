//! One session: a member of the group with its connections. Any fault ends it, and the next one
//! starts from the offsets in PostgreSQL.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use walpost_core::{Error, Result};
use walpost_kafka::Cluster;
use walpost_postgres::{Connection, Primary};
use walpost_runtime::Until;

use crate::{
    Handler, Inbox, JobMonitor, Settings,
    consumer::GroupConsumer,
    metrics::GroupMetrics,
    record::Assignment,
    store::{self, offsets, seen},
    writer::Writer,
};

const MAINTAIN_EVERY: Duration = Duration::from_secs(2);

struct Session<'a> {
    settings: &'a Settings,
    job: JobMonitor<'a>,
    metrics: &'a GroupMetrics,
    cluster: Cluster,
    consumer: GroupConsumer,
}

/// The end of each partition.
type Ends<'a> = HashMap<(&'a str, i32), i64>;

/// How a session ended that had no fault.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Drained,
    Stopped,
}

pub async fn run(
    inbox: &Inbox,
    handler: &mut impl Handler,
    until: Until,
    (job, metrics): (JobMonitor<'_>, &GroupMetrics),
    stop: &CancellationToken,
) -> Result<End> {
    let settings = &inbox.settings;
    let open = async {
        let kafka = (inbox.kafka)()?;
        let (primary, mut connection) = Primary::find(&(inbox.postgres)()?).await?;
        let mut maintenance = primary.connect().await?;
        handler.prepare(&mut connection).await?;
        store::SCHEMA.install(&mut maintenance).await?;
        let cluster = Cluster::connect(&kafka).await?;
        Ok::<_, Error>((
            Session { settings, job, metrics, cluster, consumer: GroupConsumer::new(&kafka, settings)? },
            connection,
            maintenance,
        ))
    };
    let Some((session, connection, maintenance)) = stop.run_until_cancelled(open).await.transpose()? else {
        return Ok(End::Stopped);
    };
    let pid = connection.pid;
    // A transaction that is cut short is rolled back, offsets and all.
    let outcome = tokio::select! {
        outcome = session.consume(Writer::new(connection, handler, settings, metrics), until) => outcome.map(|()| End::Drained),
        Err(error) = session.maintain(maintenance, pid) => Err(error),
        () = stop.cancelled() => Ok(End::Stopped),
    };
    metrics.connected.set(0);
    metrics.partitions.set(0);
    session.consumer.leave().await;
    outcome
}

impl<'a> Session<'a> {
    async fn consume(&self, mut writer: Writer<'_, impl Handler>, until: Until) -> Result<()> {
        let ends = self.check_topics(&mut writer.connection).await?;
        self.consumer.join()?;
        info!("consuming {} as group {}", self.settings.topics.join(", "), self.settings.group);
        self.metrics.connected.set(1);
        let (mut entries, mut joined) = (Vec::new(), ends.is_empty());
        loop {
            // The next batch is gathered while this one is written.
            let (written, polled) = tokio::join!(writer.write(entries), self.consumer.poll());
            entries = written.and(polled)?;
            if let Some(offered) = self.consumer.offered() {
                // One partition must not be in a batch under two assignments.
                writer.write(std::mem::take(&mut entries)).await?;
                self.consumer.accept(self.claim(&mut writer.connection, &offered).await?)?;
                joined = true;
            }
            // Only a copy that the group has taken in knows that it has nothing to do.
            if joined && writer.stops.is_empty() {
                self.job.progress();
            }
            if until == Until::Drained && self.is_drained(&mut writer, &ends).await? {
                return writer.stops.pop().map_or(Ok(()), |stop| Err(stop.error));
            }
        }
    }

    /// Compares the stored offsets with the topics, whichever copy will get them.
    async fn check_topics(&self, connection: &mut Connection) -> Result<Ends<'a>> {
        let (group, mut ends) = (&self.settings.group, Ends::new());
        let stored = offsets::all(connection, group).await?;
        for topic in &self.settings.topics {
            let Some(partitions) = self.cluster.partitions(topic).await? else {
                warn!("topic {topic} does not exist yet");
                continue;
            };
            let id = self.topic_id(topic).await?;
            stored
                .iter()
                .filter(|row| row.topic == *topic)
                .try_for_each(|row| row.require_topic(group, &id))?;
            for partition in 0..partitions {
                ends.insert((topic, partition), self.cluster.extent(topic, partition).await?.end);
            }
        }
        Ok(ends)
    }

    async fn claim(
        &self,
        connection: &mut Connection,
        offered: &[(String, i32)],
    ) -> Result<Vec<Arc<Assignment>>> {
        let (group, mut assignments) = (&self.settings.group, Vec::new());
        for of_one_topic in offered.chunk_by(|a, b| a.0 == b.0) {
            let id = self.topic_id(&of_one_topic[0].0).await?;
            for (topic, partition) in of_one_topic {
                // Another copy may still be at work, so the start is read before the offset, and
                // the end after it.
                let start = self.cluster.extent(topic, *partition).await?.start;
                let stored = offsets::claim(connection, group, (topic, *partition), &id, start).await?;
                stored.require_topic(group, &id)?;
                stored.require_within(group, start..self.cluster.extent(topic, *partition).await?.end)?;
                assignments.push(stored.into_assignment(group));
            }
        }
        if !assignments.is_empty() {
            info!("group {group} assigned {} more partition(s) to this copy", assignments.len());
        }
        Ok(assignments)
    }

    async fn topic_id(&self, topic: &str) -> Result<String> {
        self.consumer
            .topic_id(topic)
            .await?
            .ok_or_else(|| Error::transient(format!("topic {topic} has gone")))
    }

    /// Whether each partition is stopped here, or applied up to its end by whichever copy.
    async fn is_drained(&self, writer: &mut Writer<'_, impl Handler>, ends: &Ends<'_>) -> Result<bool> {
        let stored = offsets::all(&mut writer.connection, &self.settings.group).await?;
        let mut reached: Ends =
            stored.iter().map(|row| ((&*row.topic, row.partition), row.next_offset)).collect();
        reached.extend(
            writer.stops.iter().map(|stop| ((&*stop.assignment.topic, stop.assignment.partition), i64::MAX)),
        );
        Ok(ends.iter().all(|(key, end)| reached.get(key) >= Some(end)))
    }

    /// All that must go on while the session `writer` waits or works.
    async fn maintain(&self, mut connection: Connection, writer: i32) -> Result<Infallible> {
        let sweep_every = (self.settings.id_retention / 4).min(Duration::from_secs(6 * 60 * 60));
        let (mut swept, mut page, mut shown) = (Instant::now(), Some(0), 0);
        loop {
            let pause = sleep(MAINTAIN_EVERY);
            let mut assignments = self.consumer.assignments();
            self.metrics.partitions.set(assignments.len() as i64);
            self.metrics.lag.set(self.consumer.lag());
            let progress = assignments.iter().map(|assignment| assignment.applied.load(Relaxed)).sum();
            if std::mem::replace(&mut shown, progress) != progress {
                self.consumer.publish_offsets();
            }
            // librdkafka would go on in a new topic of the same name, at the old one's offset.
            assignments.sort_by(|a, b| a.topic.cmp(&b.topic));
            assignments.dedup_by(|a, b| a.topic == b.topic && a.topic_id == b.topic_id);
            for assignment in assignments {
                if self.topic_id(&assignment.topic).await? != assignment.topic_id {
                    return Err(Error::transient(format!("topic {} has changed its id", assignment.topic)));
                }
            }
            if offsets::evict_frozen(&mut connection, writer).await? {
                warn!("ended the transaction of a copy that had frozen in it");
            }
            if page.is_none() && swept.elapsed() > sweep_every {
                swept = Instant::now();
                page = Some(0);
            }
            // A tenth of the time at most, so that a long sweep does not weigh on the server.
            let start = Instant::now();
            while let Some(at) = page.filter(|_| start.elapsed() < MAINTAIN_EVERY / 10) {
                page = seen::sweep(&mut connection, at).await?;
            }
            pause.await;
        }
    }
}
