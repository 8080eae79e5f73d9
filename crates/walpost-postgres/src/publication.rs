//! Creates and mends the publication. walpost's own publishes inserts only: one that published
//! updates or deletes would make them fail on a table without a replica identity.

use walpost_core::{
    Error, Result, Source,
    formats::state::State,
    guards::{self, Observed, ObservedTable},
    outbox::Outbox,
    publication::Publication,
    quote_identifier,
};

use crate::{Connection, Observer, Postgres, Primary, literal};

/// DDL gives up soon and is tried again, so that the application never queues behind it for long.
const IMPATIENTLY: &str = "SET LOCAL lock_timeout = '2s'";

/// The statements after which the publication carries every insert into the config's outboxes.
/// `state` is aligned.
pub fn mending_sql(state: &State, seen: &Observed) -> Vec<String> {
    let mut tables = Vec::new();
    let mut absent = Vec::new();
    for (at, (source, _)) in seen.sources.iter().enumerate() {
        let Source::Table(name) = source else { continue };
        let table = guards::table_of(state, seen, at);
        match table {
            None => absent.push(name.sql()),
            Some(table) if table.membership.is_published() => {}
            // Its children are outboxes too, and may be in the publication already.
            Some(table) if !table.children.is_empty() => absent.push(format!("ONLY {}", table.name.sql())),
            Some(table) => absent.push(table.name.sql()),
        }
        tables.push(table);
    }
    let (name, absent) = (quote_identifier(&seen.publication_name), absent.join(", "));
    let Some(publication) = &seen.publication else {
        let tables = if absent.is_empty() { absent } else { format!(" FOR TABLE {absent}") };
        return vec![format!(
            "CREATE PUBLICATION {name}{tables} WITH (publish = 'insert', publish_via_partition_root = true);"
        )];
    };
    let mut statements = Vec::new();
    if !publication.insert && !tables.is_empty() {
        statements.push(format!("ALTER PUBLICATION {name} SET (publish = '{}');", with_inserts(publication)));
    }
    if !publication.via_root && tables.into_iter().flatten().any(ObservedTable::is_partitioned) {
        statements.push(format!("ALTER PUBLICATION {name} SET (publish_via_partition_root = true);"));
    }
    if !absent.is_empty() {
        statements.push(format!("ALTER PUBLICATION {name} ADD TABLE {absent};"));
    }
    statements
}

fn with_inserts(publication: &Publication) -> String {
    let actions = [
        ("insert", true),
        ("update", publication.update),
        ("delete", publication.delete),
        ("truncate", publication.truncate),
    ];
    actions.iter().filter(|(_, on)| *on).map(|(action, _)| *action).collect::<Vec<_>>().join(", ")
}

/// As [`mending_sql`], for a DBA to run, perhaps before the tables exist.
pub async fn setup_sql(
    connection: &mut Connection,
    primary: &Primary,
    outboxes: &[Outbox],
) -> Result<Vec<String>> {
    let seen = Observer::without_history(primary, outboxes).observe(connection).await?;
    Ok(mending_sql(&guards::decide(&None, false, &seen).state, &seen))
}

/// Others may depend on a publication that walpost did not make.
pub fn require_ours(postgres: &Postgres, statements: &[String], made: bool) -> Result<()> {
    if statements.is_empty() || made {
        return Ok(());
    }
    Err(Error::config(format!(
        "publication {} would miss events, and walpost changes only one that it made",
        postgres.publication
    ))
    .help(format!("have its owner run: {}", statements.join(" "))))
}

/// Runs [`mending_sql`]'s statements, or says who must.
pub async fn mend(connection: &mut Connection, postgres: &Postgres, statements: &[String]) -> Result<()> {
    run(connection, postgres, statements, "").await
}

/// Tries [`mending_sql`]'s statements, and takes them back.
pub async fn rehearse(connection: &mut Connection, postgres: &Postgres, statements: &[String]) -> Result<()> {
    run(connection, postgres, statements, "ROLLBACK").await
}

async fn run(
    connection: &mut Connection,
    postgres: &Postgres,
    statements: &[String],
    ending: &str,
) -> Result<()> {
    let sql = statements.join(" ");
    connection.query(&format!("{IMPATIENTLY}; {sql} {ending}")).await.map(drop).map_err(|error| {
        let error = error.context(format!("cannot set up publication {}", postgres.publication));
        if error.is("42501") || error.is("25006") && postgres.info.hosts.len() == 1 {
            Error::config(error.message).help(format!("have a superuser or the table's owner run: {sql}"))
        } else {
            error
        }
    })
}

/// The OIDs of the tables whose rows the publication carries.
pub async fn published_tables(connection: &mut Connection, publication: &str) -> Result<Vec<u32>> {
    let sql = format!(
        "SELECT to_json(ARRAY(SELECT relid::int8 FROM pg_publication, pg_get_publication_tables(pubname::text) WHERE pubname = {}))",
        literal(publication)
    );
    connection.json(&sql).await
}

pub async fn remove(connection: &mut Connection, publication: &str) -> Result<()> {
    connection
        .query(&format!("{IMPATIENTLY}; DROP PUBLICATION IF EXISTS {}", quote_identifier(publication)))
        .await
        .map(drop)
}

/// Removes the publications named `prefix` and a pid whose backend is gone.
pub async fn remove_orphans(connection: &mut Connection, prefix: &str) -> Result<()> {
    let sql = format!(
        "SELECT to_json(ARRAY(SELECT pubname FROM pg_publication WHERE pubname ~ ('^' || {0} || '[0-9]+$')
            AND pg_has_role(pubowner, 'USAGE') AND pubname NOT IN (SELECT {0} || pid FROM pg_stat_activity)))",
        literal(prefix)
    );
    for orphan in connection.json::<Vec<String>>(&sql).await? {
        remove(connection, &orphan).await?;
    }
    Ok(())
}

/// Whether pgoutput says that the publication did not exist at some point in the WAL. Up to
/// PostgreSQL 17 that is an error. From 18 on it is a warning, and the changes are left out.
pub fn was_missing(said: &Error) -> bool {
    let routine = said.origin.as_ref().map_or("", |origin| &origin.routine);
    matches!(routine, "get_publication_oid" | "GetPublicationByName" | "LoadPublications")
}

/// The value of pgoutput's `publication_names`.
pub(crate) fn option(postgres: &Postgres) -> String {
    quote_identifier(&postgres.publication)
}
