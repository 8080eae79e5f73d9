//! Finds out which rows a backfill has sent, of those that were updated since it began. An UPDATE of
//! `order_by` can move a row to the other side of the cursor, so only Kafka can tell.

use foldhash::HashSet;
use tracing::warn;
use walpost_core::{Result, evidence::Found, formats::state::BackfillProgress, row::Row};
use walpost_kafka::{Cluster, is_denied, letters::DeadLetters};
use walpost_postgres::{
    Connection,
    scan::{self, Scan},
};

use crate::{
    outbox::BoundOutbox,
    pipeline::{Judgement, Pipeline},
    tally::RecordTally,
};

pub struct Updated {
    /// A scan's condition for those rows.
    pub condition: String,
    /// The identities of the ones that were sent or set aside.
    pub dealt_with: HashSet<u128>,
}

impl Updated {
    /// `None` if no row of `scan` can have changed sides.
    pub async fn find(
        (outbox, scan): (&BoundOutbox, &Scan<'_>),
        progress: &BackfillProgress,
        pipeline: &mut Pipeline,
        connection: &mut Connection,
        cluster: &Cluster,
    ) -> Result<Option<Self>> {
        let can_move = outbox.order_by.is_some_and(|column| !outbox.key.contains(&column));
        let unrepeatable = outbox.config.mapping.unrepeatable();
        let Some(began) =
            progress.began.filter(|_| can_move && progress.sent.is_some() && !unrepeatable.topic)
        else {
            return Ok(None);
        };
        // A rewrite moves no row.
        let rewrites = scan.table().rewrites(connection).await?.xids;
        let condition =
            format!("{} AND xmin::text::int8 <> ALL (ARRAY{rewrites:?}::int8[])", scan::written_since(began));
        let is_marked = outbox.cleanup.as_ref().and_then(|cleanup| cleanup.is_marked());
        let scan = scan
            .clone()
            .unordered()
            .matching(Some(&condition))
            .noting(is_marked.as_deref().unwrap_or("false"));

        let (mut mapper, mut records) = (outbox.mapper(), RecordTally::new(unrepeatable));
        let mut rows = scan.rows(connection).await?;
        while rows.advance().await? {
            if !has_mark(&rows.notes())
                && let Judgement::Event(record) = pipeline.judge(&mut mapper, &rows.row())
            {
                records.expect(record);
            }
        }
        let mut records = match records.read_topics(cluster).await {
            Err(error) if is_denied(&error) => {
                warn!("{error}; the backfill of {} goes on as if no order_by was updated", outbox.name);
                return Ok(None);
            }
            read => read?,
        };
        let letters = DeadLetters::read(cluster).await?.letters;
        let set_aside = letters.into_iter().filter(|stored| stored.letter.outbox_id() == outbox.id);
        let set_aside = HashSet::from_iter(set_aside.map(|stored| stored.letter.row));

        let mut dealt_with = HashSet::default();
        let mut rows = scan.rows(connection).await?;
        while rows.advance().await? {
            let row = rows.row();
            let is_found = match pipeline.judge(&mut mapper, &row) {
                Judgement::Event(record) => records.take(record) != Found::Nothing,
                Judgement::LeftOut | Judgement::Bad(_) => false,
            };
            if is_found || has_mark(&rows.notes()) || set_aside.contains(&mapper.fingerprint(&row)) {
                dealt_with.insert(mapper.identity(&row));
            }
        }
        Ok(Some(Self { condition, dealt_with }))
    }
}

fn has_mark(notes: &Row) -> bool {
    notes.cell(0) == Some(b"t")
}
