//! Asks the server for its settings, and for places in its WAL.

use jiff::Timestamp;
use serde::Deserialize;
use walpost_core::{Error, Lsn, Moment, Result, Snapshot};

use crate::{
    Connection, Primary,
    roles::{PROVIDER_SQL, Provider},
};

/// The settings that decide whether a relay can run, and run safely.
#[derive(Debug, Deserialize)]
pub struct Settings {
    pub wal_level: String,
    pub synchronous_standby_names: String,
    /// `None` before PostgreSQL 17.
    pub synchronized_standby_slots: Option<String>,
    /// As far as physical slots and connected standbys tell.
    pub standbys: u32,
    pub free_slots: u32,
    pub max_slot_wal_keep_size: String,
    pub provider: Provider,
    #[serde(skip)]
    pooled: bool,
}

impl Settings {
    pub async fn read(connection: &mut Connection) -> Result<Self> {
        let sql = format!(
            "SELECT json_build_object(
            'provider', {PROVIDER_SQL},
            'wal_level', current_setting('wal_level'),
            'synchronous_standby_names', current_setting('synchronous_standby_names'),
            'synchronized_standby_slots', current_setting('synchronized_standby_slots', true),
            'max_slot_wal_keep_size', current_setting('max_slot_wal_keep_size'),
            'free_slots', current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
            'standbys', greatest((SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'physical'),
                (SELECT count(*) FROM pg_stat_replication JOIN pg_stat_activity a USING (pid) WHERE a.datid IS NULL)))"
        );
        Ok(Self { pooled: connection.announced_pid != Some(connection.pid), ..connection.json(&sql).await? })
    }

    /// Refuses a server on which the relay cannot work, or would do harm.
    pub fn require_fit(&self, primary: &Primary) -> Result<()> {
        if primary.server.major() < 14 {
            return Err(Error::config(format!(
                "this is PostgreSQL {}, and walpost needs 14 or later",
                primary.server.major()
            )));
        }
        if self.wal_level != "logical" {
            return Err(Error::config(format!("wal_level is {}, and walpost needs logical", self.wal_level))
                .help(self.provider.wal_level_sql().trim_start_matches("-- ")));
        }
        standby_refusal(&self.synchronous_standby_names, primary).map_or(Ok(()), Err)
    }

    /// What is worth a warning.
    pub fn doubts(&self, primary: &Primary) -> Vec<Error> {
        let mut doubts = Vec::new();
        doubts.extend(known_bugs(primary.server.version));
        if self.pooled {
            doubts.push(
                Error::config(
                    "a pooler or a proxy stands in between, and walpost needs each session to itself",
                )
                .help("connect to PostgreSQL directly, unless it only passes connections through"),
            );
        }
        if self.standbys > 0 && self.synchronized_standby_slots.as_deref() == Some("") {
            doubts.push(
                Error::config("the relay can get ahead of the standbys, so a failover can leave Kafka with events that the database lost")
                    .help("name their slots in synchronized_standby_slots"),
            );
        }
        doubts
    }
}

pub(crate) fn standby_refusal(synchronous_standby_names: &str, primary: &Primary) -> Option<Error> {
    let mut names =
        synchronous_standby_names.split([',', '(', ')']).map(|name| name.trim().trim_matches('"'));
    names.any(|name| name == "*" || name.eq_ignore_ascii_case(primary.application_name())).then(|| {
        Error::config("synchronous_standby_names would count walpost as a synchronous standby")
            .detail("commits would then wait for Kafka, and count as replicated without a copy")
            .help("list the real standbys by name: ALTER SYSTEM SET synchronous_standby_names = 'ANY 1 (a, b)';")
    })
}

fn known_bugs(version: u32) -> Option<Error> {
    let (major, minor) = (version / 10_000, version % 10_000);
    let (_, mended) = [(14, 19), (15, 14), (16, 10), (17, 6)]
        .into_iter()
        .find(|&(known, mended)| known == major && minor < mended)?;
    let doubt = Error::config(format!(
        "PostgreSQL {major}.{minor} has known bugs in logical decoding that can lose changes"
    ));
    Some(doubt.help(format!("update to {major}.{mended} or later")))
}

/// An LSN past every commit that is visible now, and which the stream is sure to reach.
pub async fn horizon(connection: &mut Connection) -> Result<Lsn> {
    // An asynchronous commit is visible before it is flushed. Committing an empty transaction has
    // the WAL writer flush all that lies before it.
    let sql = "BEGIN READ WRITE; SELECT json_build_array(pg_current_wal_insert_lsn(),
        CASE WHEN pg_current_wal_flush_lsn() < pg_current_wal_insert_lsn() THEN pg_current_xact_id() END); COMMIT";
    let (lsn, _): (Lsn, Option<String>) = connection.json(sql).await?;
    Ok(lsn)
}

/// A moment that shows every transaction that has written by now, also those that are still open.
pub async fn after_all_writers(connection: &mut Connection) -> Result<Moment> {
    let sql = "BEGIN READ WRITE;
        SELECT json_build_array(pg_current_xact_id()::text::int8, pg_current_wal_insert_lsn(), now()); COMMIT";
    let (xid, lsn, time): (u64, Lsn, Timestamp) = connection.json(sql).await?;
    Ok(Moment { lsn, time, snapshot: Snapshot::below(xid) })
}

/// The snapshot that the connection's next statement would see.
pub async fn current_snapshot(connection: &mut Connection) -> Result<Snapshot> {
    connection.json("SELECT to_json(pg_current_snapshot()::text)").await
}

#[cfg(test)]
mod tests {
    #[test]
    fn minor_versions_with_known_decoding_bugs_are_named() {
        assert_eq!(
            [150_013, 150_014, 170_005, 180_000].map(|version| super::known_bugs(version).is_some()),
            [true, false, true, false]
        );
    }
}
