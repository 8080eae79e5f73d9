//! The inbox's own tables in the schema `walpost`.

pub mod binary;
pub mod offsets;
pub mod schema;
pub mod seen;

use walpost_core::Result;
use walpost_postgres::Connection;

use crate::{Record, Schema};

pub const SCHEMA: Schema = Schema { part: "inbox", migrations: &[include_str!("../../sql/1.sql")] };

pub async fn dead_letter(
    connection: &mut Connection,
    group: &str,
    record: &Record<'_>,
    error: &str,
) -> Result<()> {
    let sql = r#"INSERT INTO walpost.inbox_dead_letters (group_id, topic, partition, "offset", error, headers, key, value)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8)"#;
    let (partition, offset) = (record.partition.to_be_bytes(), record.offset.to_be_bytes());
    let present =
        [group.as_bytes(), record.topic.as_bytes(), &partition, &offset, error.as_bytes(), record.headers];
    connection.start_binary(sql, &[&present.map(Some)[..], &[record.key, record.value]].concat()).await?;
    connection.last_row().await.map(drop)
}
