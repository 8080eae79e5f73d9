//! The receipt format. A receipt names rows whose events Kafka has, so that `delete_after` goes by
//! proof and not by a row's looks: a row can reach a table without ever being in the stream.
//!
//! Each record's key is the outbox's id, and its value a [`Receipt`] as JSON.

use serde::{Deserialize, Serialize};

use crate::{Mapper, row::Row};

pub const VERSION: u32 = 2;
/// Keeps a record well within Kafka's default limit, however its keys are escaped.
const RECEIPT_BYTES: usize = 100_000;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub version: u32,
    /// The names of the primary key's columns.
    pub columns: Vec<String>,
    /// For each row, the text of those columns.
    pub keys: Vec<Vec<String>>,
    /// Since version 2: the names of the [`Mapper::hashed`] columns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hashed: Vec<String>,
    /// Since version 2: each row's [`Mapper::row_hash`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hashes: Vec<String>,
}

impl Receipt {
    /// `None` if it is damaged, or from a later release.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let receipt: Self = serde_json::from_slice(bytes).ok()?;
        match receipt.version {
            1 => Some(receipt),
            VERSION if receipt.hashes.len() == receipt.keys.len() => Some(receipt),
            _ => None,
        }
    }

    /// Version 1 knows its rows by their keys alone.
    pub fn has_hashes(&self) -> bool {
        self.version > 1
    }
}

/// The receipts of one batch.
#[derive(Debug, Default)]
pub struct Receipts(Vec<Draft>);

#[derive(Debug)]
struct Draft {
    outbox_id: String,
    receipt: Receipt,
    bytes: usize,
}

impl Receipts {
    /// A row that cannot be found by its key gets none.
    pub fn add(&mut self, outbox_id: &str, mapper: &Mapper, row: &Row) {
        let text = |&column: &usize| Some(str::from_utf8(row.cell(column)?).ok()?.to_owned());
        let Some(key) = mapper.key.iter().map(text).collect::<Option<Vec<_>>>().filter(|key| !key.is_empty())
        else {
            return;
        };
        let has_room = |draft: &Draft| {
            draft.bytes < RECEIPT_BYTES
                && draft.outbox_id == outbox_id
                && mapper.names(&mapper.key).eq(&draft.receipt.columns)
                && mapper.names(&mapper.hashed).eq(&draft.receipt.hashed)
        };
        let at = self.0.iter().rposition(has_room).unwrap_or_else(|| {
            let receipt = Receipt {
                version: VERSION,
                columns: mapper.names(&mapper.key).cloned().collect(),
                keys: Vec::new(),
                hashed: mapper.names(&mapper.hashed).cloned().collect(),
                hashes: Vec::new(),
            };
            self.0.push(Draft { outbox_id: outbox_id.to_owned(), receipt, bytes: 0 });
            self.0.len() - 1
        });
        let draft = &mut self.0[at];
        let hash = mapper.row_hash(row);
        draft.bytes += hash.len() + key.iter().map(|text| text.len() + 1).sum::<usize>();
        draft.receipt.keys.push(key);
        draft.receipt.hashes.push(hash);
    }

    /// Each record's key and value.
    pub fn into_records(self) -> impl Iterator<Item = (String, Vec<u8>)> {
        let encode = |receipt| serde_json::to_vec(&receipt).expect("a receipt has only string keys");
        self.0.into_iter().map(move |draft| (draft.outbox_id, encode(draft.receipt)))
    }
}
