//! The actions on the main service's publication and slot.

use integration_tests::{eventually, parse_lsn};

use crate::{
    drill::Drill,
    history::Id,
    journal::{CauseKind, Verdict, now},
    servers::OWNER,
};

impl Drill {
    pub fn create_publication(&mut self, tables: &str) {
        self.sql(&format!(
            "CREATE PUBLICATION {} FOR {tables} WITH (publish = 'insert', publish_via_partition_root = true)",
            self.publication
        ));
    }

    /// False also while there is no publication.
    pub fn publication_has(&self, condition: &str) -> bool {
        self.db
            .holds(&format!("SELECT {condition} FROM pg_publication WHERE pubname = '{}'", self.publication))
    }

    fn alter_publication(&mut self, change: &str) {
        self.sql(&format!("ALTER PUBLICATION {} {change}", self.publication));
    }

    fn lists(&self, table: &str) -> bool {
        self.publication_has(&format!(
            "oid IN (SELECT prpubid FROM pg_publication_rel WHERE prrelid = '{table}'::regclass)"
        ))
    }

    /// Finds the outboxes whose events reach the slot from now on, whoever has published them.
    pub fn note_published(&mut self) {
        let all_tables = self.publication_has("puballtables");
        let slot_is_whole =
            self.established && self.causes.iter().all(|cause| cause.kind == CauseKind::Config);
        let running = self.relay.is_some();
        for id in Id::MAIN {
            let outbox = &self.outboxes[&id];
            if !outbox.exists || outbox.is_table() && !all_tables && !self.lists(&outbox.table) {
                continue;
            }
            let outbox = self.outbox(id);
            outbox.was_published = true;
            outbox.passed_over |= running && !outbox.configured;
            if slot_is_whole {
                outbox.owed.stream_from.get_or_insert_with(now);
            }
        }
    }

    pub fn publish(&mut self, id: Id) -> bool {
        self.create(id);
        let table = self.outbox(id).table.clone();
        if !self.publication_has("NOT puballtables") || self.outbox(id).configured || self.lists(&table) {
            return false;
        }
        self.alter_publication(&format!("ADD TABLE {table}"));
        self.note_published();
        true
    }

    pub fn publish_or_unpublish_other_table(&mut self) -> bool {
        if !self.publication_has("NOT puballtables") {
            return false;
        }
        self.alter_publication(if self.lists("ledger") { "DROP TABLE ledger" } else { "ADD TABLE ledger" });
        true
    }

    pub fn publish_updates_or_not(&mut self) -> bool {
        let actions = if self.publication_has("pubupdate") { "insert" } else { "insert, update" };
        self.alter_harmlessly(&format!("SET (publish = '{actions}')"))
    }

    pub fn publish_generated_columns_or_not(&mut self) -> bool {
        if self.version < 18 {
            return self.publish_updates_or_not();
        }
        let columns = if self.publication_has("pubgencols = 's'") { "none" } else { "stored" };
        self.alter_harmlessly(&format!("SET (publish_generated_columns = {columns})"))
    }

    pub fn change_publication_owner(&mut self) -> bool {
        let owner = match self.publication_has("pubowner = 'admin'::regrole") {
            false => "admin",
            true if self.publication_has("puballtables") => "postgres",
            true => OWNER,
        };
        self.alter_harmlessly(&format!("OWNER TO {owner}"))
    }

    /// One such change between two of walpost's looks is harmless, and two cannot be shown to be.
    fn alter_harmlessly(&mut self, change: &str) -> bool {
        if !self.established
            || !self.publication_has("true")
            || self.publication_altered && self.setup.harmless
        {
            return false;
        }
        if self.publication_altered {
            self.cause(CauseKind::Catalog, &Id::MAIN_TABLES);
        }
        self.publication_altered = true;
        self.alter_publication(change);
        true
    }

    /// Gives one of the publication's options a value with which it leaves events out.
    pub fn narrow(&mut self, option: &str, narrow: &str, wide: &str, undo: bool) -> bool {
        if !self.established || !self.publication_has("true") {
            return false;
        }
        self.cause(CauseKind::Catalog, &Id::MAIN_TABLES);
        self.publication_altered = true;
        self.alter_publication(&format!("SET ({option} = {narrow})"));
        self.writer.write_to_all();
        if undo {
            self.alter_publication(&format!("SET ({option} = {wide})"));
        }
        true
    }

    pub fn unpublish(&mut self, id: Id, undo: bool) -> Verdict<bool> {
        let table = self.outbox(id).table.clone();
        if !self.is_followed(id)? || !self.lists(&table) {
            return Ok(false);
        }
        self.cause(CauseKind::Catalog, &[id]);
        self.alter_publication(&format!("DROP TABLE ONLY {table}"));
        self.writer.write_to_all();
        if undo {
            self.alter_publication(&format!("ADD TABLE ONLY {table}"));
        }
        Ok(true)
    }

    pub fn drop_publication(&mut self, undo: bool) -> bool {
        // The mark goes with the publication, and then only the checkpoint tells of the relay's past.
        let has_checkpoint = self.established && !self.moved && !self.has_cause(CauseKind::CheckpointLost);
        if !has_checkpoint || !self.publication_has("true") {
            return false;
        }
        let listed = self.db.column(&format!(
            "SELECT prrelid::regclass FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname = '{}'",
            self.publication
        ));
        let tables = match listed.as_slice() {
            [] if self.publication_has("puballtables") => "ALL TABLES".into(),
            [] => "TABLE ledger".into(),
            listed => format!("TABLE {}", listed.join(", ")),
        };
        self.cause(CauseKind::PublicationDropped, &Id::MAIN);
        self.sql(&format!("DROP PUBLICATION {}", self.publication));
        self.writer.write_to_all();
        if undo {
            self.create_publication(&tables);
        }
        true
    }

    /// The main service's slot, under whichever name it has at present.
    fn main_slot(&self) -> Option<String> {
        let sql = format!(
            "SELECT slot_name FROM pg_replication_slots WHERE slot_name ~ '^{}_main[0-9]*$' AND NOT temporary",
            self.name
        );
        self.db.column(&sql).pop().filter(|_| self.established)
    }

    /// `None` while there is no such slot.
    pub fn confirmed(&self, slot: &str) -> Option<u64> {
        let sql = format!(
            "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = '{slot}' AND confirmed_flush_lsn IS NOT NULL"
        );
        self.db.column(&sql).pop().map(|lsn| parse_lsn(&lsn))
    }

    pub fn confirmed_of_main_slot(&self) -> Option<u64> {
        self.confirmed(&self.main_slot()?)
    }

    /// Ends the slot's reader, and runs `sql` before it is back.
    fn seize_slot(&mut self, slot: &str, sql: &str) {
        self.note(&format!("sql: {sql}"));
        self.note_broken_session();
        let evict = format!(
            "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = '{slot}'"
        );
        eventually("the slot is free", || {
            self.db.run(&evict);
            self.db.try_rows(sql).is_ok()
        });
    }

    pub fn drop_slot(&mut self, undo: bool) -> bool {
        let Some(slot) = self.main_slot() else { return false };
        // Only the checkpoint can tell that a slot is ahead.
        let undo = undo && !self.has_cause(CauseKind::CheckpointLost);
        self.cause(if undo { CauseKind::SlotAhead } else { CauseKind::SlotDropped }, &Id::MAIN);
        self.seize_slot(&slot, &format!("SELECT pg_drop_replication_slot('{slot}')"));
        self.writer.write_to_all();
        if undo {
            self.sql(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"));
        }
        true
    }

    pub fn advance_slot(&mut self) -> bool {
        let Some(slot) = self.main_slot() else { return false };
        if self.has_cause(CauseKind::CheckpointLost) {
            return false;
        }
        self.cause(CauseKind::SlotAhead, &Id::MAIN);
        self.seize_slot(
            &slot,
            &format!("SELECT pg_replication_slot_advance('{slot}', pg_current_wal_lsn())"),
        );
        true
    }
}
