//! What makes an outbox's rows reach the slot, and how to tell that it was broken.
//!
//! PostgreSQL applies a publication as it stood at each WAL record, and DDL is not streamed. So a
//! change that was undone between two looks has still dropped events, and only the OIDs and the
//! `xmin` of the catalog's rows give it away.

use serde::{Deserialize, Serialize};

use crate::{RelayName, checkpoint::Made};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publication {
    pub name: String,
    pub oid: u32,
    /// Changes with each `ALTER PUBLICATION` of the fields below, but not with its list of tables.
    pub xmin: u32,
    pub owner: u32,
    pub insert: bool,
    pub update: bool,
    pub delete: bool,
    pub truncate: bool,
    pub via_root: bool,
}

impl Publication {
    /// Whether it was altered since `earlier` with nothing to show for it, as when `publish` is
    /// narrowed and then put back.
    pub fn altered_and_restored(&self, earlier: &Self) -> bool {
        self.xmin != earlier.xmin && *earlier == Self { xmin: earlier.xmin, ..self.clone() }
    }
}

/// How a table belongs to the publication.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// The root table's OID.
    pub table: u32,
    /// The OIDs of the catalog rows that include it: the publication itself for `FOR ALL TABLES`,
    /// its entry for the schema, or its entry for the table. A new row filter or column list makes
    /// a new entry.
    pub entries: Vec<u32>,
}

impl Membership {
    pub fn unbroken_since(&self, earlier: &Self) -> bool {
        earlier.entries.iter().any(|entry| self.entries.contains(entry))
    }
}

/// A line in the publication's comment which says that a relay keeps a checkpoint. It is all that
/// can tell a first start from a start against the wrong Kafka.
pub struct Mark<'a>(pub &'a RelayName);

impl Mark<'_> {
    const LEAD: &'static str = "walpost relay ";

    /// What the line says that walpost made in PostgreSQL, or `None` without the line.
    pub fn read(&self, comment: &str) -> Option<Made> {
        let made = comment.lines().find_map(|line| line.strip_prefix(&self.start()))?;
        Some(Made {
            slot: made.contains("slot"),
            publication: made.contains("publication"),
            ..Made::default()
        })
    }

    pub fn added_to(&self, comment: &str, made: Made) -> String {
        let made = match (made.publication, made.slot) {
            (true, true) => "; it made this publication and its slot",
            (true, false) => "; it made this publication",
            (false, true) => "; it made its slot",
            (false, false) => "",
        };
        format!("{}\n{}{made}", self.removed_from(comment), self.start()).trim_start().to_owned()
    }

    pub fn removed_from(&self, comment: &str) -> String {
        comment.lines().filter(|line| !line.starts_with(&self.start())).collect::<Vec<_>>().join("\n")
    }

    pub fn has_others(&self, comment: &str) -> bool {
        self.removed_from(comment).lines().any(|line| line.starts_with(Self::LEAD))
    }

    fn start(&self) -> String {
        format!("{}{} keeps a checkpoint in Kafka", Self::LEAD, self.0)
    }
}
