//! Tests an inbox with the code that it starts with. It changes nothing, and joins no group.

use walpost_core::{Error, Result};
use walpost_kafka::Cluster;
use walpost_postgres::Primary;
use walpost_runtime::Checklist;

use crate::{
    Handler, Inbox,
    consumer::GroupConsumer,
    store::{
        SCHEMA,
        offsets::{self, StoredOffset},
    },
};

impl Inbox {
    pub async fn check(&self, mut handler: impl Handler, list: &mut Checklist) {
        let (group, stored) = (&self.settings.group, self.check_database(&mut handler).await);
        let stored = list
            .require("inbox", stored)
            .inspect(|_| list.ok("inbox", format!("the database is fit for group {group}")));
        let topics = self.check_topics(&stored.unwrap_or_default(), list).await;
        list.require("kafka", topics);
    }

    async fn check_database(&self, handler: &mut impl Handler) -> Result<Vec<StoredOffset>> {
        let (_, mut connection) = Primary::find(&(self.postgres)()?).await?;
        handler.prepare(&mut connection).await?;
        if SCHEMA.check(&mut connection).await? {
            offsets::all(&mut connection, &self.settings.group).await
        } else {
            Ok(Vec::new())
        }
    }

    async fn check_topics(&self, stored: &[StoredOffset], list: &mut Checklist) -> Result<()> {
        let (group, kafka) = (&self.settings.group, (self.kafka)()?);
        let (cluster, consumer) =
            (Cluster::connect(&kafka).await?, GroupConsumer::new(&kafka, &self.settings)?);
        for topic in &self.settings.topics {
            let Some(id) = consumer.topic_id(topic).await? else {
                list.warn(
                    "inbox",
                    Error::config(format!("topic {topic} does not exist")).help("the inbox waits for it"),
                );
                continue;
            };
            let findings = list.findings.len();
            for row in stored.iter().filter(|row| row.topic == *topic) {
                if list.require("inbox", row.require_topic(group, &id)).is_none() {
                    break;
                }
                list.require("inbox", row.require_within(group, cluster.extent(topic, row.partition).await?));
                if row.stopped {
                    let stopped =
                        format!("partition {} of topic {topic} is stopped by a bad record", row.partition);
                    list.require::<()>(
                        "inbox",
                        Err(Error::halt(stopped).detail(offsets::WHERE_THE_REASON_IS)),
                    );
                }
            }
            if list.findings.len() == findings {
                list.ok("inbox", format!("topic {topic} has all that group {group} needs"));
            }
        }
        Ok(())
    }
}
