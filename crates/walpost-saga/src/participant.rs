//! A saga's other end: an inbox handler that answers commands through a SQL function of the user's.

use tokio_util::sync::CancellationToken;
use walpost_core::{Result, TableName, row::types::TEXT};
use walpost_inbox::{Array, Function, Handler, Record, Schema, restore_settings};
use walpost_postgres::Connection;
use walpost_relay::Relay;

use crate::outbox;

const SCHEMA: Schema =
    Schema { part: "saga participant", migrations: &[include_str!("../sql/participant-1.sql")] };

pub struct Participant(pub TableName);

impl Participant {
    /// Installs the SQL that keeps the rules. `relay` is [`outbox::relay`].
    pub async fn install(relay: &Relay, stop: &CancellationToken) -> Result<()> {
        outbox::install(relay, &SCHEMA, stop, async |_| Ok(())).await
    }
}

impl Handler for Participant {
    async fn prepare(&mut self, connection: &mut Connection) -> Result<()> {
        Function(self.0.clone()).require(connection, &[("command", "jsonb")], "jsonb").await?;
        restore_settings(connection).await
    }

    async fn apply(&mut self, connection: &mut Connection, records: &[Record<'_>]) -> Result<()> {
        let sql = "SELECT count(walpost.saga_answer(command::jsonb, $2)) FROM unnest($1::text[]) AS command";
        let commands = Array::of(TEXT, records.iter().map(|record| record.value));
        connection.start_binary(sql, &[commands.parameter(), Some(self.0.sql().as_bytes())]).await?;
        connection.last_row().await.map(drop)
    }
}
