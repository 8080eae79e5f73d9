//! The keys and hashes of delivered rows, in groups of one statement's size.

use std::ops::Range;

use walpost_core::{
    Mapper,
    formats::receipt::{RECEIPT_BYTES, Receipt, VERSION},
    row::Row,
};

/// Keeps each transaction, and so each row lock, short.
const ROWS_PER_STATEMENT: usize = 5_000;

#[derive(Debug, Default)]
pub struct DeliveredRows(pub(super) Vec<Group>);

#[derive(Debug)]
pub(super) struct Group {
    /// The names of the key's columns.
    pub key: Vec<String>,
    /// The names of the other hashed columns. `None` for a version 1 receipt, which has no hashes.
    pub hashed: Option<Vec<String>>,
    /// Each row's key cells and then its hash, and where each of those ends.
    cells: Vec<u8>,
    ends: Vec<usize>,
}

impl DeliveredRows {
    /// Ignores a row that cannot be found by a key, as one from before its table had that.
    pub fn push(&mut self, mapper: &Mapper, row: &Row) {
        let key = || mapper.key.iter().map(|&at| row.cell(at));
        if !mapper.key.is_empty() && key().all(|cell| cell.is_some()) {
            let group = self.group_for(mapper.names(&mapper.key), Some(mapper.names(&mapper.hashed)));
            group.push(key().flatten().chain([mapper.row_hash(row).as_bytes()]));
        }
    }

    pub fn push_receipt(&mut self, receipt: &Receipt) {
        let is_whole = |key: &[String]| !key.is_empty() && key.len() == receipt.columns.len();
        for (at, key) in receipt.keys.iter().enumerate().filter(|(_, key)| is_whole(key)) {
            let group =
                self.group_for(receipt.columns.iter(), receipt.has_hashes().then(|| receipt.hashed.iter()));
            group.push(key.iter().chain(receipt.hashes.get(at)).map(String::as_bytes));
        }
    }

    pub fn append(&mut self, other: Self) {
        for group in &other.0 {
            self.push_part(group, 0..group.len());
        }
    }

    pub(super) fn push_part(&mut self, group: &Group, rows: Range<usize>) {
        for row in rows {
            self.group_for(group.key.iter(), group.hashed.as_ref().map(|hashed| hashed.iter()))
                .push(group.row(row));
        }
    }

    pub fn rows(&self) -> usize {
        self.0.iter().map(Group::len).sum()
    }

    /// The receipts by which these rows of `table` are tried again.
    pub fn receipts(&self, table: u32, aged: bool) -> Vec<Receipt> {
        let mut receipts = Vec::new();
        for group in &self.0 {
            let mut rows = (0..group.len()).peekable();
            while rows.peek().is_some() {
                let (mut keys, mut hashes, mut bytes) = (Vec::new(), Vec::new(), 0);
                while let Some(row) = rows.next_if(|_| bytes < RECEIPT_BYTES) {
                    let mut key: Vec<_> =
                        group.row(row).map(|cell| String::from_utf8_lossy(cell).into_owned()).collect();
                    bytes += key.iter().map(|text| text.len() + 1).sum::<usize>();
                    hashes.extend(key.drain(group.key.len()..));
                    keys.push(key);
                }
                let version = if group.hashed.is_some() { VERSION } else { 1 };
                let (columns, hashed) = (group.key.clone(), group.hashed.clone().unwrap_or_default());
                receipts.push(Receipt { version, columns, keys, hashed, hashes, table: Some(table), aged });
            }
        }
        receipts
    }

    /// The last group, or a new one if that is full or has other columns.
    fn group_for<'a, Names: Iterator<Item = &'a String> + Clone>(
        &mut self,
        key: Names,
        hashed: Option<Names>,
    ) -> &mut Group {
        let has_room = |group: &Group| {
            let has_same_hash = match (&group.hashed, hashed.clone()) {
                (Some(ours), Some(theirs)) => theirs.eq(ours),
                (ours, theirs) => ours.is_none() && theirs.is_none(),
            };
            group.len() < ROWS_PER_STATEMENT && key.clone().eq(&group.key) && has_same_hash
        };
        if !self.0.last().is_some_and(has_room) {
            let (key, hashed) = (key.cloned().collect(), hashed.map(|names| names.cloned().collect()));
            self.0.push(Group { key, hashed, cells: Vec::new(), ends: Vec::new() });
        }
        self.0.last_mut().expect("there is one by now")
    }
}

impl Group {
    pub fn len(&self) -> usize {
        self.ends.len() / self.width()
    }

    /// A statement's parameters: an array literal for each key column, and then one for the hashes.
    pub fn arrays(&self, rows: Range<usize>) -> Vec<Vec<u8>> {
        let array = |column: usize| {
            let mut array = b"{".to_vec();
            for row in rows.clone() {
                array.push(b'"');
                for &byte in self.cell(row * self.width() + column) {
                    if matches!(byte, b'"' | b'\\') {
                        array.push(b'\\');
                    }
                    array.push(byte);
                }
                array.extend_from_slice(b"\",");
            }
            array.pop_if(|last| *last == b',');
            array.push(b'}');
            array
        };
        (0..self.width()).map(array).collect()
    }

    /// Names a row for people, as in `id=7`.
    pub fn describe(&self, row: usize) -> String {
        walpost_core::describe_key(self.key.iter().zip(self.row(row)))
    }

    fn width(&self) -> usize {
        self.key.len() + usize::from(self.hashed.is_some())
    }

    fn push<'a>(&mut self, cells: impl Iterator<Item = &'a [u8]>) {
        for cell in cells {
            self.cells.extend_from_slice(cell);
            self.ends.push(self.cells.len());
        }
    }

    fn row(&self, row: usize) -> impl Iterator<Item = &[u8]> {
        (row * self.width()..(row + 1) * self.width()).map(|at| self.cell(at))
    }

    fn cell(&self, at: usize) -> &[u8] {
        let start = at.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.cells[start..self.ends[at]]
    }
}
