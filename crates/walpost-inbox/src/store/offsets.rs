//! The rule "what may be applied": only a record at or past its partition's stored offset, in a
//! transaction that has locked that offset and that moves it.
//!
//! So it does not matter who believes to own a partition. A zombie and its successor take turns on
//! the row, and each finds there what the other has done. Order holds too, since each of them has
//! every record from an offset that it once read in the row.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
    },
};

use serde::Deserialize;
use walpost_core::{Error, Result};
use walpost_postgres::{Connection, literal};

use crate::record::{Assignment, Entry};

#[derive(Debug, Deserialize)]
pub struct StoredOffset {
    pub topic: String,
    pub partition: i32,
    pub topic_id: String,
    pub next_offset: i64,
    pub stopped: bool,
}

pub const WHERE_THE_REASON_IS: &str =
    "the reason is in: SELECT * FROM walpost.inbox_offsets WHERE error IS NOT NULL";
const COLUMNS: &str = "topic, partition, topic_id, next_offset, error IS NOT NULL AS stopped";

pub async fn all(connection: &mut Connection, group: &str) -> Result<Vec<StoredOffset>> {
    let rows = format!("SELECT {COLUMNS} FROM walpost.inbox_offsets WHERE group_id = {}", literal(group));
    connection.json(&format!("SELECT coalesce(json_agg(stored), '[]') FROM ({rows}) AS stored")).await
}

/// Reads a partition's offset, which starts at `earliest` for a new group.
pub async fn claim(
    connection: &mut Connection,
    group: &str,
    (topic, partition): (&str, i32),
    topic_id: &str,
    earliest: i64,
) -> Result<StoredOffset> {
    let key = format!("{}, {}, {partition}", literal(group), literal(topic));
    let sql = format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED;
        INSERT INTO walpost.inbox_offsets VALUES ({key}, {}, {earliest}) ON CONFLICT DO NOTHING;
        SELECT to_json(stored) FROM (
            SELECT {COLUMNS} FROM walpost.inbox_offsets WHERE (group_id, topic, partition) = ({key})) AS stored;
        COMMIT",
        literal(topic_id)
    );
    connection.send_query(&sql).await?;
    connection.last_json().await
}

impl StoredOffset {
    /// Refuses an offset that means nothing in the topic as it is now.
    pub fn require_topic(&self, group: &str, topic_id: &str) -> Result<()> {
        if self.topic_id == topic_id {
            return Ok(());
        }
        Err(Error::halt(format!("topic {} was deleted and made again, or this is another Kafka", self.topic))
            .detail(format!(
                "its id was {} and is {topic_id}; records of the old one may not have been applied",
                self.topic_id
            ))
            .help(format!("to read the new topic from its start: {};", self.forget(group))))
    }

    /// Refuses an offset outside those that the partition holds.
    pub fn require_within(&self, group: &str, Range { start, end }: Range<i64>) -> Result<()> {
        let Self { topic, partition, next_offset: next, .. } = self;
        let lost = match *next {
            next if next < start => {
                format!("offsets {next} to {} expired before they were applied", start - 1)
            }
            next if next > end => format!("it ends at offset {end}, and was applied up to {next}"),
            _ => return Ok(()),
        };
        Err(Error::halt(format!("partition {partition} of topic {topic} has lost records: {lost}")).help(
            format!(
                "to accept that, and go on from its earliest record: {} AND partition = {partition};",
                self.forget(group)
            ),
        ))
    }

    fn forget(&self, group: &str) -> String {
        format!(
            "DELETE FROM walpost.inbox_offsets WHERE group_id = {} AND topic = {}",
            literal(group),
            literal(&self.topic)
        )
    }

    pub(crate) fn into_assignment(self, group: &str) -> Arc<Assignment> {
        Arc::new(Assignment {
            scope: super::seen::scope(group, &self.topic),
            topic: self.topic,
            partition: self.partition,
            topic_id: self.topic_id,
            applied: AtomicI64::new(self.next_offset),
            polled: AtomicI64::new(self.next_offset),
            stopped: AtomicBool::new(false),
            revoked: AtomicBool::new(false),
        })
    }
}

/// An open transaction that holds the offsets of some entries' partitions.
pub(crate) struct OffsetTransaction<'a> {
    group: String,
    /// Each assignment, and the offset after its last entry.
    ends: BTreeMap<(&'a str, i32), (&'a Assignment, i64)>,
}

impl<'a> OffsetTransaction<'a> {
    /// Begins the transaction, and returns the entries that nobody has applied.
    pub async fn begin(
        connection: &mut Connection,
        group: &str,
        entries: &'a [Entry],
    ) -> Result<(Self, impl Iterator<Item = &'a Entry> + use<'a>)> {
        let runs =
            entries.chunk_by(|a, b| Arc::ptr_eq(&a.assignment, &b.assignment)).filter_map(<[Entry]>::last);
        let mut transaction = Self { group: literal(group), ends: BTreeMap::new() };
        transaction.ends.extend(runs.map(|Entry { assignment, offset, .. }| {
            ((&*assignment.topic, assignment.partition), (&**assignment, offset + 1))
        }));
        let sql = format!(
            "BEGIN; SELECT coalesce(json_agg(stored), '[]') FROM (
                SELECT {COLUMNS} FROM walpost.inbox_offsets JOIN {} USING (topic, partition)
                WHERE group_id = {} ORDER BY topic, partition FOR UPDATE OF inbox_offsets) AS stored",
            transaction.values(),
            transaction.group
        );
        connection.send_query(&sql).await?;
        let mut found = 0;
        for stored in connection.last_json::<Vec<StoredOffset>>().await? {
            let assignment = transaction
                .ends
                .get(&(stored.topic.as_str(), stored.partition))
                .map(|(assignment, _)| assignment);
            let continues = |assignment: &&&Assignment| {
                assignment.topic_id == stored.topic_id
                    && assignment.applied.fetch_max(stored.next_offset, Relaxed) <= stored.next_offset
            };
            found += assignment.filter(continues).iter().count();
        }
        if found < transaction.ends.len() {
            return Err(Error::transient("a stored offset was moved back or deleted"));
        }
        Ok((
            transaction,
            entries.iter().filter(|entry| entry.offset >= entry.assignment.applied.load(Relaxed)),
        ))
    }

    pub async fn commit(self, connection: &mut Connection) -> Result<()> {
        let sql = format!(
            "UPDATE walpost.inbox_offsets AS stored SET next_offset = ends.next, error = NULL FROM {}
            WHERE (group_id, stored.topic, stored.partition) = ({}, ends.topic, ends.partition) AND next_offset < ends.next;
            COMMIT",
            self.values(),
            self.group
        );
        connection.query_patiently(&sql).await?;
        for (assignment, end) in self.ends.into_values() {
            assignment.applied.fetch_max(end, Relaxed);
        }
        Ok(())
    }

    fn values(&self) -> String {
        let row = |(assignment, end): &(&Assignment, i64)| {
            format!("({}, {}, {end})", literal(&assignment.topic), assignment.partition)
        };
        format!(
            "(VALUES {}) AS ends (topic, partition, next)",
            self.ends.values().map(row).collect::<Vec<_>>().join(", ")
        )
    }
}

/// Leaves the reason for a stop where a person can read it. It may quote the record, so no log has it.
pub(crate) async fn note_stop(
    connection: &mut Connection,
    group: &str,
    entry: &Entry,
    error: &str,
) -> Result<()> {
    let sql = format!(
        "UPDATE walpost.inbox_offsets SET error = {} WHERE (group_id, topic, partition) = ({}, {}, {}) AND next_offset <= {}",
        literal(error),
        literal(group),
        literal(&entry.assignment.topic),
        entry.assignment.partition,
        entry.offset
    );
    connection.query_patiently(&sql).await.map(drop)
}

/// Ends the session of a copy that froze in its transaction and blocks the session `waiter`.
/// No timeout of the server's does that in the middle of a `COPY`.
pub async fn evict_frozen(connection: &mut Connection, waiter: i32) -> Result<bool> {
    let sql = format!(
        "SELECT to_json(count(pg_terminate_backend(pid)) > 0) FROM pg_stat_activity
        WHERE wait_event IN ('ClientRead', 'ClientWrite') AND query_start < now() - interval '5 s'
            AND usename = session_user AND application_name = current_setting('application_name')
            AND backend_xid IN (SELECT xmax FROM walpost.inbox_offsets) AND pid = ANY (pg_blocking_pids({waiter}))"
    );
    connection.json(&sql).await
}
