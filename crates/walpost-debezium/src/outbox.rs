//! Gives an outbox the router in place of its templates.

use std::sync::Arc;

use walpost_core::{
    Error, Result,
    outbox::{Outbox, OutboxConfig},
};

use crate::{config::DebeziumConfig, router::Router};

impl DebeziumConfig {
    /// The outbox that `section` describes, making Debezium's records.
    pub fn outbox(&self, section: OutboxConfig) -> Result<Outbox> {
        let templates = [
            ("topic", section.topic.is_some()),
            ("key", section.key.is_some()),
            ("value", section.value.is_some()),
            ("headers", section.headers.is_some()),
            ("headers_from", section.headers_from.is_some()),
            ("partition", section.partition.is_some()),
            ("partition_key", section.partition_key.is_some()),
            ("timestamp", section.timestamp.is_some()),
            ("cloudevents", section.cloudevents.is_some()),
        ];
        if let Some((name, _)) = templates.iter().find(|(_, given)| *given) {
            return Err(Error::config(format!(
                "an [[outbox]] sets {name}, but [debezium] makes the records"
            ))
            .help(format!("remove {name}, or the [debezium] section")));
        }
        Ok(Outbox { mapping: Arc::new(Router::new(self)?), ..Outbox::try_from(section)? })
    }
}
