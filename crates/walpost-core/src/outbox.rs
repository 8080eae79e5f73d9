//! The `[[outbox]]` section of the config: where events come from and what becomes of their rows.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Result, Source, TableName,
    mapping::{CloudEvents, Filter, HeaderTemplates, HeadersFrom, Mapping, Template, Templates},
};

/// One section, as it is written.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OutboxConfig {
    pub table: Option<TableName>,
    pub message_prefix: Option<String>,
    pub topic: Option<Template>,
    pub key: Option<Template>,
    pub value: Option<Template>,
    pub headers: Option<HeaderTemplates>,
    pub headers_from: Option<HeadersFrom>,
    pub partition: Option<Template>,
    pub partition_key: Option<Template>,
    pub partitioner: Partitioner,
    pub timestamp: Option<Template>,
    pub cloudevents: Option<CloudEvents>,
    pub filter: Option<Filter>,
    pub primary_key: Vec<String>,
    pub order_by: Option<String>,
    pub backfill: Option<Backfill>,
    pub pending: Option<String>,
    pub after_delivery: AfterDelivery,
    pub on_bad_event: OnBadEvent,
}

impl OutboxConfig {
    /// What the section leaves out fits Debezium's usual table.
    fn templates(&self) -> Templates {
        let or =
            |given: &Option<Template>, default| given.clone().unwrap_or_else(|| Template::fixed(default));
        let headers =
            || ["id", "type"].map(|name| (name.to_owned(), Template::fixed(&format!("{{{name}}}"))));
        Templates {
            topic: or(&self.topic, "outbox.event.{aggregatetype}"),
            key: or(&self.key, "{aggregateid}"),
            value: or(&self.value, "{payload}"),
            headers: self.headers.clone().unwrap_or_else(|| HeaderTemplates(headers().into())),
            headers_from: self.headers_from.clone(),
            partition: or(&self.partition, ""),
            partition_key: or(&self.partition_key, ""),
            timestamp: or(&self.timestamp, ""),
            cloudevents: self.cloudevents.clone(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Outbox {
    pub source: Source,
    pub mapping: Arc<dyn Mapping>,
    pub filter: Option<Filter>,
    pub partitioner: Partitioner,
    /// Stands in for a primary key that the table lacks.
    pub primary_key: Vec<String>,
    pub order_by: Option<String>,
    pub backfill: Option<Backfill>,
    /// A SQL condition on the rows that a poller has yet to send.
    pub pending: Option<String>,
    pub after_delivery: AfterDelivery,
    pub on_bad_event: OnBadEvent,
}

/// Which of the rows that are there before an outbox starts are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backfill {
    All,
    None,
    Pending,
    /// All, unless the slot is adopted: then its last reader has sent them. It is never stored.
    Initial,
}

/// How a key picks its partition. Changing it moves keys, and so breaks their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Partitioner {
    /// As Java clients do.
    #[default]
    Murmur2,
    /// As librdkafka does by default.
    Crc32,
    /// As Sarama does.
    Fnv1a,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Spelling")]
pub enum AfterDelivery {
    #[default]
    Keep,
    Delete,
    /// Deletes each row so long after its delivery.
    DeleteAfter(Duration),
    /// Sets a flag or a time, or `value` if one is given.
    Mark {
        column: String,
        value: Option<String>,
    },
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = r#"after_delivery is "keep", "delete", { delete_after = "7d" } or { mark = COLUMN }"#
)]
enum Spelling {
    Word(String),
    DeleteAfter {
        #[serde(with = "humantime_serde")]
        delete_after: Duration,
    },
    Mark {
        mark: String,
        value: Option<String>,
    },
}

impl TryFrom<Spelling> for AfterDelivery {
    type Error = String;

    fn try_from(spelling: Spelling) -> Result<Self, String> {
        match spelling {
            Spelling::Word(word) if word == "keep" => Ok(Self::Keep),
            Spelling::Word(word) if word == "delete" => Ok(Self::Delete),
            Spelling::Word(word) => Err(format!("unknown variant `{word}`, expected `keep` or `delete`")),
            Spelling::DeleteAfter { delete_after } => Ok(Self::DeleteAfter(delete_after)),
            Spelling::Mark { mark, value } => Ok(Self::Mark { column: mark, value }),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnBadEvent {
    #[default]
    Stop,
    DeadLetter,
}

impl Outbox {
    pub fn table(&self) -> Option<&TableName> {
        match &self.source {
            Source::Table(table) => Some(table),
            Source::Messages(_) => None,
        }
    }

    pub fn delete_after(&self) -> Option<Duration> {
        match self.after_delivery {
            AfterDelivery::DeleteAfter(age) => Some(age),
            _ => None,
        }
    }

    pub fn lacks_pending(&self) -> Error {
        Error::config(format!("backfill of {} is \"pending\", but nothing says which rows are", self.source))
            .help(
                r#"add a SQL condition to its [[outbox]] section, such as pending = "published_at IS NULL""#,
            )
    }

    /// Changes with the settings that say which rows are events.
    pub fn selection(&self) -> u64 {
        let settings = serde_json::json!([self.filter.as_ref().map(Filter::text), self.pending]);
        xxhash_rust::xxh3::xxh3_64(settings.to_string().as_bytes())
    }

    /// Changes with the settings that make a row's record. It may also change with a release, which
    /// only makes `verify` claim less.
    pub fn mapping_hash(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(format!("{:?}", self.mapping).as_bytes())
    }

    /// The column that clean-up marks.
    pub fn mark(&self) -> Option<&str> {
        match &self.after_delivery {
            AfterDelivery::Mark { column, .. } => Some(column),
            _ => None,
        }
    }

    /// Whether each row is cleaned up as soon as Kafka has it.
    pub fn cleans_at_once(&self) -> bool {
        matches!(self.after_delivery, AfterDelivery::Delete | AfterDelivery::Mark { .. })
    }

    /// What people call it.
    pub fn name(&self) -> String {
        self.source.to_string()
    }
}

impl TryFrom<OutboxConfig> for Outbox {
    type Error = Error;

    fn try_from(config: OutboxConfig) -> Result<Self> {
        let mapping = Arc::new(config.templates());
        let source = match (config.table, config.message_prefix) {
            (Some(table), Some(_)) => {
                return Err(Error::config(format!("outbox {table} has both table and message_prefix"))
                    .help("give each its own [[outbox]] section"));
            }
            (None, Some(prefix)) if config.after_delivery != AfterDelivery::Keep => {
                return Err(Error::config(format!("message_prefix {prefix:?} leaves no rows to clean up"))
                    .help("remove its after_delivery"));
            }
            (None, Some(prefix)) => Source::Messages(prefix),
            (table, None) => Source::Table(table.unwrap_or_else(|| TableName::new("public", "outbox"))),
        };
        Ok(Self {
            source,
            mapping,
            filter: config.filter,
            partitioner: config.partitioner,
            primary_key: config.primary_key,
            order_by: config.order_by,
            backfill: config.backfill,
            pending: config.pending,
            after_delivery: config.after_delivery,
            on_bad_event: config.on_bad_event,
        })
    }
}

/// Refuses an outbox that has no backfill choice, and `rows` that the slot does not hold.
pub fn rows_need_a_choice(name: &str, rows: u64) -> Error {
    Error::config(format!("table {name} already holds {rows} row{}", if rows == 1 { "" } else { "s" }))
        .detail("they are older than the slot, and walpost cannot know whether they were sent")
        .help("choose: --backfill all sends them, --backfill none leaves them, and --backfill pending sends those that match `pending`")
}
