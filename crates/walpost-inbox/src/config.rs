//! The `[[inbox]]` section of the config.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;
use walpost_core::{Error, Result, TableName, check_topic, outbox::OnBadEvent};

use crate::handler::{Function, RecordPart, Table};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const LARGEST_BATCH: usize = 100_000;

/// One section, as it is written.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct InboxConfig {
    pub topics: Vec<String>,
    pub group: String,
    pub table: Option<TableName>,
    pub columns: BTreeMap<String, RecordPart>,
    pub function: Option<TableName>,
    pub participant: Option<TableName>,
    pub id_header: Option<String>,
    #[serde(with = "humantime_serde")]
    pub id_retention: Option<Duration>,
    pub batch: Option<usize>,
    pub on_bad_event: OnBadEvent,
}

/// What is consumed, and how.
#[derive(Clone, Debug)]
pub struct Settings {
    pub topics: Vec<String>,
    pub group: String,
    /// Empty if repeats are kept.
    pub id_header: String,
    pub id_retention: Duration,
    /// The most records in one transaction.
    pub batch: usize,
    pub on_bad_event: OnBadEvent,
}

/// What the records are given to.
#[derive(Clone, Debug)]
pub enum HandlerConfig {
    Table(Table),
    Function(Function),
    /// The function that does a saga's steps. Its handler is `walpost-saga`'s.
    Participant(TableName),
}

impl InboxConfig {
    /// Checks each section, and that no two would take records from each other.
    pub fn parse_all(sections: &[Self]) -> Result<Vec<(Settings, HandlerConfig)>> {
        let mut taken = std::collections::HashSet::new();
        for Self { group, topics, .. } in sections {
            if let Some(topic) = topics.iter().find(|topic| !taken.insert((group, *topic))) {
                return Err(Error::config(format!("group {group:?} has topic {topic} twice"))
                    .help("give each [[inbox]] that needs the topic its own group"));
            }
        }
        let parse = |(section, number): (&Self, usize)| {
            section.parse().map_err(|error| error.context(format!("[[inbox]] number {number}")))
        };
        sections.iter().zip(1..).map(parse).collect()
    }

    fn parse(&self) -> Result<(Settings, HandlerConfig)> {
        let refuse = |what: &str, help: &str| Err(Error::config(what).help(help));
        if self.topics.is_empty() {
            return refuse("it has no topics", r#"add topics = ["payments"]"#);
        }
        self.topics.iter().try_for_each(|topic| check_topic(topic)).map_err(Error::config)?;
        if !(1..=255).contains(&self.group.len()) || self.group.contains(char::is_control) {
            return refuse("it needs a group", r#"add a name of 1 to 255 bytes, such as group = "bank""#);
        }
        // A function's updates of one row slow down as they pile up in a transaction. A participant
        // takes a subtransaction for each command, and past 64 those slow the whole server.
        let (handler, usual_batch) =
            match (self.table.clone(), self.function.clone(), self.participant.clone()) {
                (Some(name), None, None) => {
                    (HandlerConfig::Table(Table { name, columns: self.columns.clone() }), 10_000)
                }
                (None, ..) if !self.columns.is_empty() => {
                    return refuse("columns needs a table", "remove columns");
                }
                (None, Some(name), None) => (HandlerConfig::Function(Function(name)), 500),
                (None, None, Some(name)) => (HandlerConfig::Participant(name), 50),
                _ => {
                    return refuse(
                        "it needs exactly one target",
                        "set one of table, function and participant",
                    );
                }
            };
        // A participant answers a repeated command again, and has its own memory for that.
        let usual_header = if self.participant.is_some() { "" } else { "id" };
        let settings = Settings {
            topics: self.topics.clone(),
            group: self.group.clone(),
            id_header: self.id_header.clone().unwrap_or_else(|| usual_header.into()),
            id_retention: self.id_retention.unwrap_or(7 * DAY),
            batch: self.batch.unwrap_or(usual_batch),
            on_bad_event: self.on_bad_event,
        };
        if !(1..=LARGEST_BATCH).contains(&settings.batch) {
            return refuse("batch is out of range", &format!("use 1 to {LARGEST_BATCH}"));
        }
        if !(Duration::from_secs(1)..=36_500 * DAY).contains(&settings.id_retention) {
            return refuse(
                "id_retention is out of range",
                r#"use 1s to 36500d; id_header = "" keeps repeats"#,
            );
        }
        Ok((settings, handler))
    }
}
