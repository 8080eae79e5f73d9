//! The actions that create and change the outboxes' tables.

use integration_tests::eventually;

use crate::{
    drill::Drill,
    history::Id,
    journal::{CauseKind, Verdict},
    outbox::Progress,
    servers::{OWNER, RELAY},
    writers::{Target, Unusual},
};

impl Drill {
    /// Runs a superuser's statements, again if they lose a deadlock with a writer or with walpost.
    pub fn try_sql(&mut self, sql: &str) -> Result<(), String> {
        self.note(&format!("sql: {}", sql.split_whitespace().collect::<Vec<_>>().join(" ")));
        let mut outcome = Ok(());
        eventually("a statement gets its locks", || {
            let error = self.db.try_rows(sql).err();
            outcome = error.as_ref().map_or(Ok(()), |error| Err(format!("{sql}: {error:?}")));
            error.as_ref().and_then(|error| error.code()).is_none_or(|code| code.code() != "40P01")
        });
        outcome
    }

    #[track_caller]
    pub fn sql(&mut self, sql: &str) {
        self.try_sql(sql).unwrap();
    }

    /// Makes the outbox unless it exists, and has the application write to it.
    pub fn create(&mut self, id: Id) {
        if self.outbox(id).exists {
            return;
        }
        let table = self.outboxes[&id].is_table().then(|| self.outboxes[&id].table.clone());
        if table.is_some() {
            let sql = self.table_sql(id);
            self.sql(&sql);
        }
        self.outbox(id).exists = true;
        self.note_published();
        self.application.targets().insert(id, Target { table, partitions: vec![0], last_id: 0 });
    }

    /// The trigger notes each row that walpost deletes or marks.
    fn table_sql(&mut self, id: Id) -> String {
        let partition = format!("{}_part{}", id.stem(), self.number());
        let table = &self.outboxes[&id].table;
        let extra = if self.outboxes[&id].has_extra_column { "extra text DEFAULT 'some'," } else { "" };
        let ending = if self.setup.partitioned {
            format!(
                "PRIMARY KEY (id, part)) PARTITION BY LIST (part);
                CREATE TABLE {partition} PARTITION OF {table} FOR VALUES IN (0)"
            )
        } else {
            "PRIMARY KEY (id))".into()
        };
        format!(
            "SET LOCAL ROLE {OWNER};
            CREATE TABLE {table} (id bigint, part int NOT NULL, uid bigint, route text, key text, kind text,
                pending boolean, payload text, sent boolean, {extra} {ending};
            CREATE TRIGGER cleaned AFTER DELETE OR UPDATE ON {table} FOR EACH ROW
                WHEN (session_user <> 'postgres') EXECUTE FUNCTION note_cleaned();
            GRANT SELECT, DELETE, UPDATE (sent) ON {table} TO {RELAY};"
        )
    }

    /// Runs `sql` with `$TABLE` replaced, if the table exists.
    pub fn alter(&mut self, id: Id, sql: &str) -> bool {
        let outbox = &self.outboxes[&id];
        if !outbox.exists {
            return false;
        }
        self.sql(&sql.replace("$TABLE", &outbox.table));
        true
    }

    pub fn change_columns(&mut self, id: Id, sql: &str) -> bool {
        if self.outbox(id).unseen.unlogged || !self.alter(id, sql) {
            return false;
        }
        self.outbox(id).unseen.columns = true;
        true
    }

    fn column_type(&self, id: Id, column: &str) -> Option<String> {
        let table = &self.outboxes[&id].table;
        let sql = format!(
            "SELECT atttypid::regtype FROM pg_attribute WHERE attrelid = to_regclass('{table}') AND attname = '{column}'"
        );
        self.db.column(&sql).pop()
    }

    pub fn add_or_drop_column(&mut self, id: Id) -> bool {
        match self.column_type(id, "spare") {
            Some(_) => self.change_columns(id, "ALTER TABLE $TABLE DROP COLUMN spare"),
            None => self.change_columns(id, "ALTER TABLE $TABLE ADD COLUMN spare int DEFAULT 7"),
        }
    }

    pub fn change_key_type(&mut self, id: Id) -> bool {
        let new = if self.column_type(id, "id").as_deref() == Some("bigint") { "integer" } else { "bigint" };
        self.change_columns(id, &format!("ALTER TABLE $TABLE ALTER COLUMN id TYPE {new}"))
    }

    /// The table that holds the outbox's rows, or its oldest partition.
    fn first_heap(&self, id: Id) -> Option<String> {
        let table = format!("to_regclass('{}')", self.outboxes[&id].table);
        let sql = format!(
            "SELECT oid::regclass FROM pg_class WHERE relkind = 'r'
            AND (oid = {table} OR oid IN (SELECT relid FROM pg_partition_tree({table}))) ORDER BY pg_class.oid LIMIT 1"
        );
        self.db.column(&sql).pop()
    }

    pub fn cluster(&mut self, id: Id) -> bool {
        let Some(heap) = self.first_heap(id) else { return false };
        let index = self.db.text(&format!(
            "SELECT relname FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = '{heap}'::regclass"
        ));
        self.alter(id, &format!("CLUSTER {heap} USING {index}"))
    }

    /// The primary keys begin again.
    pub fn truncate(&mut self, id: Id) -> bool {
        if !self.alter(id, "TRUNCATE $TABLE") {
            return false;
        }
        self.retarget(id, |target| target.last_id = 0);
        true
    }

    fn retarget(&self, id: Id, change: impl FnOnce(&mut Target)) {
        change(self.application.targets().get_mut(&id).unwrap());
    }

    /// Whether the outbox is one that walpost knows for certain. A running relay gets the time to.
    pub fn is_followed(&mut self, id: Id) -> Verdict<bool> {
        if self.outbox(id).configured && self.outbox(id).progress < Progress::Known {
            self.catch_up()?;
        }
        Ok(self.outbox(id).configured && self.outbox(id).progress >= Progress::Known)
    }

    pub fn rename(&mut self, id: Id, to_other_schema: bool, config_follows: bool) -> Verdict<bool> {
        // Only the checkpoint can tell which table an old name means.
        let keeps_name =
            !config_follows && self.is_followed(id)? && !self.has_cause(CauseKind::CheckpointLost);
        if !self.outbox(id).exists || self.outbox(id).unseen.replaced {
            return Ok(false);
        }
        let old = self.outbox(id).table.clone();
        let (schema, _) = old.split_once('.').unwrap();
        let name = format!("{}{}", id.stem(), self.number());
        let mut sql = format!("ALTER TABLE {old} RENAME TO {name};");
        let mut new = format!("{schema}.{name}");
        if to_other_schema {
            let other = if schema == "public" { "moved" } else { "public" };
            // The index moves along, and its name may be taken there.
            let index = self.db.text(&format!(
                "SELECT indexrelid::regclass FROM pg_index WHERE indrelid = '{old}'::regclass"
            ));
            sql += &format!("ALTER INDEX {index} RENAME TO {name}_key; ALTER TABLE {new} SET SCHEMA {other}");
            new = format!("{other}.{name}");
        }
        self.sql(&sql);
        self.retarget(id, |target| target.table = Some(new.clone()));
        self.outbox(id).table = new.clone();
        self.outbox(id).unseen.renamed = true;
        if keeps_name {
            return Ok(true);
        }
        self.writer.write_to_all();
        self.reconfigure(|drill| drill.outbox(id).configured_table = new)
    }

    /// Gives the table's name to a new table.
    pub fn replace(&mut self, id: Id, drop_old: bool) -> Verdict<bool> {
        let followed = self.is_followed(id)?;
        let outbox = self.outbox(id);
        if !followed || outbox.unseen.renamed || outbox.table != outbox.configured_table {
            return Ok(false);
        }
        outbox.unseen.replaced = true;
        self.cause(CauseKind::Catalog, &[id]);
        let away = if drop_old {
            "DROP TABLE $TABLE CASCADE".into()
        } else {
            format!("ALTER TABLE $TABLE RENAME TO {}_old{}", id.stem(), self.number())
        };
        let create = self.table_sql(id);
        self.alter(id, &format!("{away}; {create}"));
        self.retarget(id, |target| {
            target.partitions = vec![0];
            target.last_id = 0;
        });
        Ok(true)
    }

    pub fn add_partition(&mut self, id: Id, attach_with_rows: bool) -> bool {
        if !self.outbox(id).exists {
            return false;
        }
        let number = self.number();
        let partition = format!("{}_part{number}", id.stem());
        let create = format!("SET LOCAL ROLE {OWNER}; CREATE TABLE {partition}");
        if attach_with_rows {
            self.alter(id, &format!("{create} (LIKE $TABLE INCLUDING ALL)"));
            let rows = Unusual {
                table: Some(&partition),
                partition: Some(number),
                attached: true,
                ..Unusual::default()
            };
            self.writer.write(id, 5, rows);
            self.alter(
                id,
                &format!("ALTER TABLE $TABLE ATTACH PARTITION {partition} FOR VALUES IN ({number})"),
            );
        } else {
            self.alter(id, &format!("{create} PARTITION OF $TABLE FOR VALUES IN ({number})"));
        }
        self.retarget(id, |target| target.partitions.push(number));
        true
    }

    /// Takes the newest, and never the first.
    pub fn remove_partition(&mut self, id: Id, drop: bool) -> bool {
        let newest = self
            .application
            .targets()
            .get_mut(&id)
            .and_then(|target| target.partitions.pop_if(|number| *number != 0));
        let Some(number) = newest else { return false };
        let partition = format!("{}_part{number}", id.stem());
        if drop {
            self.alter(id, &format!("DROP TABLE {partition}"))
        } else {
            self.alter(id, &format!("ALTER TABLE $TABLE DETACH PARTITION {partition}"))
        }
    }

    /// The rows that go into the child count as the outbox's events.
    pub fn add_child(&mut self, id: Id) -> Verdict<bool> {
        if !self.is_followed(id)? {
            return Ok(false);
        }
        let child = format!("{}_child{}", id.stem(), self.number());
        self.cause(CauseKind::Catalog, &[id]);
        let create =
            format!("SET LOCAL ROLE {OWNER}; CREATE TABLE {child} (PRIMARY KEY (id)) INHERITS ($TABLE)");
        self.alter(id, &create);
        self.writer.write(id, 5, Unusual { table: Some(&child), ..Unusual::default() });
        Ok(true)
    }

    pub fn set_unlogged(&mut self, id: Id, undo: bool) -> Verdict<bool> {
        let followed = self.is_followed(id)?;
        // PostgreSQL refuses it for a table that a publication lists.
        let table = &self.outboxes[&id].table;
        let listed =
            format!("SELECT count(*) > 0 FROM pg_publication_rel WHERE prrelid = to_regclass('{table}')");
        let possible =
            self.setup.partitioned || self.publication_has("puballtables") && !self.db.holds(&listed);
        let unseen = &mut self.outbox(id).unseen;
        if !followed || !possible || unseen.columns || unseen.replaced {
            return Ok(false);
        }
        unseen.unlogged = true;
        self.cause(CauseKind::Catalog, &[id]);
        let heap = self.first_heap(id).unwrap();
        self.sql(&format!("ALTER TABLE {heap} SET UNLOGGED"));
        self.writer.write(id, 5, Unusual { partition: Some(0), ..Unusual::default() });
        if undo {
            self.sql(&format!("ALTER TABLE {heap} SET LOGGED"));
        }
        Ok(true)
    }
}
