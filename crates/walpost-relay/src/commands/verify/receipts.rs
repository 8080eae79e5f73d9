//! Matches the rows that may lie in a gap with their receipts.

use std::collections::BTreeSet;

use walpost_core::{
    Mapper, Result,
    evidence::Found,
    formats::{
        receipt::{self, Layout, Receipt},
        state::Gap,
    },
    row::{self, Row},
};
use walpost_kafka::{Cluster, receipts};

use crate::tally::{Print, Tally};

/// What the topic holds for the open gaps.
#[derive(Default)]
pub struct GapReceipts {
    /// The ids of the gaps whose receipts are all still there.
    pub whole: Vec<u32>,
    /// For each outbox's id, the columns that its receipts go by. They change with the mapping.
    layouts: BTreeSet<(String, Layout)>,
}

/// One outbox's, with a part for each layout that its table still has the columns for.
pub struct ReceiptTally {
    outbox_id: String,
    parts: Vec<Part>,
}

struct Part {
    layout: Layout,
    /// These index today's columns.
    key: Vec<usize>,
    hashed: Vec<usize>,
    tally: Tally,
}

impl GapReceipts {
    pub async fn read(cluster: &Cluster, gaps: &[Gap]) -> Result<Self> {
        if gaps.is_empty() {
            return Ok(Self::default());
        }
        let gaps: Vec<_> = gaps.iter().map(|gap| (gap.clone(), receipt::gap_record(gap))).collect();
        let each = move |found: &mut Self, key: &[u8], value: &[u8]| {
            if let Some((gap, _)) =
                gaps.iter().find(|(_, record)| record.0.as_bytes() == key && record.1 == value)
            {
                found.whole.push(gap.id);
            } else if let Some((gap, _)) = gaps.iter().find(|(gap, _)| gap.outbox_id.as_bytes() == key) {
                found.layouts.extend(Layout::decode(value).map(|layout| (gap.outbox_id.clone(), layout)));
            }
        };
        receipts::fold(cluster, Self::default(), each).await
    }

    pub fn tally(&self, outbox_id: &str, mapper: &Mapper) -> ReceiptTally {
        let find = |name: &String| row::find(&mapper.columns, name);
        let part = |(_, layout): &(String, Layout)| {
            let key = layout.columns.iter().map(find).collect::<Option<_>>()?;
            // Without one of them the hash differs, and the key still shows a namesake.
            let hashed = layout.hashed.iter().filter_map(find).collect();
            Some(Part { layout: layout.clone(), key, hashed, tally: Tally::default() })
        };
        let parts = self.layouts.iter().filter(|(id, _)| id == outbox_id).filter_map(part).collect();
        ReceiptTally { outbox_id: outbox_id.to_owned(), parts }
    }
}

impl ReceiptTally {
    pub fn expect(&mut self, row: &Row) {
        for part in &mut self.parts {
            part.tally.expect(part.print(row));
        }
    }

    /// Call it after the last [`Self::expect`].
    pub async fn read(mut self, cluster: &Cluster) -> Result<Self> {
        if self.parts.is_empty() {
            return Ok(self);
        }
        self.parts.iter_mut().for_each(|part| part.tally.close());
        receipts::fold(cluster, self, Self::found).await
    }

    /// As [`Tally::take`].
    pub fn take(&mut self, row: &Row) -> Found {
        self.parts.iter_mut().map(|part| part.tally.take(part.print(row))).max().unwrap_or(Found::Nothing)
    }

    fn found(&mut self, key: &[u8], value: &[u8]) {
        let Some(receipt) = (key == self.outbox_id.as_bytes()).then(|| Receipt::decode(value)).flatten()
        else {
            return;
        };
        let is_its =
            |part: &&mut Part| part.layout.columns == receipt.columns && part.layout.hashed == receipt.hashed;
        if let Some(part) = self.parts.iter_mut().find(is_its) {
            receipt
                .keys
                .iter()
                .zip(&receipt.hashes)
                .for_each(|(key, hash)| part.tally.found(print(key, hash), false));
        }
    }
}

impl Part {
    fn print(&self, row: &Row) -> Print {
        print(&receipt::key_of(row, &self.key), &row.sha256(self.key.iter().chain(&self.hashed)))
    }
}

fn print(key: &[String], hash: &str) -> Print {
    if key.is_empty() { Print::new(hash, hash) } else { Print::new(key, hash) }
}
