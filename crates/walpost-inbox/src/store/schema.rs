//! Creates and upgrades the parts of the schema `walpost`.

use tracing::info;
use walpost_core::{Error, Result};
use walpost_postgres::{Connection, literal};

/// One part's SQL. A release only ever adds migrations.
pub struct Schema {
    pub part: &'static str,
    pub migrations: &'static [&'static str],
}

/// `CREATE SCHEMA IF NOT EXISTS` would need the right to create one even when it does exist.
const FOUNDATION: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SELECT pg_advisory_xact_lock(hashtextextended('walpost.installed_parts', 0));
    DO $$ BEGIN
        IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'walpost') THEN CREATE SCHEMA walpost; END IF;
    END $$;
    CREATE TABLE IF NOT EXISTS walpost.installed_parts (part text PRIMARY KEY, version int NOT NULL)";

const OWNERSHIP: &str = "give it to the role that connects: CREATE SCHEMA walpost AUTHORIZATION role;";

impl Schema {
    /// Changes nothing, and needs no right to, if the part is up to date.
    pub async fn install(&self, connection: &mut Connection) -> Result<()> {
        self.migrate(connection).await.map_err(explain)
    }

    /// Says whether the part is installed, and refuses if it could not be. It changes nothing.
    pub async fn check(&self, connection: &mut Connection) -> Result<bool> {
        let may_create = "SELECT to_json(coalesce(
            (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = 'walpost'),
            has_database_privilege(current_database(), 'CREATE')))";
        let installed = self.version(connection).await.map_err(explain)? == self.migrations.len();
        if installed || connection.json(may_create).await? {
            return Ok(installed);
        }
        Err(Error::config("this role may not create tables in the schema walpost").help(OWNERSHIP))
    }

    /// How many migrations the database has had.
    pub async fn version(&self, connection: &mut Connection) -> Result<usize> {
        let exists = "SELECT to_json(count(*) > 0) FROM pg_tables WHERE (schemaname, tablename) = ('walpost', 'installed_parts')";
        if !connection.json::<bool>(exists).await? {
            return Ok(0);
        }
        let sql = format!(
            "SELECT coalesce(max(version), 0) FROM walpost.installed_parts WHERE part = {}",
            literal(self.part)
        );
        match connection.json(&sql).await? {
            version if version <= self.migrations.len() => Ok(version),
            version => Err(Error::config(format!(
                "a later walpost has brought the {} tables to version {version}",
                self.part
            ))
            .help("run that release, or a newer one")),
        }
    }

    async fn migrate(&self, connection: &mut Connection) -> Result<()> {
        if self.version(connection).await? == self.migrations.len() {
            return Ok(());
        }
        connection.query_patiently(FOUNDATION).await?;
        for migration in &self.migrations[self.version(connection).await?..] {
            connection.query_patiently(migration).await?;
        }
        let done = format!(
            "INSERT INTO walpost.installed_parts VALUES ({}, {}) ON CONFLICT (part) DO UPDATE SET version = excluded.version;
            COMMIT",
            literal(self.part),
            self.migrations.len()
        );
        connection.query_patiently(&done).await?;
        info!("set up the {} tables in the schema walpost", self.part);
        Ok(())
    }
}

fn explain(error: Error) -> Error {
    let error = error.context("cannot set up the schema walpost");
    if error.is("42501") { error.help(OWNERSHIP) } else { error }
}
