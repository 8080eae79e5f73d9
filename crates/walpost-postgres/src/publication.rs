//! Creates and mends the publication. walpost's own publishes inserts only: one that published
//! updates or deletes would make them fail on a table without a replica identity.

use walpost_core::{
    Error, RelayName, Result, TableName,
    checkpoint::Made,
    guards::Observed,
    outbox::Outbox,
    publication::{Mark, Publication},
    quote_identifier,
};

use crate::{Connection, Postgres, Primary, catalog::Observer, literal};

/// DDL gives up soon and is tried again, so that the application never queues behind it for long.
const IMPATIENTLY: &str = "SET LOCAL lock_timeout = '2s'";

fn create_sql(name: &str, tables: &[&TableName]) -> String {
    let tables = if tables.is_empty() { String::new() } else { format!(" FOR TABLE {}", list(tables)) };
    format!(
        "CREATE PUBLICATION {}{tables} WITH (publish = 'insert', publish_via_partition_root = true);",
        quote_identifier(name)
    )
}

fn list(tables: &[&TableName]) -> String {
    tables.iter().map(|table| table.sql()).collect::<Vec<_>>().join(", ")
}

/// The statements after which the publication carries every insert into the observed outboxes.
pub fn mending_sql(postgres: &Postgres, seen: &Observed, outboxes: &[Outbox]) -> Vec<String> {
    let Some(publication) = &seen.publication else {
        return vec![create_sql(
            &postgres.publication,
            &outboxes.iter().filter_map(Outbox::table).collect::<Vec<_>>(),
        )];
    };
    let alter = format!("ALTER PUBLICATION {}", quote_identifier(&publication.name));
    let outboxes =
        || outboxes.iter().zip(&seen.outboxes).filter_map(|(outbox, seen)| Some((outbox.table()?, seen)));
    let absent = outboxes()
        .filter(|(_, seen)| seen.membership.as_ref().is_none_or(|member| member.entries.is_empty()));
    let absent: Vec<_> = absent.map(|(table, _)| table).collect();
    let mut statements = Vec::new();
    if !publication.insert && outboxes().next().is_some() {
        statements.push(format!("{alter} SET (publish = '{}');", with_inserts(publication)));
    }
    if !publication.via_root && outboxes().any(|(_, seen)| seen.partitioned) {
        statements.push(format!("{alter} SET (publish_via_partition_root = true);"));
    }
    if !absent.is_empty() {
        statements.push(format!("{alter} ADD TABLE {};", list(&absent)));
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
    Ok(mending_sql(&primary.postgres, &seen, outboxes))
}

/// Others may depend on a publication that walpost did not make.
pub fn require_ours(postgres: &Postgres, statements: &[String], made: Made) -> Result<()> {
    if statements.is_empty() || made.publication {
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

/// Notes in the publication's comment that this relay has a checkpoint, or with `None` takes the
/// note out. It does nothing where the role does not own the publication.
pub async fn mark(
    connection: &mut Connection,
    publication: &str,
    name: &RelayName,
    made: Option<Made>,
) -> Result<()> {
    let sql = format!(
        "SELECT to_json(coalesce(obj_description(oid, 'pg_publication'), '')) FROM pg_publication
        WHERE pubname = {} AND pg_has_role(pubowner, 'USAGE') AND NOT current_setting('transaction_read_only')::bool",
        literal(publication)
    );
    let Some(before): Option<String> = connection.json(&sql).await? else { return Ok(()) };
    let after =
        made.map_or_else(|| Mark(name).removed_from(&before), |made| Mark(name).added_to(&before, made));
    if after != before {
        let comment =
            format!("COMMENT ON PUBLICATION {} IS {}", quote_identifier(publication), literal(&after));
        connection.query(&format!("{IMPATIENTLY}; {comment}")).await?;
    }
    Ok(())
}

/// Whether a relay other than `name` has marked the publication as one that it reads.
pub async fn is_shared(connection: &mut Connection, publication: &str, name: &RelayName) -> Result<bool> {
    let sql = format!(
        "SELECT to_json(obj_description(oid, 'pg_publication')) FROM pg_publication WHERE pubname = {}",
        literal(publication)
    );
    let comment: Option<String> = connection.json(&sql).await?;
    Ok(comment.is_some_and(|comment| Mark(name).has_others(&comment)))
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
