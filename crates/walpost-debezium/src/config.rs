//! The `[debezium]` section of the config.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::connect::{Converter, Format, Modes};

/// What is left out is Debezium's default. The converters for keys and values have none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DebeziumConfig {
    pub(crate) topic_prefix: String,
    /// The four `__debezium.context` headers.
    pub(crate) context_headers: bool,
    pub(crate) id: String,
    pub(crate) key: String,
    pub(crate) payload: String,
    pub(crate) timestamp: Option<String>,
    pub(crate) schema_version: Option<String>,
    pub(crate) trace_context: Option<String>,
    pub(crate) route_by: String,
    /// Each is applied to what the one before it gives.
    pub(crate) routes: Vec<Route>,
    pub(crate) additional: Vec<Placement>,
    pub(crate) ignore_missing: bool,
    pub(crate) expand_json: bool,
    pub(crate) tombstone_on_empty: bool,
    pub(crate) drop_headers: Vec<String>,
    pub(crate) key_converter: Option<Converter>,
    pub(crate) value_converter: Option<Converter>,
    pub(crate) header_converter: Converter,
    pub(crate) modes: Modes,
}

impl Default for DebeziumConfig {
    fn default() -> Self {
        Self {
            topic_prefix: String::new(),
            context_headers: true,
            id: "id".into(),
            key: "aggregateid".into(),
            payload: "payload".into(),
            timestamp: None,
            schema_version: None,
            trace_context: None,
            route_by: "aggregatetype".into(),
            routes: vec![Route::default()],
            additional: Vec::new(),
            ignore_missing: false,
            expand_json: false,
            tombstone_on_empty: false,
            drop_headers: Vec::new(),
            key_converter: None,
            value_converter: None,
            header_converter: Converter::of(Format::Simple),
            modes: Modes::default(),
        }
    }
}

/// In Java's syntax.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Route {
    pub regex: String,
    pub replacement: String,
}

impl Default for Route {
    fn default() -> Self {
        Self { regex: "(?<routedByValue>.*)".into(), replacement: "outbox.event.${routedByValue}".into() }
    }
}

/// `column:place` or `column:place:alias`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Placement {
    pub column: String,
    pub place: Place,
    pub alias: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Header,
    Envelope,
    Partition,
}

impl FromStr for Placement {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || {
            format!("{text:?} is not COLUMN:PLACE[:ALIAS], with header, envelope or partition as the place")
        };
        let (column, place, alias) = match *text.split(':').map(str::trim).collect::<Vec<_>>() {
            [column, place] | [column, place, ""] => (column, place, column),
            [column, place, alias] => (column, place, alias),
            _ => return Err(wrong()),
        };
        let place = match place.to_ascii_lowercase().as_str() {
            "header" => Place::Header,
            "envelope" => Place::Envelope,
            "partition" => Place::Partition,
            _ => return Err(wrong()),
        };
        Ok(Self { column: column.into(), place, alias: alias.into() })
    }
}

impl TryFrom<String> for Placement {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Placement> for String {
    fn from(Placement { column, place, alias }: Placement) -> Self {
        let place = format!("{place:?}").to_ascii_lowercase();
        if alias == column { format!("{column}:{place}") } else { format!("{column}:{place}:{alias}") }
    }
}
