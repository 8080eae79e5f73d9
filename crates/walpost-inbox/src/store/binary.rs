//! PostgreSQL's binary formats for arrays and for COPY, in which any bytes pass unescaped.

use bytes::BufMut;
use walpost_core::Result;
use walpost_postgres::Connection;

/// 2000-01-01, from which PostgreSQL counts time, in milliseconds since 1970.
const EPOCH_MS: i64 = 946_684_800_000;

/// An array of one dimension, as a parameter.
pub struct Array(Vec<u8>);

impl Array {
    pub fn of(element_type: u32, items: impl IntoIterator<Item = Option<impl AsRef<[u8]>>>) -> Self {
        let mut out: Vec<u8> = [1, 1, element_type, 0, 1].into_iter().flat_map(u32::to_be_bytes).collect();
        let count =
            items.into_iter().map(|item| put(&mut out, &[], item.as_ref().map(AsRef::as_ref))).count();
        out[12..16].copy_from_slice(&(count as u32).to_be_bytes());
        Self(out)
    }

    pub fn parameter(&self) -> Option<&[u8]> {
        Some(&self.0)
    }
}

/// The data of one `COPY`.
pub struct CopyBuffer(Vec<u8>);

impl CopyBuffer {
    pub fn with_capacity(bytes: usize) -> Self {
        let mut out = Vec::with_capacity(bytes);
        out.put_slice(b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0");
        Self(out)
    }

    pub fn begin_row(&mut self, cells: usize) {
        self.0.put_u16(cells as u16);
    }

    pub fn cell(&mut self, value: Option<&[u8]>) {
        put(&mut self.0, &[], value);
    }

    pub fn jsonb(&mut self, text: Option<&[u8]>) {
        put(&mut self.0, &[1], text);
    }

    pub fn time(&mut self, milliseconds: Option<i64>) {
        let time = milliseconds.map(|ms| ms.saturating_sub(EPOCH_MS).saturating_mul(1000).to_be_bytes());
        self.cell(time.as_ref().map(|time| &time[..]));
    }

    /// `target` is a table with its columns, as SQL.
    pub async fn copy_into(mut self, connection: &mut Connection, target: &str) -> Result<()> {
        self.0.put_i16(-1);
        connection.copy_in(&format!("COPY {target} FROM STDIN (FORMAT binary)"), &self.0).await
    }
}

fn put(out: &mut Vec<u8>, prefix: &[u8], value: Option<&[u8]>) {
    let Some(value) = value else { return out.put_i32(-1) };
    out.put_u32((prefix.len() + value.len()) as u32);
    out.put_slice(prefix);
    out.put_slice(value);
}
