//! Turns a row into a record. A [`Mapping`] is parsed once from the config and bound to each layout
//! that its table takes, which gives an [`Encoder`] that looks up no names.

mod cloudevents;
mod expression;
mod filter;
mod headers;
mod template;
mod templates;
pub mod text;

use std::{cell::RefCell, collections::BTreeSet, fmt::Debug};

pub use cloudevents::CloudEvents;
pub(crate) use filter::BoundFilter;
pub use filter::Filter;
pub use headers::{HeaderTemplates, HeadersFrom};
pub use template::Template;
pub use templates::Templates;

use crate::{
    BadEvent, Error, Record, Result, Source, nearest,
    row::{self, Column, Row},
};

pub trait Mapping: Debug + Send + Sync {
    fn bind(&self, layout: Layout) -> Result<Box<dyn Encoder>>;

    /// The parts of a record that cannot be made again from the row alone.
    fn unrepeatable(&self) -> Unrepeatable;
}

pub trait Encoder: Send {
    /// Fills `record`, which comes cleared. If it has a topic already, that stays.
    fn encode(&mut self, row: &Row, record: &mut Record) -> Result<(), BadEvent>;
}

#[derive(Clone, Debug, Default)]
pub struct Unrepeatable {
    pub topic: bool,
    pub key: bool,
    pub value: bool,
    pub headers: Vec<String>,
}

/// The columns that an outbox's rows have, at one point in its history.
#[derive(Clone, Copy, Debug)]
pub struct Layout<'a> {
    pub source: &'a Source,
    pub columns: &'a [Column],
    /// The table may have gained columns since, so a missing one need not be a typo.
    pub(crate) older: bool,
    /// Collects the columns that are looked up.
    pub(crate) used: Option<&'a RefCell<BTreeSet<usize>>>,
}

impl<'a> Layout<'a> {
    pub fn new(source: &'a Source, columns: &'a [Column]) -> Self {
        Self { source, columns, older: false, used: None }
    }

    /// A mapping must find each column that it reads here or with [`Self::column`]: clean-up tells
    /// rows apart by those columns.
    pub fn find(&self, name: &str) -> Option<usize> {
        let at = row::find(self.columns, name)?;
        if let Some(used) = self.used {
            used.borrow_mut().insert(at);
        }
        Some(at)
    }

    /// Finds the column that `needed_by`, a part of the config, names.
    pub fn column(&self, name: &str, needed_by: &str) -> Result<usize> {
        self.find(name).ok_or_else(|| {
            let names = || self.columns.iter().map(|column| column.name.as_str());
            let remedy = match nearest(name, names()) {
                Some(near) => format!("write \"{near}\" for \"{name}\" there"),
                None => "name one of those there".to_owned(),
            };
            Error::config(format!("table {} has no column \"{name}\"", self.source))
                .detail(format!(
                    "{needed_by} needs it; the table has: {}",
                    names().collect::<Vec<_>>().join(", ")
                ))
                .help(format!("{remedy}, in an [[outbox]] section, or let `walpost init` write the config"))
        })
    }
}
