//! What passes from the consumer to the writer.

use std::{
    fmt,
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64},
    },
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;

/// One partition, for as long as it is assigned to this copy.
#[derive(Debug)]
pub(crate) struct Assignment {
    pub topic: String,
    pub partition: i32,
    pub topic_id: String,
    /// What its event ids are stored under.
    pub scope: i64,
    /// The next offset, as last seen in PostgreSQL.
    pub applied: AtomicI64,
    /// The offset after the last entry that the consumer has handed over.
    pub polled: AtomicI64,
    /// Set by the writer, so that the consumer pauses the partition.
    pub stopped: AtomicBool,
    pub revoked: AtomicBool,
}

/// A place in a partition. Without a record it stands for offsets that hold none for us, such as
/// transaction markers. Passing those keeps their expiry from looking like a loss.
pub(crate) struct Entry {
    pub assignment: Arc<Assignment>,
    pub offset: i64,
    pub content: Option<Content>,
}

/// Slices of a buffer that the whole batch shares.
pub(crate) struct Content {
    pub timestamp: Option<i64>,
    pub event_id: Option<Bytes>,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Bytes,
}

/// A record, as a handler gets it.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: i64,
    /// Milliseconds since 1970.
    pub timestamp: Option<i64>,
    pub event_id: Option<&'a [u8]>,
    pub key: Option<&'a [u8]>,
    /// `None` is a tombstone.
    pub value: Option<&'a [u8]>,
    /// A JSON object.
    pub headers: &'a [u8],
    pub(crate) scope: i64,
}

impl Entry {
    pub fn record(&self) -> Option<Record<'_>> {
        self.content.as_ref().map(|content| Record {
            topic: &self.assignment.topic,
            partition: self.assignment.partition,
            offset: self.offset,
            timestamp: content.timestamp,
            event_id: content.event_id.as_deref(),
            key: content.key.as_deref(),
            value: content.value.as_deref(),
            headers: &content.headers,
            scope: self.assignment.scope,
        })
    }
}

impl fmt::Display for Assignment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "partition {} of topic {}", self.partition, self.topic)
    }
}

/// Writes headers as a JSON object. A value that `jsonb` cannot hold as text is `{"base64": ...}`.
pub(crate) fn write_headers<'a>(
    out: &mut Vec<u8>,
    headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
) {
    out.push(b'{');
    for (place, (name, value)) in headers.enumerate() {
        out.extend((place > 0).then_some(b','));
        serde_json::to_writer(&mut *out, &String::from_utf8_lossy(name)).ok();
        out.push(b':');
        match value
            .map(|bytes| str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or(bytes))
            .transpose()
        {
            Ok(text) => serde_json::to_writer(&mut *out, &text).ok(),
            Err(bytes) => write!(out, r#"{{"base64":"{}"}}"#, BASE64_STANDARD.encode(bytes)).ok(),
        };
    }
    out.push(b'}');
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_bytes_make_headers_that_jsonb_takes() {
        let mut out = Vec::new();
        let headers: [(&[u8], Option<&[u8]>); 4] =
            [(b"a\"", Some(b"\n")), (b"\xff", None), (b"nul", Some(b"\0")), (b"raw", Some(b"\xff"))];
        super::write_headers(&mut out, headers.into_iter());
        let expected = r#"{"a\"":"\n","�":null,"nul":{"base64":"AA=="},"raw":{"base64":"/w=="}}"#;
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}
