//! A row in PostgreSQL's text format, the same whether it was streamed or scanned.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::Xxh3Default;

use crate::{
    Commit,
    json::{self, Memo, NotJson},
};

/// The OIDs of the built-in types that walpost tells apart.
pub mod types {
    pub const BOOL: u32 = 16;
    pub const BYTEA: u32 = 17;
    pub const INT8: u32 = 20;
    pub const INT2: u32 = 21;
    pub const INT4: u32 = 23;
    pub const TEXT: u32 = 25;
    pub const JSON: u32 = 114;
    pub const TIMESTAMP: u32 = 1114;
    pub const TIMESTAMPTZ: u32 = 1184;
    pub const UUID: u32 = 2950;
    pub const JSONB: u32 = 3802;
    pub const XID8: u32 = 5069;

    pub fn named(name: &[u8]) -> Option<u32> {
        Some(match name {
            b"bool" => BOOL,
            b"bytea" => BYTEA,
            b"int8" => INT8,
            b"int2" => INT2,
            b"int4" => INT4,
            b"text" => TEXT,
            b"json" => JSON,
            b"timestamp" => TIMESTAMP,
            b"timestamptz" => TIMESTAMPTZ,
            b"uuid" => UUID,
            b"jsonb" => JSONB,
            _ => return None,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Column {
    pub name: String,
    /// For a domain, the type that it rests on.
    pub type_oid: u32,
    pub type_modifier: i32,
    /// From the catalog, as it is now; the stream does not carry it.
    pub not_null: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub declared: Option<Arc<Declaration>>,
}

/// What else the catalog says of a column, as it is now.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Declaration {
    /// The type that the stream names, which may be a domain.
    pub type_oid: u32,
    /// For an array, the type of its elements.
    pub element_oid: Option<u32>,
    /// The name of the type, or of the elements' type.
    pub type_name: String,
    /// In their order, if that type is an enum.
    pub labels: Option<Vec<String>>,
    /// As SQL.
    pub default: Option<String>,
}

impl Column {
    pub fn new(name: &str, type_oid: u32) -> Self {
        Self { name: name.into(), type_oid, type_modifier: -1, ..Self::default() }
    }

    /// Adds to a streamed column what only the catalog knows, unless its type has changed since.
    pub fn learn(&mut self, now: &Self) {
        self.not_null = now.not_null;
        self.declared = now.declared.clone().filter(|declared| declared.type_oid == self.type_oid);
        if self.declared.is_some() && self.type_oid != now.type_oid {
            (self.type_oid, self.type_modifier) = (now.type_oid, now.type_modifier);
        }
    }

    pub fn is_time(&self) -> bool {
        matches!(self.type_oid, types::TIMESTAMP | types::TIMESTAMPTZ)
    }

    pub fn is_integer(&self) -> bool {
        matches!(self.type_oid, types::INT2 | types::INT4 | types::INT8)
    }
}

/// Finds a column by its exact name, or else as SQL would find the name unquoted.
pub fn find(columns: &[Column], name: &str) -> Option<usize> {
    let exact = columns.iter().position(|column| column.name == name);
    exact.or_else(|| columns.iter().position(|column| column.name == name.to_ascii_lowercase()))
}

/// Where each cell lies in a buffer; `None` is NULL. It is reused from row to row.
pub type Spans = Vec<Option<(usize, usize)>>;

#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    data: &'a [u8],
    spans: &'a [Option<(usize, usize)>],
    /// `None` for a row that was read from the table.
    pub commit: Option<Commit>,
    memo: Option<&'a Memo>,
}

impl<'a> Row<'a> {
    pub fn new(data: &'a [u8], spans: &'a [Option<(usize, usize)>], commit: Option<Commit>) -> Self {
        Self { data, spans, commit, memo: None }
    }

    pub(crate) fn with_memo(self, memo: &'a mut Memo) -> Self {
        memo.forget();
        Self { memo: Some(memo), ..self }
    }

    /// The JSON text at `path` in `cell`, which is one of this row's.
    pub(crate) fn json_at(
        &self,
        cell: &'a [u8],
        path: &[impl AsRef<str>],
    ) -> Result<Option<&'a [u8]>, NotJson> {
        self.memo.map_or_else(|| json::at(cell, path), |memo| memo.at(cell, path))
    }

    pub fn cell(&self, column: usize) -> Option<&'a [u8]> {
        let (start, end) = (*self.spans.get(column)?)?;
        self.data.get(start..end)
    }

    pub fn text(&self, column: usize) -> Option<String> {
        self.cell(column).map(|cell| String::from_utf8_lossy(cell).into_owned())
    }

    /// A hash of some cells. Dead letters store it, so it is spelt out and not left to `Hash`.
    pub fn digest(&self, columns: impl Iterator<Item = usize>) -> u128 {
        let mut hasher = Xxh3Default::new();
        for cell in columns.map(|at| self.cell(at)) {
            hasher.update(&cell.map_or(u64::MAX, |cell| cell.len() as u64).to_le_bytes());
            hasher.update(cell.unwrap_or_default());
        }
        hasher.digest128()
    }

    /// 64 bits of the SHA-256 of some cells, in hex. Receipts store it, and clean-up computes the same in SQL.
    pub fn sha256<'c>(&self, columns: impl Iterator<Item = &'c usize>) -> String {
        let mut hasher = Sha256::new();
        for cell in columns.map(|&at| self.cell(at)) {
            hasher.update(if cell.is_none() { b"1" } else { b"0" });
            hasher.update(cell.unwrap_or_default());
            // PostgreSQL's text never holds a NUL.
            hasher.update(b"\0");
        }
        const_hex::encode(&hasher.finalize()[..8])
    }

    pub fn width(&self) -> usize {
        self.spans.len()
    }
}

/// A row that owns its bytes.
#[derive(Clone, Debug, Default)]
pub struct OwnedRow {
    data: Vec<u8>,
    spans: Spans,
}

impl OwnedRow {
    pub fn row(&self, commit: Option<Commit>) -> Row<'_> {
        Row::new(&self.data, &self.spans, commit)
    }
}

impl<Cell: AsRef<[u8]>> FromIterator<Option<Cell>> for OwnedRow {
    fn from_iter<Cells: IntoIterator<Item = Option<Cell>>>(cells: Cells) -> Self {
        let mut row = Self::default();
        for cell in cells {
            let start = row.data.len();
            row.spans.push(cell.map(|cell| {
                row.data.extend_from_slice(cell.as_ref());
                (start, row.data.len())
            }));
        }
        row
    }
}

/// A logical message is a row of these columns.
pub mod message {
    use super::{Column, types};

    pub const PREFIX: usize = 0;
    pub const CONTENT: usize = 1;
    /// The JSON object that follows the configured prefix, if one does.
    pub const FIELDS: usize = 2;

    pub fn columns() -> Vec<Column> {
        ["prefix", "content", "fields"].map(|name| Column::new(name, types::TEXT)).into()
    }
}
