//! Where an outbox's events come from.

use std::fmt;

use crate::TableName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Table(TableName),
    /// Transactional `pg_logical_emit_message` calls with this prefix, in which a last `*` matches any ending.
    Messages(String),
}

impl Source {
    /// If it takes the messages with `prefix`, the JSON object that ends that prefix, or nothing.
    pub fn takes_prefix<'a>(&self, prefix: &'a [u8]) -> Option<&'a [u8]> {
        let Self::Messages(wanted) = self else { return None };
        match wanted.strip_suffix('*') {
            Some(lead) => prefix.starts_with(lead.as_bytes()).then_some(&[]),
            None => prefix.strip_prefix(wanted.as_bytes()).filter(|rest| matches!(rest, [] | [b'{', ..])),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Table(table) => table.fmt(f),
            Self::Messages(prefix) => write!(f, "message:{prefix}"),
        }
    }
}
