//! Looks at the server: its settings, the slot, the publication and how each outbox belongs to it.
//! It takes no lock on a user's table, so DDL never holds it up.

use serde::Deserialize;
use walpost_core::{
    Error, Lsn, RelayName, Result, TableName,
    checkpoint::History,
    guards::{Observed, ObservedOutbox, Slot},
    outbox::Outbox,
    publication::{Mark, Membership, Publication},
};

use crate::{
    Connection, Lineage, Primary,
    leader::turned_read_only,
    literal,
    roles::{PROVIDER_SQL, Provider},
};

/// Asks the same question of one server, as often as needed.
pub struct Observer {
    primary: Primary,
    lineage: Lineage,
    name: RelayName,
    outboxes: Vec<String>,
    sql: String,
}

#[derive(Deserialize)]
struct Answer {
    read_only: bool,
    slot: Option<Slot>,
    publication: Option<Publication>,
    comment: Option<String>,
    tables: Vec<Option<TableAnswer>>,
}

#[derive(Deserialize)]
struct TableAnswer {
    membership: Membership,
    partitioned: bool,
    unlogged: Vec<String>,
}

impl Observer {
    pub fn new(primary: &Primary, lineage: Lineage, name: &RelayName, outboxes: &[Outbox]) -> Self {
        let tables = outboxes
            .iter()
            .map(|outbox| outbox.table().map_or("NULL".into(), |table| table_sql(table, primary)));
        let sql = format!(
            "SELECT json_build_object(
                'read_only', current_setting('default_transaction_read_only')::bool,
                'slot', {slot},
                'publication', CASE WHEN p.oid IS NOT NULL THEN json_build_object(
                    'name', p.pubname, 'oid', p.oid::int8, 'xmin', p.xmin::text::int8, 'owner', p.pubowner::int8,
                    'insert', p.pubinsert, 'update', p.pubupdate, 'delete', p.pubdelete, 'truncate', p.pubtruncate,
                    'via_root', p.pubviaroot) END,
                'comment', obj_description(p.oid, 'pg_publication'),
                'tables', to_json(ARRAY[{tables}]::json[]))
            FROM (SELECT) AS one LEFT JOIN pg_publication p ON p.pubname = {publication}",
            slot = slot_sql(primary),
            tables = tables.collect::<Vec<_>>().join(", "),
            publication = literal(&primary.postgres.publication),
        );
        let outboxes = outboxes.iter().map(Outbox::name).collect();
        Self { primary: primary.clone(), lineage, name: name.clone(), outboxes, sql }
    }

    /// For one who has no replication connection, and compares no positions.
    pub fn without_history(primary: &Primary, outboxes: &[Outbox]) -> Self {
        let (database, slot) = (primary.postgres.database(), &primary.postgres.slot);
        let history =
            History { system: String::new(), timeline: 0, database: database.into(), slot: slot.clone() };
        Self::new(primary, Lineage { history, forks: Vec::new() }, &RelayName::of(database, slot), outboxes)
    }

    /// The answer covers all DDL that committed before its `wal_end`, which is read first.
    pub async fn observe(&self, connection: &mut Connection) -> Result<Observed> {
        let (wal_end, now) =
            connection.json("SELECT json_build_array(pg_current_wal_flush_lsn(), now())").await?;
        let answer: Answer = connection.json(&self.sql).await?;
        if answer.read_only && self.primary.must_be_writable() {
            return Err(turned_read_only());
        }
        let outbox = |(name, table): (&String, Option<TableAnswer>)| ObservedOutbox {
            name: name.clone(),
            partitioned: table.as_ref().is_some_and(|table| table.partitioned),
            membership: table.as_ref().map(|table| table.membership.clone()),
            unlogged: table.map(|table| table.unlogged).unwrap_or_default(),
        };
        Ok(Observed {
            history: self.lineage.history.clone(),
            server: self.primary.server.clone(),
            wal_end,
            now,
            forks: self.lineage.forks.clone(),
            slot: answer.slot,
            publication: answer.publication,
            mark: answer.comment.and_then(|comment| Mark(&self.name).read(&comment)),
            outboxes: self.outboxes.iter().zip(answer.tables).map(outbox).collect(),
        })
    }
}

fn slot_sql(primary: &Primary) -> String {
    let (failover, invalidated) = match primary.server.major() {
        17.. => ("failover", "invalidation_reason IS NOT NULL"),
        _ => ("false", "false"),
    };
    format!(
        "(SELECT json_build_object(
            'confirmed', confirmed_flush_lsn, 'restart', restart_lsn, 'active_pid', active_pid, 'plugin', plugin,
            'database', database, 'headroom', safe_wal_size, 'catalog_xmin', catalog_xmin::text::int8,
            'failover', {failover}, 'invalidated', {invalidated} OR wal_status IS NOT DISTINCT FROM 'lost')
        FROM pg_replication_slots WHERE slot_name = {})",
        literal(&primary.postgres.slot.to_string())
    )
}

fn table_sql(table: &TableName, primary: &Primary) -> String {
    let by_schema = match primary.server.major() {
        15.. => {
            "UNION ALL SELECT oid::int8 FROM pg_publication_namespace WHERE pnpubid = p.oid AND pnnspid = c.relnamespace"
        }
        _ => "",
    };
    format!(
        "(SELECT json_build_object(
            'partitioned', c.relkind = 'p',
            'membership', json_build_object('table', c.oid::int8, 'entries', ARRAY(
                SELECT p.oid::int8 WHERE p.puballtables
                UNION ALL SELECT oid::int8 FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = c.oid
                {by_schema})),
            'unlogged', ARRAY(
                WITH RECURSIVE tree (oid) AS (
                    SELECT c.oid UNION ALL SELECT inhrelid FROM tree, LATERAL (
                        SELECT inhrelid FROM pg_inherits WHERE inhparent = tree.oid OFFSET 0) AS child)
                SELECT oid::regclass::text FROM tree
                WHERE (SELECT relpersistence <> 'p' OR relkind = 'f' FROM pg_class WHERE oid = tree.oid)))
        FROM pg_class c WHERE {})",
        is_table("c", table)
    )
}

/// A condition on `pg_class`. Unlike a cast to `regclass`, it needs no right on the schema.
pub(crate) fn is_table(alias: &str, table: &TableName) -> String {
    format!(
        "{alias}.relname = {} AND {alias}.relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = {})",
        literal(&table.table),
        literal(&table.schema)
    )
}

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
        let mut names =
            self.synchronous_standby_names.split([',', '(', ')']).map(|name| name.trim().trim_matches('"'));
        if names.any(|name| name == "*" || name.eq_ignore_ascii_case(primary.application_name())) {
            return Err(Error::config("synchronous_standby_names would count walpost as a synchronous standby")
                .detail("commits would then wait for Kafka, and count as replicated without a copy")
                .help("list the real standbys by name: ALTER SYSTEM SET synchronous_standby_names = 'ANY 1 (a, b)';"));
        }
        Ok(())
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
