//! The receipt format. A receipt names rows whose events Kafka has, so that clean-up and repair go by
//! proof and not by a row's looks: a row can reach a table without ever being in the stream.
//!
//! | Key | Value |
//! |---|---|
//! | The outbox's id | A [`Receipt`] for delivered rows. They are written for `delete_after`, and while a gap is open |
//! | `retry:` and that id | A [`Receipt`] for delivered rows that could not be cleaned up |
//! | `gap:` and a gap's id | When it was accepted. From here on, each row that is sent has a receipt |

use serde::{Deserialize, Serialize};

use super::state::Gap;
use crate::{Mapper, row::Row};

pub const VERSION: u32 = 2;
pub const RETRY: &str = "retry:";
/// Keeps a record well within Kafka's default limit, however its keys are escaped.
pub const RECEIPT_BYTES: usize = 100_000;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub version: u32,
    /// The names of the primary key's columns.
    pub columns: Vec<String>,
    /// For each row, the text of those columns; none if they cannot find it.
    pub keys: Vec<Vec<String>>,
    /// Since version 2: the names of the [`Mapper::hashed`] columns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hashed: Vec<String>,
    /// Since version 2: each row's [`Mapper::row_hash`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hashes: Vec<String>,
    /// For a retry, the OID of the rows' table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<u32>,
    /// For a retry: its rows have waited out `delete_after`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub aged: bool,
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

    fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a receipt has only string keys")
    }

    /// Version 1 knows its rows by their keys alone.
    pub fn has_hashes(&self) -> bool {
        self.version > 1
    }
}

/// The columns that a [`Receipt`] goes by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Layout {
    pub columns: Vec<String>,
    #[serde(default)]
    pub hashed: Vec<String>,
}

impl Layout {
    /// From a receipt, without its rows.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }
}

/// The text of a row's `key` cells, or nothing if they cannot find it.
pub fn key_of(row: &Row, key: &[usize]) -> Vec<String> {
    let text = |&column: &usize| Some(str::from_utf8(row.cell(column)?).ok()?.to_owned());
    key.iter().map(text).collect::<Option<_>>().unwrap_or_default()
}

/// The key and the value of the record with which a gap's receipts begin.
pub fn gap_record(gap: &Gap) -> (String, Vec<u8>) {
    (format!("gap:{}", gap.id), gap.accepted_at.to_string().into_bytes())
}

/// What one batch adds to the topic.
#[derive(Debug, Default)]
pub struct Receipts {
    drafts: Vec<Draft>,
    records: Vec<(String, Vec<u8>)>,
}

#[derive(Debug)]
struct Draft {
    outbox_id: String,
    receipt: Receipt,
    bytes: usize,
}

impl Receipts {
    pub fn add(&mut self, outbox_id: &str, mapper: &Mapper, row: &Row) {
        let key = key_of(row, &mapper.key);
        let has_room = |draft: &Draft| {
            draft.bytes < RECEIPT_BYTES
                && draft.outbox_id == outbox_id
                && mapper.names(&mapper.key).eq(&draft.receipt.columns)
                && mapper.names(&mapper.hashed).eq(&draft.receipt.hashed)
        };
        let at = self.drafts.iter().rposition(has_room).unwrap_or_else(|| {
            let receipt = Receipt {
                version: VERSION,
                columns: mapper.names(&mapper.key).cloned().collect(),
                keys: Vec::new(),
                hashed: mapper.names(&mapper.hashed).cloned().collect(),
                hashes: Vec::new(),
                table: None,
                aged: false,
            };
            self.drafts.push(Draft { outbox_id: outbox_id.to_owned(), receipt, bytes: 0 });
            self.drafts.len() - 1
        });
        let draft = &mut self.drafts[at];
        let hash = mapper.row_hash(row);
        draft.bytes += hash.len() + key.iter().map(|text| text.len() + 1).sum::<usize>();
        draft.receipt.keys.push(key);
        draft.receipt.hashes.push(hash);
    }

    pub fn add_retry(&mut self, outbox_id: &str, receipt: &Receipt) {
        self.records.push((format!("{RETRY}{outbox_id}"), receipt.encode()));
    }

    pub fn add_gap(&mut self, gap: &Gap) {
        self.records.push(gap_record(gap));
    }

    /// Each record's key and value.
    pub fn into_records(self) -> impl Iterator<Item = (String, Vec<u8>)> {
        self.drafts.into_iter().map(|draft| (draft.outbox_id, draft.receipt.encode())).chain(self.records)
    }
}
