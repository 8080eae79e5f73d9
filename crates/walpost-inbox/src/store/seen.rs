//! Remembers event ids, to drop an event that is in a topic twice.

use std::{
    borrow::Cow,
    time::{Duration, SystemTime},
};

use walpost_core::{
    Result,
    row::types::{BYTEA, INT8},
};
use walpost_postgres::Connection;

use super::binary::{Array, CopyBuffer};
use crate::Record;

/// A longer id is stored as its hash, since an index entry has a limit. A shorter one is not, so
/// that ids which count up stay together in the index.
const LONGEST_ID: usize = 128;
const SWEEP_PAGES: u64 = 500;

/// It is stored, so it must never change.
pub fn scope(group: &str, topic: &str) -> i64 {
    xxhash_rust::xxh3::xxh3_64(format!("{group}\0{topic}").as_bytes()).cast_signed()
}

fn stored_form(id: &[u8]) -> Cow<'_, [u8]> {
    if id.len() <= LONGEST_ID { id.into() } else { openssl::sha::sha256(id).to_vec().into() }
}

/// Stores the ids by `COPY`, which is quicker than [`keep_new`] and fails if one is a repeat.
pub async fn assume_new(
    connection: &mut Connection,
    records: &[Record<'_>],
    retention: Duration,
) -> Result<()> {
    let (expiry, mut rows) = (expiry(retention), CopyBuffer::with_capacity(records.len() * 72));
    for (scope, id) in records.iter().filter_map(|record| Some((record.scope, record.event_id?))) {
        rows.begin_row(3);
        rows.cell(Some(&scope.to_be_bytes()));
        rows.time(Some(expiry));
        rows.cell(Some(&stored_form(id)));
    }
    rows.copy_into(connection, "walpost.inbox_seen (scope, expires_at, event_id)").await
}

/// Stores the ids, and removes each record whose id was there or came earlier in `records`.
pub async fn keep_new(
    connection: &mut Connection,
    records: &mut Vec<Record<'_>>,
    retention: Duration,
) -> Result<()> {
    let sql = "
        WITH given AS (
            SELECT scope, event_id, min(place) AS place
            FROM unnest($1::int8[], $2::bytea[]) WITH ORDINALITY AS given (scope, event_id, place)
            WHERE event_id IS NOT NULL GROUP BY scope, event_id
        ), new AS (
            INSERT INTO walpost.inbox_seen SELECT scope, to_timestamp($3::int8 / 1000.0), event_id FROM given
            ORDER BY scope, event_id ON CONFLICT DO NOTHING RETURNING scope, event_id
        )
        SELECT coalesce(json_agg(place ORDER BY place), '[]') FROM (
            SELECT max(place) AS place FROM (TABLE given UNION ALL SELECT *, NULL FROM new) AS both_sides
            GROUP BY scope, event_id HAVING count(*) = 2) AS first_sights";
    let scopes = Array::of(INT8, records.iter().map(|record| Some(record.scope.to_be_bytes())));
    let ids = Array::of(BYTEA, records.iter().map(|record| record.event_id.map(stored_form)));
    connection
        .start_binary(sql, &[scopes.parameter(), ids.parameter(), Some(&expiry(retention).to_be_bytes())])
        .await?;
    let (mut new, mut place) = (connection.last_json::<Vec<usize>>().await?.into_iter().peekable(), 0);
    records.retain(|record| {
        place += 1;
        record.event_id.is_none() || new.next_if_eq(&place).is_some()
    });
    Ok(())
}

fn expiry(retention: Duration) -> i64 {
    (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + retention).as_millis() as i64
}

/// Deletes the expired ids in a few pages from `page` on, and returns where to go on, if anywhere.
/// Walking the table spares each insert an index on the time.
pub async fn sweep(connection: &mut Connection, page: u64) -> Result<Option<u64>> {
    let end = page + SWEEP_PAGES;
    let sql = format!(
        "DELETE FROM walpost.inbox_seen WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM walpost.inbox_seen WHERE ctid >= '({page},0)' AND ctid < '({end},0)' AND expires_at < now()
            FOR UPDATE SKIP LOCKED));
        SELECT pg_relation_size('walpost.inbox_seen') / current_setting('block_size')::int"
    );
    Ok((end < connection.json(&sql).await?).then_some(end))
}
