//! The calls into librdkafka that the rdkafka crate lacks.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString},
    ptr, slice,
};

use rdkafka::{
    ClientContext, bindings as sys, client::Client, error::RDKafkaErrorCode as Code, message::BorrowedMessage,
};

const PATIENCE_MS: i32 = 10_000;

/// A record's headers. The crate's own iterator panics on a name that is not UTF-8.
pub fn headers<'a>(message: &'a BorrowedMessage) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> {
    let mut list = ptr::null_mut();
    // SAFETY: the message is alive. Without headers, `list` stays null.
    unsafe { sys::rd_kafka_message_headers(message.ptr(), &mut list) };
    (0..).map_while(move |at| {
        let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
        // SAFETY: the list and its bytes belong to the message, which outlives 'a.
        unsafe {
            let found = !list.is_null()
                && Code::from(sys::rd_kafka_header_get_all(list, at, &mut name, &mut value, &mut size))
                    == Code::NoError;
            found.then(|| {
                (
                    CStr::from_ptr(name).to_bytes(),
                    (!value.is_null()).then(|| slice::from_raw_parts(value.cast(), size)),
                )
            })
        }
    })
}

/// Asks a broker for a topic's id. It blocks.
pub fn topic_id(client: &Client<impl ClientContext>, topic: &str) -> Result<String, Code> {
    let name = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
    // SAFETY: the request copies the collection. Each object is destroyed once, after its last use.
    unsafe {
        let queue = sys::rd_kafka_queue_new(client.native_ptr());
        let topics = sys::rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
        sys::rd_kafka_DescribeTopics(client.native_ptr(), topics, ptr::null(), queue);
        sys::rd_kafka_TopicCollection_destroy(topics);
        let event = sys::rd_kafka_queue_poll(queue, PATIENCE_MS);
        let id = if event.is_null() { Err(Code::OperationTimedOut) } else { described_id(event) };
        sys::rd_kafka_event_destroy(event);
        sys::rd_kafka_queue_destroy(queue);
        id
    }
}

/// # Safety
/// `event` is a live result of `DescribeTopics`.
unsafe fn described_id(event: *mut sys::rd_kafka_event_t) -> Result<String, Code> {
    let succeeded = |code: Code| if code == Code::NoError { Ok(()) } else { Err(code) };
    // SAFETY: all that is read belongs to the event, and the list is read only if it has an item.
    unsafe {
        succeeded(sys::rd_kafka_event_error(event).into())?;
        let mut count = 0;
        let list = sys::rd_kafka_DescribeTopics_result_topics(event, &mut count);
        let topic = (count > 0).then(|| *list).ok_or(Code::UnknownTopicOrPartition)?;
        succeeded(sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic)).into())?;
        let id = sys::rd_kafka_Uuid_base64str(sys::rd_kafka_TopicDescription_topic_id(topic));
        (!id.is_null()).then(|| CStr::from_ptr(id).to_string_lossy().into_owned()).ok_or(Code::Fail)
    }
}

/// A partition's end as of the last fetch, without asking a broker.
pub fn known_end(client: &Client<impl ClientContext>, topic: &str, partition: i32) -> Option<i64> {
    let (name, mut low, mut high) = (CString::new(topic).ok()?, -1, -1);
    // SAFETY: the client and the name are alive during the call.
    unsafe {
        sys::rd_kafka_get_watermark_offsets(
            client.native_ptr(),
            name.as_ptr(),
            partition,
            &mut low,
            &mut high,
        )
    };
    (high >= 0).then_some(high)
}
