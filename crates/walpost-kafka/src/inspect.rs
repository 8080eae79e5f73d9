//! Asks what a client may do, without doing it.
#![allow(unsafe_code)]

use std::{ffi::CString, slice};

use rdkafka::{
    admin::{AdminOptions, NewTopic, TopicReplication},
    bindings::*,
    client::Client,
    consumer::Consumer,
};
use walpost_core::{Error, Result};

use crate::{Cluster, Context, NewTopics, blocking, cluster::PATIENCE};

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
                .fetch_metadata(Some(&topic), PATIENCE)
                .map_err(|error| client.context().failed(format!("describe topic {topic}"), &error))?;
            let replicas = metadata
                .topics()
                .iter()
                .flat_map(|topic| topic.partitions())
                .map(|partition| partition.replicas().len())
                .min();
            Ok(Description { replicas: replicas.unwrap_or(0), may_write: may_write(client, &topic) })
        })
        .await
    }

    /// Has the broker judge the creation of a topic, and create nothing.
    pub async fn rehearse_creation(&self, name: &str, settings: &NewTopics) -> Result<()> {
        let replicas = TopicReplication::Fixed(settings.replication_factor.map_or(-1, i32::from));
        let mut topic = NewTopic::new(name, settings.partitions.map_or(-1, i32::from), replicas);
        topic.config = settings.config.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        let options = AdminOptions::new().request_timeout(Some(PATIENCE)).validate_only(true);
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

/// rdkafka has no wrapper for DescribeTopics, which alone tells a client its own rights.
fn may_write(client: &Client<Context>, topic: &str) -> Option<bool> {
    let name = CString::new(topic).ok()?;
    // SAFETY: each object is made here, used while it lives, and destroyed once. The arrays belong
    // to the event, and are read only when librdkafka has returned them with their lengths.
    unsafe {
        let client = client.native_ptr();
        let topics = rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
        let options =
            rd_kafka_AdminOptions_new(client, rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        rd_kafka_error_destroy(rd_kafka_AdminOptions_set_include_authorized_operations(options, 1));
        let queue = rd_kafka_queue_new(client);
        rd_kafka_DescribeTopics(client, topics, options, queue);
        let event = rd_kafka_queue_poll(queue, PATIENCE.as_millis() as i32);

        let mut answer = None;
        let result = rd_kafka_event_DescribeTopics_result(event);
        if !result.is_null() {
            let mut count = 0;
            let described = rd_kafka_DescribeTopics_result_topics(result, &mut count);
            let operations = if count == 1 {
                rd_kafka_TopicDescription_authorized_operations(*described, &mut count)
            } else {
                std::ptr::null()
            };
            if !operations.is_null() {
                answer = Some(
                    slice::from_raw_parts(operations, count)
                        .contains(&rd_kafka_AclOperation_t::RD_KAFKA_ACL_OPERATION_WRITE),
                );
            }
        }
        rd_kafka_event_destroy(event);
        rd_kafka_queue_destroy(queue);
        rd_kafka_AdminOptions_destroy(options);
        rd_kafka_TopicCollection_destroy(topics);
        answer
    }
}
