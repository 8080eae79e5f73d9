//! Where the router's fields come from: a table's columns, or the members of a logical message.

use std::ops::Range;

use walpost_core::{
    BadEvent, Error, Result, json,
    mapping::Layout,
    row::{Row, message, types},
};

use crate::connect::{Cell, Modes, Schema};

/// A field that the config names.
#[derive(Clone, Debug)]
pub struct Wanted {
    pub name: String,
    /// The config's key, for errors.
    pub by: &'static str,
    pub required: bool,
}

/// Each list in it runs parallel to the wanted fields, with `None` for one that is missing.
pub enum Fields {
    Columns(Vec<Option<(usize, Schema)>>),
    Members(Box<Members>),
}

pub struct Members {
    found: Vec<Option<Member>>,
    texts: Vec<u8>,
    string: Schema,
    null: Schema,
}

#[derive(Clone)]
enum Member {
    Null,
    String(Range<usize>),
    Json(Range<usize>),
}

impl Fields {
    pub fn columns(wanted: &[Wanted], layout: Layout, modes: Modes) -> Result<Self> {
        let bind = |Wanted { name, by, required }: &Wanted| {
            if !required && layout.columns.iter().all(|column| column.name != *name) {
                return Ok(None);
            }
            let remedy = format!("name one of those in {by}, under [debezium]");
            let at = layout.column(name, &format!("[debezium] {by}")).map_err(|error| error.help(&remedy))?;
            let column = &layout.columns[at];
            let schema = Schema::of(column, modes).ok_or_else(|| {
                let kind = column.declared.as_ref().map_or("", |declared| &declared.type_name);
                Error::config(format!("column {name:?} of {} has the type {kind}", layout.source))
                    .detail("walpost does not have Debezium's encoding for that type")
                    .help(format!("name a column of another type in {by}, under [debezium]"))
            })?;
            Ok(Some((at, schema)))
        };
        wanted.iter().map(bind).collect::<Result<_>>().map(Self::Columns)
    }

    pub fn members() -> Self {
        let (string, null) = (Schema::plain(types::TEXT, false), Schema::plain(types::BYTEA, false));
        Self::Members(Members { found: Vec::new(), texts: Vec::new(), string, null }.into())
    }

    /// Must precede [`Self::get`] for each row.
    pub fn load(&mut self, wanted: &[Wanted], row: &Row) -> Result<(), BadEvent> {
        let Self::Members(members) = self else { return Ok(()) };
        let Members { found, texts, .. } = &mut **members;
        found.clear();
        found.resize(wanted.len(), None);
        texts.clear();
        texts.shrink_to(1 << 20);
        let mut whole = Ok(());
        let each = |name: &str, value: &str| {
            for (slot, _) in found.iter_mut().zip(wanted).filter(|(_, wanted)| wanted.name == name) {
                let start = texts.len();
                match json::unquoted(value.as_bytes()) {
                    Ok(text) => texts.extend_from_slice(text.as_deref().unwrap_or_default()),
                    Err(broken) => whole = Err(broken),
                }
                *slot = Some(match value.as_bytes() {
                    b"null" => Member::Null,
                    [b'"', ..] => Member::String(start..texts.len()),
                    _ => Member::Json(start..texts.len()),
                });
            }
        };
        let read = json::members(row.cell(message::CONTENT).unwrap_or_default(), each);
        read.and(whole).map_err(|_| BadEvent::new("its content is not a JSON object"))?;
        match wanted.iter().zip(found).find(|(wanted, found)| wanted.required && found.is_none()) {
            Some((Wanted { name, by, .. }, _)) => {
                Err(BadEvent(format!("its content has no member {name:?}, which [debezium] {by} needs")))
            }
            None => Ok(()),
        }
    }

    pub fn get<'a>(&'a self, wanted: &'a [Wanted], at: usize, row: &Row<'a>) -> Option<Cell<'a>> {
        Some(match self {
            Self::Columns(columns) => {
                let (column, schema) = columns[at].as_ref()?;
                Cell { schema, text: row.cell(*column), expand: None }
            }
            Self::Members(members) => {
                let string = |span: &Range<usize>, expand| Cell {
                    schema: &members.string,
                    text: Some(&members.texts[span.clone()]),
                    expand,
                };
                match members.found[at].as_ref()? {
                    Member::Null => Cell { schema: &members.null, text: None, expand: None },
                    Member::String(span) => string(span, None),
                    Member::Json(span) => string(span, Some(wanted[at].name.as_str())),
                }
            }
        })
    }
}
