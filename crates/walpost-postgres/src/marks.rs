//! Reads and writes the relays' [marks](walpost_core::formats::mark).
//!
//! The full mark is the comment of an empty large object, the one lasting thing that a role which owns
//! nothing may create. The owner of the publication also puts the short mark into its comment, where
//! people see it and `vacuumlo` does not remove it.

use serde::Deserialize;
use tracing::warn;
use walpost_core::{
    RelayName, Result, SlotName,
    formats::mark::{LEAD, Mark},
    guards::{Claim, Claims},
    quote_identifier,
};

use crate::{
    Connection,
    leader::{LOCK_CLASS, lock_condition},
    literal,
    publication::published_tables,
};

/// Something that has, or may get, a mark in its comment.
#[derive(Deserialize)]
struct Holder {
    oid: u32,
    /// `None` for a large object.
    publication: Option<String>,
    comment: String,
    owned: bool,
}

impl Holder {
    fn marks(&self) -> impl Iterator<Item = Mark> {
        self.comment.lines().filter_map(Mark::parse)
    }

    fn has(&self, relay: &RelayName) -> bool {
        self.marks().any(|mark| mark.relay == *relay)
    }

    fn comment_sql(&self, comment: &str) -> String {
        match &self.publication {
            Some(name) => {
                format!("COMMENT ON PUBLICATION {} IS {};", quote_identifier(name), literal(comment))
            }
            None if comment.is_empty() => format!("SELECT lo_unlink({});", self.oid),
            None => format!("COMMENT ON LARGE OBJECT {} IS {};", self.oid, literal(comment)),
        }
    }
}

/// Any role can make a large object, so only those count whose owner could move the slot anyway.
async fn holders(connection: &mut Connection) -> Result<Vec<Holder>> {
    let sql = format!(
        "SELECT to_json(ARRAY(
            SELECT json_build_object('oid', oid::int8, 'publication', pubname, 'owned', pg_has_role(pubowner, 'USAGE'),
                'comment', coalesce(obj_description(oid, 'pg_publication'), ''))
            FROM pg_publication
            UNION ALL
            SELECT json_build_object('oid', objoid::int8, 'comment', description, 'owned', pg_has_role(lomowner, 'USAGE'))
            FROM pg_description
            JOIN pg_largeobject_metadata object ON object.oid = objoid
            JOIN pg_roles owner ON owner.oid = lomowner
            WHERE objoid >= 16384 AND classoid = 'pg_largeobject'::regclass AND starts_with(description, {})
                AND (rolsuper OR rolreplication OR pg_has_role(lomowner, to_regrole('rds_replication'), 'MEMBER'))))",
        literal(LEAD)
    );
    connection.json(&sql).await
}

/// All marks in the database, as `relay` sees them.
pub async fn read(connection: &mut Connection, relay: &RelayName) -> Result<Claims> {
    let sql = format!(
        "SELECT json_build_array(current_database(), ARRAY(
            SELECT json_build_array(slot_name, EXISTS (SELECT FROM pg_locks WHERE {}))
            FROM pg_replication_slots WHERE database = current_database()))",
        lock_condition("slot_name")
    );
    let (database, slots): (String, Vec<(SlotName, bool)>) = connection.json(&sql).await?;
    let holders = holders(connection).await?;
    let mut claims = Vec::new();
    for (holder, mark) in holders.iter().flat_map(|holder| holder.marks().map(move |mark| (holder, mark))) {
        let mut claim = Claim {
            mark,
            slot: None,
            publication: None,
            slot_exists: false,
            at_work: false,
            published: Vec::new(),
        };
        if let Some(summary) = &claim.mark.summary {
            claim.slot = Some(summary.history.slot.clone());
            claim.publication = summary.publication.as_ref().map(|publication| publication.name.clone());
        } else if let Some(publication) = &holder.publication {
            if holders.iter().any(|other| other.publication.is_none() && other.has(&claim.mark.relay)) {
                continue;
            }
            // The short mark names no slot. By default the relay and the publication are named after it.
            let names = || slots.iter().map(|(slot, _)| slot);
            let by_relay = names().find(|slot| RelayName::of(&database, slot) == claim.mark.relay);
            claim.slot = by_relay.or_else(|| names().find(|slot| slot.to_string() == *publication)).cloned();
            claim.publication = Some(publication.clone());
            claim.published = published_tables(connection, publication).await?;
        }
        if let Some((_, at_work)) = slots.iter().find(|(slot, _)| Some(slot) == claim.slot.as_ref()) {
            claim.slot_exists = true;
            claim.at_work = *at_work;
        }
        claims.push(claim);
    }
    Ok(Claims::new(relay, claims))
}

/// Whether the role owns the publication, so that any release has marked it if a relay has run.
pub async fn owns_publication(connection: &mut Connection, publication: &str) -> Result<bool> {
    let holders = holders(connection).await?;
    Ok(holders.iter().any(|holder| holder.owned && holder.publication.as_deref() == Some(publication)))
}

/// Writes the mark, unless the database has it already.
pub async fn write(connection: &mut Connection, mark: &Mark) -> Result<()> {
    if statements(&holders(connection).await?, mark, true).is_empty() {
        return Ok(());
    }
    let may_create = "SELECT to_json(has_function_privilege('lo_create(oid)', 'EXECUTE'))";
    let may_create: bool = connection.json(may_create).await?;
    if !may_create {
        warn!(
            "walpost cannot mark its slot in the database, so it may not notice a lost checkpoint or another service; \
             to let it, run: GRANT EXECUTE ON FUNCTION lo_create(oid) TO its role"
        );
    }
    change(connection, |holders| statements(holders, mark, may_create)).await
}

fn statements(holders: &[Holder], mark: &Mark, may_create: bool) -> Vec<String> {
    let mut statements = Vec::new();
    let publication = mark.summary.as_ref().and_then(|summary| summary.publication.as_ref());
    for holder in holders.iter().filter(|holder| holder.owned && holder.publication.is_some()) {
        let is_ours = holder.publication.as_ref() == publication.map(|publication| &publication.name);
        let line = mark.short_line();
        let rest = Mark::removed_from(&holder.comment, &mark.relay);
        if is_ours && !holder.comment.lines().any(|present| present == line) {
            statements.push(holder.comment_sql(format!("{rest}\n{line}").trim_start()));
        } else if !is_ours && holder.has(&mark.relay) {
            statements.push(holder.comment_sql(&rest));
        }
    }

    let slot = |mark: &Mark| Some(mark.summary.as_ref()?.history.slot.clone());
    let rivals = holders
        .iter()
        .flat_map(Holder::marks)
        .filter(|other| other.relay == mark.relay || slot(other) == slot(mark));
    let newest = rivals.max_by_key(|other| other.serial);
    if newest.is_some_and(|newest| *mark == Mark { serial: mark.serial, ..newest }) {
        return statements;
    }
    let serial = holders.iter().flat_map(Holder::marks).map(|other| other.serial).max().unwrap_or(0) + 1;
    let line = Mark { serial, ..mark.clone() }.line();
    match holders
        .iter()
        .find(|holder| holder.owned && holder.publication.is_none() && holder.has(&mark.relay))
    {
        Some(holder) => statements.push(holder.comment_sql(&line)),
        None if may_create => {
            let block = format!(
                "BEGIN EXECUTE format('COMMENT ON LARGE OBJECT %s IS %L', lo_create(0), {}); END",
                literal(&line)
            );
            statements.push(format!("DO {};", literal(&block)));
        }
        None => {}
    }
    statements
}

/// Removes the relay's marks. Returns the SQL for those that only another role may remove.
pub async fn remove(connection: &mut Connection, relay: &RelayName) -> Result<Vec<String>> {
    let removals = |holders: &[Holder], owned: bool| {
        let marked = holders.iter().filter(|holder| holder.owned == owned && holder.has(relay));
        marked.map(|holder| holder.comment_sql(&Mark::removed_from(&holder.comment, relay))).collect()
    };
    change(connection, |holders| removals(holders, true)).await?;
    Ok(removals(&holders(connection).await?, false))
}

/// Relays that share a publication take turns at its comment. None waits for a synchronous standby.
async fn change(connection: &mut Connection, statements: impl Fn(&[Holder]) -> Vec<String>) -> Result<()> {
    let begin = format!(
        "BEGIN READ WRITE; SET LOCAL lock_timeout = '2s'; SET LOCAL synchronous_commit = local;
        SELECT pg_advisory_xact_lock({LOCK_CLASS})"
    );
    let changed = async {
        connection.query(&begin).await?;
        let statements = statements(&holders(connection).await?);
        connection.query(&format!("{} COMMIT", statements.join(" "))).await
    };
    let Err(error) = changed.await else { return Ok(()) };
    if error.origin.is_some() {
        connection.query("ROLLBACK").await?;
    }
    Err(error.context("cannot mark the slot as this relay's"))
}
