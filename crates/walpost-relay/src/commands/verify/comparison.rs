//! Compares one outbox's rows with its topics.
//!
//! One scan says which records to expect, and the topics are read against that. Only if something
//! is amiss does a second scan of the same snapshot name the rows, oldest first.

use foldhash::{HashMap, HashSet};
use serde::Serialize;
use walpost_core::{Error, Mapper, Result, formats::letter::SetAside, row::Row};
use walpost_kafka::{Cluster, partition, reader::OffsetRange};
use walpost_postgres::{Connection, scan::Scan};

use super::tally::{Standing, Tally};
use crate::{
    outbox::BoundOutbox,
    pipeline::{Judgement, Pipeline},
};

const EXAMPLES: usize = 20;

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

impl Findings {
    fn note(&mut self, example: impl FnOnce() -> String) {
        if self.examples.len() < EXAMPLES {
            self.examples.push(example());
        }
    }
}

/// The work on one outbox.
pub struct Comparison<'a> {
    outbox: &'a BoundOutbox,
    expected: Expected<'a>,
    pub tally: Tally,
    topics: HashMap<String, Retention>,
    pub findings: Findings,
}

/// Tells which rows Kafka should have.
pub struct Expected<'a> {
    /// The rows whose events wait in the slot.
    pub in_slot: Option<&'a HashSet<u128>>,
    pub set_aside: &'a SetAside,
    pub pipeline: Pipeline,
}

/// Whether a record that is absent from a topic may once have been there.
#[derive(Default)]
struct Retention {
    compacted: bool,
    /// For each partition: it has dropped its oldest records, and no older row was found in it yet.
    doubtful: Vec<bool>,
}

enum Due<'a> {
    Judged(Judgement<'a>),
    Pending,
    DeadLetter,
}

impl Expected<'_> {
    fn due(&mut self, outbox_id: &str, mapper: &mut Mapper, row: &Row) -> Due<'_> {
        if self.in_slot.is_some_and(|waiting| !waiting.is_empty() && waiting.contains(&mapper.identity(row)))
        {
            Due::Pending
        } else if self.set_aside.holds(outbox_id, mapper, row) {
            Due::DeadLetter
        } else {
            Due::Judged(self.pipeline.judge(mapper, row))
        }
    }
}

impl<'a> Comparison<'a> {
    pub fn new(outbox: &'a BoundOutbox, expected: Expected<'a>) -> Result<Self> {
        let unrepeatable = outbox.config.mapping.unrepeatable();
        if unrepeatable.topic {
            return Err(Error::config(format!(
                "the topic of {} depends on the commit, which its rows do not tell",
                outbox.name
            )));
        }
        let findings = Findings { outbox: outbox.name.clone(), ..Findings::default() };
        Ok(Self { outbox, expected, tally: Tally::new(unrepeatable), topics: HashMap::default(), findings })
    }

    pub async fn expect(&mut self, scan: &Scan<'_>, connection: &mut Connection) -> Result<()> {
        let (mut mapper, mut rows) = (self.outbox.mapper(), scan.clone().unordered().rows(connection).await?);
        while rows.advance().await? {
            let row = rows.row();
            match self.expected.due(&self.outbox.id, &mut mapper, &row) {
                Due::Judged(Judgement::Event(record)) => {
                    self.findings.present += 1;
                    self.tally.expect(record);
                    if !self.topics.contains_key(&record.topic) {
                        self.topics.insert(record.topic.clone(), Retention::default());
                    }
                }
                Due::Judged(Judgement::LeftOut) => {}
                Due::Judged(Judgement::Bad(why)) => {
                    self.findings.unsendable += 1;
                    self.findings.note(|| format!("event {} cannot be sent: {why}", mapper.describe(&row)));
                }
                Due::Pending => self.findings.pending += 1,
                Due::DeadLetter => self.findings.dead_letters += 1,
            }
        }
        self.tally.close();
        Ok(())
    }

    pub async fn read_topics(mut self, cluster: &Cluster) -> Result<Self> {
        for (topic, retention) in &mut self.topics {
            let Some(partitions) = cluster.partitions(topic).await? else { continue };
            let mut ranges = Vec::new();
            for partition in 0..partitions {
                ranges.push(OffsetRange { partition, offsets: cluster.extent(topic, partition).await? });
            }
            self.tally = cluster.fold(topic, ranges, self.tally, Tally::found).await?;
            // Asked afterwards, since records can expire while they are read.
            for partition in 0..partitions {
                retention.doubtful.push(cluster.extent(topic, partition).await?.start > 0);
            }
            retention.compacted = cluster.rules(topic).await?.is_some_and(|rules| rules.compacted);
        }
        Ok(self)
    }

    /// Counts what is amiss with the row, and says whether it is missing.
    pub fn is_missing(&mut self, mapper: &mut Mapper, row: &Row) -> bool {
        let Due::Judged(Judgement::Event(record)) = self.expected.due(&self.outbox.id, mapper, row) else {
            return false;
        };
        let standing = self.tally.judge(record);
        let retention = self.topics.get_mut(&record.topic).expect("the first scan saw this topic");
        let partition = partition::of(record, mapper.outbox.partitioner, retention.doubtful.len() as i32);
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
        self.findings.note(|| format!("event {} {what} topic {}", mapper.describe(row), record.topic));
        standing == Standing::Absent
    }

    pub async fn name_findings(&mut self, scan: &Scan<'_>, connection: &mut Connection) -> Result<()> {
        let (mut mapper, mut rows) = (self.outbox.mapper(), scan.rows(connection).await?);
        while rows.advance().await? {
            self.is_missing(&mut mapper, &rows.row());
        }
        Ok(())
    }
}
