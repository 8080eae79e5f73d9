//! Tests PostgreSQL, the mapping and Kafka in one go, and changes nothing. What would stop a relay is
//! found by the code that a relay starts with.

mod kafka;
mod postgres;

use std::collections::BTreeMap;

use walpost_runtime::Checklist;

use crate::Relay;

/// The topics that sample rows go to, each with the largest of their records.
type Samples = BTreeMap<String, usize>;

impl Relay {
    pub async fn check(&self, list: &mut Checklist) {
        let (server, samples) = postgres::check(self, list).await;
        let cluster = kafka::check(self, &samples, list).await;
        if let Some(server) = server {
            postgres::check_start(self, server, cluster, list).await;
        }
    }
}
