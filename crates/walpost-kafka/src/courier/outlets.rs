//! Hands records to librdkafka by their topic's handle. rdkafka sends only by name, which librdkafka
//! looks up in a list: with a thousand topics that costs more than all else.
#![allow(unsafe_code)]

use std::{ffi::CString, ptr};

use foldhash::HashMap;
use rdkafka::{
    ClientContext,
    bindings::{self as native, rd_kafka_vtype_t::*},
    client::Client,
    error::KafkaError,
    types::{RDKafka, RDKafkaRespErr, RDKafkaTopic},
};
use walpost_core::Record;

/// A client's topics. It must be dropped before the client.
pub struct Outlets {
    client: *mut RDKafka,
    topics: HashMap<String, *mut RDKafkaTopic>,
}

// SAFETY: librdkafka's handles may be used from any thread.
unsafe impl Send for Outlets {}
// SAFETY: as above.
unsafe impl Sync for Outlets {}

impl Outlets {
    pub fn new(client: &Client<impl ClientContext>) -> Self {
        Self { client: client.native_ptr(), topics: HashMap::default() }
    }

    /// `tag` comes back with the record's report.
    pub fn send(&mut self, record: &Record, partition: i32, tag: usize) -> Result<(), KafkaError> {
        let topic = self.topic(&record.topic)?;
        let raw =
            |bytes: Option<&[u8]>| bytes.map_or((ptr::null(), 0), |bytes| (bytes.as_ptr(), bytes.len()));
        let ((key, key_length), (value, value_length)) = (raw(record.key.get()), raw(record.value.get()));
        // SAFETY: the handles are alive, each argument has the type that its label asks for, and all
        // bytes are copied. The headers belong to the record if it is taken, and to us if not.
        unsafe {
            let headers = native::rd_kafka_headers_new(record.headers.iter().len());
            for (name, value) in record.headers.iter() {
                let (value, length) = raw(value);
                native::rd_kafka_header_add(
                    headers,
                    name.as_ptr().cast(),
                    name.len() as isize,
                    value.cast(),
                    length as isize,
                );
            }
            #[rustfmt::skip]
            let outcome = native::rd_kafka_producev(
                self.client,
                RD_KAFKA_VTYPE_RKT, topic,
                RD_KAFKA_VTYPE_PARTITION, partition,
                RD_KAFKA_VTYPE_MSGFLAGS, native::RD_KAFKA_MSG_F_COPY,
                RD_KAFKA_VTYPE_KEY, key, key_length,
                RD_KAFKA_VTYPE_VALUE, value, value_length,
                RD_KAFKA_VTYPE_HEADERS, headers,
                RD_KAFKA_VTYPE_TIMESTAMP, record.timestamp.unwrap_or(0),
                RD_KAFKA_VTYPE_OPAQUE, ptr::without_provenance::<u8>(tag),
                RD_KAFKA_VTYPE_END,
            );
            if outcome != RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR {
                native::rd_kafka_headers_destroy(headers);
                return Err(KafkaError::MessageProduction(outcome.into()));
            }
        }
        Ok(())
    }

    fn topic(&mut self, name: &str) -> Result<*mut RDKafkaTopic, KafkaError> {
        if let Some(topic) = self.topics.get(name) {
            return Ok(*topic);
        }
        let text = CString::new(name)?;
        // SAFETY: the client is alive, and librdkafka copies the name.
        let topic = unsafe { native::rd_kafka_topic_new(self.client, text.as_ptr(), ptr::null_mut()) };
        if topic.is_null() {
            // SAFETY: it reads a variable of this thread.
            return Err(KafkaError::MessageProduction(unsafe { native::rd_kafka_last_error() }.into()));
        }
        self.topics.insert(name.to_owned(), topic);
        Ok(topic)
    }
}

impl Drop for Outlets {
    fn drop(&mut self) {
        // SAFETY: each handle is ours, and the records that are still queued hold their own.
        self.topics.values().for_each(|topic| unsafe { native::rd_kafka_topic_destroy(*topic) });
    }
}
