//! The receipt format. A receipt names rows whose events Kafka has, so that `delete_after` goes by
//! proof and not by a row's looks: a row can reach a table without ever being in the stream.
//!
//! Each record's key is the outbox's name, and its value a [`Receipt`] as JSON.

use serde::{Deserialize, Serialize};

use crate::{mapping::Mapper, row::Row};

pub const VERSION: u32 = 1;
/// Keeps a record well within Kafka's default limit, however its keys are escaped.
const KEY_BYTES: usize = 100_000;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub version: u32,
    /// The names of the primary key's columns.
    pub columns: Vec<String>,
    /// For each row, the text of those columns.
    pub keys: Vec<Vec<String>>,
}

/// The receipts of one batch.
#[derive(Debug, Default)]
pub struct Receipts(Vec<Draft>);

#[derive(Debug)]
struct Draft {
    outbox: String,
    receipt: Receipt,
    bytes: usize,
}

impl Receipts {
    /// A row that cannot be found by its key gets none.
    pub fn add(&mut self, mapper: &Mapper, row: &Row) {
        let text = |&column: &usize| Some(str::from_utf8(row.cell(column)?).ok()?.to_owned());
        let Some(key) = mapper.key.iter().map(text).collect::<Option<Vec<_>>>().filter(|key| !key.is_empty())
        else {
            return;
        };
        let (outbox, columns) = (mapper.outbox.name(), mapper.key.iter().map(|&at| &mapper.columns[at].name));
        let has_room = |draft: &Draft| {
            draft.bytes < KEY_BYTES
                && draft.outbox == outbox
                && draft.receipt.columns.iter().eq(columns.clone())
        };
        let at = self.0.iter().rposition(has_room).unwrap_or_else(|| {
            let receipt = Receipt { version: VERSION, columns: columns.cloned().collect(), keys: Vec::new() };
            self.0.push(Draft { outbox, receipt, bytes: 0 });
            self.0.len() - 1
        });
        self.0[at].bytes += key.iter().map(|text| text.len() + 1).sum::<usize>();
        self.0[at].receipt.keys.push(key);
    }

    /// Each record's key and value.
    pub fn into_records(self) -> impl Iterator<Item = (String, Vec<u8>)> {
        let encode = |receipt| serde_json::to_vec(&receipt).expect("a receipt has only string keys");
        self.0.into_iter().map(move |draft| (draft.outbox, encode(draft.receipt)))
    }
}
