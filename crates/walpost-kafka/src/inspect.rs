//! Asks what a client may do, without doing it.

use rdkafka::{
    admin::{AdminOptions, NewTopic, TopicReplication},
    consumer::Consumer,
};
use walpost_core::{Error, Result};

use crate::{
    Cluster, NewTopics,
    blocking::{REQUEST_TIMEOUT, blocking},
    ffi,
};

pub struct Description {
    /// Of the partition that has the fewest.
    pub replicas: usize,
    /// `None` if the broker does not tell.
    pub may_write: Option<bool>,
}

impl Cluster {
    pub async fn describe(&self, topic: &str) -> Result<Description> {
        let (reader, topic) = (self.reader.clone(), topic.to_owned());
        blocking(move || {
            let client = reader.consumer().client();
            let metadata = client
                .fetch_metadata(Some(&topic), REQUEST_TIMEOUT)
                .map_err(|error| client.context().failed(format!("describe topic {topic}"), &error))?;
            let replicas = metadata
                .topics()
                .iter()
                .flat_map(|topic| topic.partitions())
                .map(|partition| partition.replicas().len())
                .min();
            Ok(Description { replicas: replicas.unwrap_or(0), may_write: ffi::may_write(client, &topic) })
        })
        .await
    }

    /// Has the broker judge the creation of a topic, and create nothing.
    pub async fn rehearse_creation(&self, name: &str, settings: &NewTopics) -> Result<()> {
        let replicas = TopicReplication::Fixed(settings.replication_factor.map_or(-1, i32::from));
        let mut topic = NewTopic::new(name, settings.partitions.map_or(-1, i32::from), replicas);
        topic.config = settings.config.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT)).validate_only(true);
        let refusal =
            match self.admin.create_topics(&[topic], &options).await.map(|mut results| results.pop()) {
                Ok(Some(Err((_, code)))) => code.to_string(),
                Ok(_) => return Ok(()),
                Err(error) => error.to_string(),
            };
        Err(Error::config(format!("topic {name} does not exist, and cannot be created: {refusal}"))
            .help("create it in advance, or grant Create on it"))
    }
}
