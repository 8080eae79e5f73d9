//! Tests PostgreSQL, the mapping and Kafka in one go, and changes nothing. What would stop a relay is
//! found by the code that a relay starts with.

mod kafka;
mod postgres;

use walpost_kafka::{Cluster, checkpoints};
use walpost_runtime::Checklist;

use crate::Relay;

impl Relay {
    pub async fn check(&self, list: &mut Checklist) {
        let cluster = async { Cluster::connect(&(self.kafka)()?).await }.await;
        let stored = match &cluster {
            // If it cannot be read, the rehearsal says so.
            Ok(cluster) => checkpoints::peek(cluster).await.ok().and_then(|latest| latest.stored),
            Err(_) => None,
        };
        let (server, samples) = postgres::check(self, &stored, list).await;
        let cluster = kafka::check(self, cluster, &samples, list).await;
        if let Some((server, cluster)) = server.zip(cluster) {
            postgres::check_start(self, server, cluster, list).await;
        }
    }
}
