//! Lets a person look at sagas, and step in.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use walpost_core::{Error, Result};
use walpost_postgres::{Connection, Primary, literal};
use walpost_relay::Relay;

use crate::{
    SagaId,
    machine::Event,
    outbox::reply_topic,
    store::{self, SagaFilter, Store},
};
pub use crate::{machine::Action, store::LogEntry};

pub const STATUSES: [&str; 5] = ["running", "compensating", "stuck", "done", "compensated"];

#[derive(Debug, Serialize, Deserialize)]
pub struct Summary {
    pub id: SagaId,
    pub name: String,
    pub status: String,
    /// `None` before its first move and after its last.
    pub step: Option<String>,
    pub started_at: Timestamp,
    pub moved_at: Timestamp,
}

#[derive(Debug, Serialize)]
pub struct Details {
    #[serde(flatten)]
    pub summary: Summary,
    pub input: Box<RawValue>,
    pub results: Box<RawValue>,
    pub log: Vec<LogEntry>,
}

/// How many sagas of a name have a status.
#[derive(Debug, Deserialize)]
pub(crate) struct Count {
    pub name: String,
    pub status: String,
    pub sagas: i64,
    pub oldest: Option<Timestamp>,
}

/// What a person can do to a saga.
#[derive(Clone, Copy)]
pub enum Intervention {
    Retry,
    Abort,
}

const SUMMARY: &str = "json_build_object('id', id, 'name', name, 'status', status, 'step', step, 'started_at', started_at, 'moved_at', moved_at)";

/// The newest sagas that have `status`, or else that are in flight.
pub async fn list(relay: &Relay, status: Option<&str>, limit: u32) -> Result<Vec<Summary>> {
    newest(&mut connect(relay).await?, status, limit).await
}

pub(crate) async fn newest(
    connection: &mut Connection,
    status: Option<&str>,
    limit: u32,
) -> Result<Vec<Summary>> {
    let table = if matches!(status, Some("done" | "compensated")) { "saga_ended" } else { "saga_open" };
    let which = status.map_or("true".into(), |status| format!("status = {}", literal(status)));
    let sql = format!(
        "SELECT coalesce(json_agg({SUMMARY} ORDER BY id DESC), '[]')
        FROM (SELECT * FROM walpost.{table} WHERE {which} ORDER BY id DESC LIMIT {limit}) AS newest"
    );
    connection.send_query(&sql).await?;
    connection.last_json().await
}

pub async fn show(relay: &Relay, id: SagaId) -> Result<Details> {
    find(&mut connect(relay).await?, id).await
}

/// Retries or aborts a saga, and returns it as it then is.
pub async fn intervene(relay: &Relay, id: SagaId, intervention: Intervention) -> Result<Details> {
    let (event, verb) = match intervention {
        Intervention::Retry => (Event::Retry, "retry"),
        Intervention::Abort => (Event::Abort, "abort"),
    };
    let (mut store, mut connection) = (Store::new(&reply_topic(&(relay.kafka)()?)), connect(relay).await?);
    connection.query("BEGIN").await?;
    let mut sagas = store.lock(&mut connection, SagaFilter::Ids(vec![id])).await?;
    let outcome = sagas.first_mut().ok_or("it has ended").and_then(|saga| saga.handle(event, None));
    store.save(&mut connection, &sagas).await?;
    let details = find(&mut connection, id).await?;
    outcome.map_err(|why| {
        Error::config(format!("cannot {verb} saga {id}: {why}")).help(format!("see `walpost saga show {id}`"))
    })?;
    connection.query("COMMIT").await.map(|_| details)
}

/// Every pair of a name and an open status, so that a gauge also falls to zero.
pub(crate) async fn count_open(connection: &mut Connection) -> Result<Vec<Count>> {
    let sql = "BEGIN; SET LOCAL enable_seqscan = on;
        SELECT coalesce(json_agg(counted), '[]') FROM (
            SELECT name, status, count(started_at) AS sagas, min(started_at) AS oldest FROM (
                SELECT name, status, started_at FROM walpost.saga_open UNION ALL
                SELECT name, unnest('{running,compensating,stuck}'::text[]), NULL FROM walpost.saga_definitions) AS saga
            GROUP BY name, status ORDER BY name, status) AS counted;
        COMMIT";
    connection.json(sql).await
}

async fn find(connection: &mut Connection, id: SagaId) -> Result<Details> {
    let sql = format!(
        "SELECT json_build_array({SUMMARY}, input, results, log) FROM walpost.saga_status WHERE id = '{id}'"
    );
    let (summary, input, results, log) = connection.json::<Option<_>>(&sql).await?.ok_or_else(|| {
        Error::config(format!("there is no saga {id}")).help("`walpost saga list` gives the ids")
    })?;
    Ok(Details { summary, input, results, log })
}

async fn connect(relay: &Relay) -> Result<Connection> {
    let (_, mut connection) = Primary::find(&(relay.postgres)()?).await?;
    if store::SCHEMA.version(&mut connection).await? == 0 {
        return Err(Error::config("no coordinator has run on this database").help("start `walpost saga`"));
    }
    Ok(connection)
}
