//! Holds the retained rows against what Kafka has, and sends what is missing if asked to.
//!
//! One scan says which records to expect, and the topics are read against that. Only if something
//! is amiss does a second scan of the same snapshot name the rows, oldest first.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use serde::Serialize;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use walpost_core::{Error, Record, Result, checkpoint::Checkpoint, mapping::Mapper, row::Row};
use walpost_kafka::{Cluster, Refusals, Sink, checkpoints, partition, reader::OffsetRange};
use walpost_postgres::{
    Connection, Leader, Primary, catalog,
    scan::{self, Scan},
    slot,
};

use super::{
    Selection, Workbench, clean_up,
    tally::{Standing, Tally},
};
use crate::{
    Relay, decoder::rows_in_slot, post::Post, pour::Pour, prepared::Prepared, retrying, session::SetAside,
};

const EXAMPLES: usize = 20;

#[derive(Debug, Default, Serialize)]
pub struct Audit {
    pub outboxes: Vec<Findings>,
    pub repaired: u64,
    pub passed: bool,
}

/// Each count is of rows.
#[derive(Debug, Default, Serialize)]
pub struct Findings {
    pub outbox: String,
    pub present: u64,
    /// Not due in Kafka yet.
    pub pending: u64,
    /// Not in Kafka, where it may have expired or been compacted away.
    pub unknown: u64,
    pub dead_letters: u64,
    pub missing: u64,
    pub doubled: u64,
    pub different: u64,
    /// The mapping fails on it, and it is no dead letter.
    pub unsendable: u64,
    /// The first few that are amiss.
    pub examples: Vec<String>,
}

impl Relay {
    /// `None` means that `stop` came first.
    pub async fn verify(
        &self,
        selection: &Selection,
        repair: bool,
        stop: &CancellationToken,
    ) -> Result<Option<Audit>> {
        let mut repaired = 0;
        let lessons = &mut Refusals::default();
        let attempt = async || self.audit(selection, repair.then_some(&mut *lessons), &mut repaired).await;
        stop.run_until_cancelled(retrying(stop, attempt)).await.unwrap_or(Ok(None))
    }

    async fn audit(
        &self,
        selection: &Selection,
        repair: Option<&mut Refusals>,
        repaired: &mut u64,
    ) -> Result<Audit> {
        let Workbench { primary, mut connection, cluster, outboxes } = match repair {
            Some(_) => Workbench::open_to_deliver(self).await?,
            None => Workbench::open(self).await?,
        };
        let picked = selection.pick(&outboxes)?;
        // Fencing comes first, so that what an earlier repair sent is settled before it is read.
        let mut post = match repair {
            Some(lessons) => {
                Some(Post::late(Sink::beside(&cluster, "repair", lessons).await?, "repair", None))
            }
            None => None,
        };
        connection.query(&format!("{}; SELECT", scan::BEGIN)).await?;
        let (checkpoint, in_slot) = await_relay(&primary, &cluster, &outboxes).await?;
        let set_aside = SetAside::read(&cluster).await?;

        let mut audit = Audit::default();
        for (at, prepared) in picked {
            let mut check = Check::new(prepared, in_slot.get(at), &set_aside)?;
            let scan = if prepared.has_order() && !prepared.key.is_empty() {
                prepared.ordered_scan("verify")?
            } else {
                prepared.scan("verify")?.in_writing_order()
            };
            let mut scan = selection.narrow(prepared, scan)?;
            // Before walpost has run, this is a rehearsal against a poller's topics.
            if let Some(pending) = prepared.outbox.pending.as_deref().filter(|_| checkpoint.is_none()) {
                check.findings.pending = scan.clone().matching(Some(pending)).count(&mut connection).await?;
                scan = scan.matching(Some(&format!("({pending}\n) IS NOT TRUE")));
            }
            check.expect(&scan, &mut connection).await?;
            let mut check = check.read_topics(&cluster).await?;
            match &mut post {
                _ if check.tally.all_present() => {}
                None => check.name_findings(&scan, &mut connection).await?,
                Some(post) => check.repair(&scan, &mut connection, post, &primary, repaired).await?,
            }
            audit.outboxes.push(check.findings);
        }
        let whole = |found: &Findings| found.unsendable == 0 && (found.missing == 0 || post.is_some());
        audit.passed =
            audit.outboxes.iter().all(|found| whole(found) && found.doubled + found.different == 0);
        audit.repaired = *repaired;
        Ok(audit)
    }
}

/// Waits for a running relay to pass all that is committed now. With none running, it returns the
/// rows that wait in the slot.
async fn await_relay(
    primary: &Primary,
    cluster: &Cluster,
    outboxes: &[Prepared],
) -> Result<(Option<Checkpoint>, Vec<HashSet<u128>>)> {
    let mut connection = primary.connect().await?;
    let (horizon, slot_name) = (catalog::horizon(&mut connection).await?, &primary.postgres.slot);
    let start = Instant::now();
    loop {
        let running = Leader::holder(&mut connection, slot_name).await?.is_some();
        let checkpoint = checkpoints::peek(cluster).await?.stored.and_then(Result::ok);
        let backfilling = checkpoint.as_ref().is_some_and(|stored| {
            stored.starting || stored.outboxes.iter().any(|state| state.progress.is_some())
        });
        match checkpoint {
            Some(stored) if running && !backfilling && stored.idle >= horizon => {
                return Ok((Some(stored), Vec::new()));
            }
            _ if running && start.elapsed() > Duration::from_secs(30) => {
                return Err(Error::transient("the relay has yet to catch up"));
            }
            _ if running => sleep(Duration::from_millis(100)).await,
            _ if backfilling => {
                return Err(
                    Error::config("a backfill is not finished").help("let `walpost run` finish it first")
                );
            }
            Some(stored) if slot::is_readable(&mut connection, slot_name).await? => {
                let unsent = |_, commit: walpost_core::Commit| {
                    stored.sent.is_none_or(|sent| commit.position() > sent.position())
                };
                let waiting = rows_in_slot(primary, outboxes, horizon, unsent).await;
                return Ok((
                    Some(stored.clone()),
                    waiting.map_err(|error| error.context("cannot read the slot"))?,
                ));
            }
            checkpoint => return Ok((checkpoint, Vec::new())),
        }
    }
}

/// The work on one outbox.
struct Check<'a> {
    prepared: &'a Prepared,
    in_slot: Option<&'a HashSet<u128>>,
    set_aside: &'a SetAside,
    tally: Tally,
    topics: HashMap<String, Retention>,
    record: Record,
    findings: Findings,
}

/// Whether a record that is absent from a topic may once have been there.
#[derive(Default)]
struct Retention {
    compacted: bool,
    /// For each partition: it has dropped its oldest records, and no older row was found in it yet.
    doubtful: Vec<bool>,
}

enum Due {
    Yes,
    No,
    Pending,
    DeadLetter,
    Unsendable(String),
}

impl<'a> Check<'a> {
    fn new(
        prepared: &'a Prepared,
        in_slot: Option<&'a HashSet<u128>>,
        set_aside: &'a SetAside,
    ) -> Result<Self> {
        let unrepeatable = prepared.outbox.mapping.unrepeatable();
        if unrepeatable.topic {
            return Err(Error::config(format!(
                "the topic of {} depends on the commit, which its rows do not tell",
                prepared.name
            )));
        }
        let findings = Findings { outbox: prepared.name.clone(), ..Findings::default() };
        Ok(Self {
            prepared,
            in_slot,
            set_aside,
            tally: Tally::new(unrepeatable),
            topics: HashMap::default(),
            record: Record::default(),
            findings,
        })
    }

    /// Whether Kafka should have the row. If so, its record is left in `self.record`.
    fn due(&mut self, mapper: &mut Mapper, row: &Row) -> Due {
        if self.in_slot.is_some_and(|waiting| !waiting.is_empty() && waiting.contains(&mapper.identity(row)))
        {
            return Due::Pending;
        }
        if self.set_aside.holds(mapper, row) {
            return Due::DeadLetter;
        }
        match mapper.map(row, &mut self.record) {
            Ok(true) => {
                walpost_core::check_topic(&self.record.topic).map_or_else(Due::Unsendable, |()| Due::Yes)
            }
            Ok(false) => Due::No,
            Err(bad) => Due::Unsendable(bad.0),
        }
    }

    async fn expect(&mut self, scan: &Scan<'_>, connection: &mut Connection) -> Result<()> {
        let (mut mapper, mut rows) =
            (self.prepared.mapper(), scan.clone().unordered().rows(connection).await?);
        while rows.advance().await? {
            let row = rows.row();
            match self.due(&mut mapper, &row) {
                Due::Yes => {
                    self.findings.present += 1;
                    self.tally.expect(&self.record);
                    if !self.topics.contains_key(&self.record.topic) {
                        self.topics.insert(self.record.topic.clone(), Retention::default());
                    }
                }
                Due::No => {}
                Due::Pending => self.findings.pending += 1,
                Due::DeadLetter => self.findings.dead_letters += 1,
                Due::Unsendable(why) => {
                    self.findings.unsendable += 1;
                    self.note(|| format!("event {} cannot be sent: {why}", mapper.describe(&row)));
                }
            }
        }
        self.tally.close();
        Ok(())
    }

    async fn read_topics(mut self, cluster: &Cluster) -> Result<Self> {
        for (topic, retention) in &mut self.topics {
            let Some(partitions) = cluster.partitions(topic).await? else { continue };
            let mut stretches = Vec::new();
            for partition in 0..partitions {
                stretches.push(OffsetRange { partition, offsets: cluster.extent(topic, partition).await? });
            }
            self.tally = cluster.fold(topic, stretches, self.tally, Tally::found).await?;
            // Asked afterwards, since records can expire while they are read.
            for partition in 0..partitions {
                retention.doubtful.push(cluster.extent(topic, partition).await?.start > 0);
            }
            retention.compacted = cluster.rules(topic).await?.is_some_and(|rules| rules.compacted);
        }
        Ok(self)
    }

    /// Counts what is amiss with the row, and says whether it is missing.
    fn is_missing(&mut self, mapper: &mut Mapper, row: &Row) -> bool {
        let Due::Yes = self.due(mapper, row) else { return false };
        let standing = self.tally.judge(&self.record);
        let retention = self.topics.get_mut(&self.record.topic).expect("the first scan saw this topic");
        let partition =
            partition::of(&self.record, mapper.outbox.partitioner, retention.doubtful.len() as i32);
        let doubtful = match partition.and_then(|partition| retention.doubtful.get_mut(partition as usize)) {
            Some(doubtful) => std::mem::replace(doubtful, *doubtful && standing == Standing::Absent),
            None => retention.doubtful.contains(&true),
        };
        let (count, what) = match standing {
            Standing::Present => return false,
            Standing::Absent if doubtful || retention.compacted => (&mut self.findings.unknown, None),
            Standing::Absent => (&mut self.findings.missing, Some("is missing from")),
            Standing::Doubled => (&mut self.findings.doubled, Some("is more than once in")),
            Standing::Different => (&mut self.findings.different, Some("differs from its record in")),
        };
        *count += 1;
        self.findings.present -= 1;
        let Some(what) = what else { return false };
        let topic = std::mem::take(&mut self.record.topic);
        self.note(|| format!("event {} {what} topic {topic}", mapper.describe(row)));
        standing == Standing::Absent
    }

    fn note(&mut self, example: impl FnOnce() -> String) {
        self.findings.examples.extend((self.findings.examples.len() < EXAMPLES).then(example));
    }

    async fn name_findings(&mut self, scan: &Scan<'_>, connection: &mut Connection) -> Result<()> {
        let (mut mapper, mut rows) = (self.prepared.mapper(), scan.rows(connection).await?);
        while rows.advance().await? {
            self.is_missing(&mut mapper, &rows.row());
        }
        Ok(())
    }

    async fn repair(
        &mut self,
        scan: &Scan<'_>,
        connection: &mut Connection,
        post: &mut Post<'_>,
        primary: &Primary,
        repaired: &mut u64,
    ) -> Result<()> {
        let prepared = self.prepared;
        let mut pour = Pour::start("repair", prepared, scan, connection)
            .await?
            .collecting_keys(prepared.cleans_at_once());
        loop {
            let batch = pour.next(post, |mapper, row| self.is_missing(mapper, row)).await?;
            post.courier.commit(Vec::new()).await?;
            *repaired += batch.sent;
            clean_up(primary, prepared, batch.keys).await?;
            if batch.last || batch.stopped.is_some() {
                return batch.stopped.map_or(Ok(()), Err);
            }
        }
    }
}
