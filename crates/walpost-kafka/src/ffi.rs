//! All of walpost's `unsafe`: thin, safe wrappers for the calls into librdkafka that the rdkafka
//! crate lacks.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_void},
    ptr, slice,
    sync::Arc,
};

use foldhash::HashMap;
use rdkafka::{
    ClientContext,
    admin::AdminClient,
    bindings::{self as sys, rd_kafka_vtype_t::*},
    client::{Client, OAuthToken},
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::BorrowedMessage,
    producer::{BaseProducer, Producer, ProducerContext},
    types::{RDKafka, RDKafkaQueue, RDKafkaRespErr, RDKafkaTopic},
};
use tokio::sync::Notify;
use walpost_core::{Record, outbox::Partitioner};

use crate::blocking::REQUEST_TIMEOUT;

/// What rdkafka's kinds of client have in common.
pub trait AnyClient: Send + Sync + 'static {
    fn native(&self) -> &Client<impl ClientContext>;
}

impl<C: ClientContext + 'static> AnyClient for AdminClient<C> {
    fn native(&self) -> &Client<impl ClientContext> {
        self.inner()
    }
}

impl<C: ConsumerContext + 'static> AnyClient for BaseConsumer<C> {
    fn native(&self) -> &Client<impl ClientContext> {
        self.client()
    }
}

impl<C: ProducerContext + 'static> AnyClient for BaseProducer<C> {
    fn native(&self) -> &Client<impl ClientContext> {
        self.client()
    }
}

/// Hands records to a producer by their topic's handle. rdkafka sends only by name, which librdkafka
/// looks up in a list: with a thousand topics that costs more than all else.
pub(crate) struct TopicHandles {
    client: *mut RDKafka,
    topics: HashMap<String, *mut RDKafkaTopic>,
    _keeps_client_alive: Arc<dyn Send + Sync>,
}

// SAFETY: librdkafka's handles may be used from any thread.
unsafe impl Send for TopicHandles {}
// SAFETY: as above.
unsafe impl Sync for TopicHandles {}

impl TopicHandles {
    /// The producer's `DeliveryOpaque` must be `usize`.
    pub fn new(producer: Arc<impl AnyClient>) -> Self {
        let client = producer.native().native_ptr();
        Self { client, topics: HashMap::default(), _keeps_client_alive: producer }
    }

    /// `tag` comes back with the record's report.
    pub fn send(&mut self, record: &Record, partition: i32, tag: usize) -> Result<(), KafkaError> {
        let topic = self.topic(&record.topic)?;
        let (key, key_length) = raw_parts(record.key.get());
        let (value, value_length) = raw_parts(record.value.get());
        // SAFETY: the handles are alive, each argument has the type that its label asks for, and all
        // bytes are copied. The headers belong to the record if it is taken, and to us if not.
        unsafe {
            let headers = sys::rd_kafka_headers_new(record.headers.iter().len());
            for (name, value) in record.headers.iter() {
                let (value, length) = raw_parts(value);
                sys::rd_kafka_header_add(
                    headers,
                    name.as_ptr().cast(),
                    name.len() as isize,
                    value.cast(),
                    length as isize,
                );
            }
            #[rustfmt::skip]
            let outcome = sys::rd_kafka_producev(
                self.client,
                RD_KAFKA_VTYPE_RKT, topic,
                RD_KAFKA_VTYPE_PARTITION, partition,
                RD_KAFKA_VTYPE_MSGFLAGS, sys::RD_KAFKA_MSG_F_COPY,
                RD_KAFKA_VTYPE_KEY, key, key_length,
                RD_KAFKA_VTYPE_VALUE, value, value_length,
                RD_KAFKA_VTYPE_HEADERS, headers,
                RD_KAFKA_VTYPE_TIMESTAMP, record.timestamp.unwrap_or(0),
                RD_KAFKA_VTYPE_OPAQUE, ptr::without_provenance::<u8>(tag),
                RD_KAFKA_VTYPE_END,
            );
            if outcome != RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR {
                sys::rd_kafka_headers_destroy(headers);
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
        let topic = unsafe { sys::rd_kafka_topic_new(self.client, text.as_ptr(), ptr::null_mut()) };
        if topic.is_null() {
            // SAFETY: it reads a variable of this thread.
            return Err(KafkaError::MessageProduction(unsafe { sys::rd_kafka_last_error() }.into()));
        }
        self.topics.insert(name.to_owned(), topic);
        Ok(topic)
    }
}

impl Drop for TopicHandles {
    fn drop(&mut self) {
        for topic in self.topics.values() {
            // SAFETY: each handle is ours, and the records that are still queued hold their own.
            unsafe { sys::rd_kafka_topic_destroy(*topic) };
        }
    }
}

fn raw_parts(bytes: Option<&[u8]>) -> (*const u8, usize) {
    bytes.map_or((ptr::null(), 0), |bytes| (bytes.as_ptr(), bytes.len()))
}

/// A client's main queue, which wakes the runtime's thread as soon as it has events. rdkafka offers
/// only a polling thread for this, which would cost each delivery report a hop between threads.
pub(crate) struct EventQueue {
    queue: *mut RDKafkaQueue,
    /// On the heap, because librdkafka holds its address.
    arrived: Arc<Notify>,
    _keeps_client_alive: Arc<dyn Send + Sync>,
}

// SAFETY: librdkafka's queues may be used from any thread.
unsafe impl Send for EventQueue {}
// SAFETY: as above.
unsafe impl Sync for EventQueue {}

unsafe extern "C" fn wake(_: *mut RDKafka, arrived: *mut c_void) {
    // SAFETY: this is the pointer from `EventQueue::new`, and `drop` ends the calls before it frees it.
    unsafe { &*arrived.cast::<Notify>() }.notify_one();
}

impl EventQueue {
    pub fn new(client: Arc<impl AnyClient>) -> Self {
        let arrived = Arc::new(Notify::new());
        // SAFETY: the client is alive, and `arrived` outlives the callback.
        let queue = unsafe {
            let queue = sys::rd_kafka_queue_get_main(client.native().native_ptr());
            sys::rd_kafka_queue_cb_event_enable(queue, Some(wake), Arc::as_ptr(&arrived).cast_mut().cast());
            queue
        };
        Self { queue, arrived, _keeps_client_alive: client }
    }

    pub fn has_events(&self) -> bool {
        // SAFETY: the handle is valid until `drop`.
        unsafe { sys::rd_kafka_queue_length(self.queue) > 0 }
    }

    /// Waits until it has events. It may be cancelled.
    pub async fn ready(&self) {
        while !self.has_events() {
            self.arrived.notified().await;
        }
    }
}

impl Drop for EventQueue {
    fn drop(&mut self) {
        // SAFETY: librdkafka calls `wake` under the queue's lock, which the first call takes too.
        unsafe {
            sys::rd_kafka_queue_cb_event_enable(self.queue, None, ptr::null_mut());
            sys::rd_kafka_queue_destroy(self.queue);
        }
    }
}

pub(crate) fn partition_for_key(key: &[u8], partitioner: Partitioner, partitions: i32) -> i32 {
    let hash = match partitioner {
        Partitioner::Murmur2 => sys::rd_kafka_msg_partitioner_murmur2,
        Partitioner::Crc32 => sys::rd_kafka_msg_partitioner_consistent,
        Partitioner::Fnv1a => sys::rd_kafka_msg_partitioner_fnv1a,
    };
    let count = partitions.max(1);
    // SAFETY: these three read only the key and the count, which is above zero.
    unsafe { hash(ptr::null(), key.as_ptr().cast(), key.len(), count, ptr::null_mut(), ptr::null_mut()) }
}

pub(crate) fn set_token(client: &Client<impl ClientContext>, token: &OAuthToken) {
    let value = CString::new(token.token.as_str()).expect("tokens are printable");
    let principal = CString::new(token.principal_name.as_str()).expect("the principal is printable");
    // Its reasons to refuse, another mechanism or a token that is not printable, were ruled out before.
    let mut reason = [0; 256];
    // SAFETY: the client is alive, librdkafka copies the strings, and `reason` is as long as is said.
    unsafe {
        sys::rd_kafka_oauthbearer_set_token(
            client.native_ptr(),
            value.as_ptr(),
            token.lifetime_ms,
            principal.as_ptr(),
            ptr::null_mut(),
            0,
            reason.as_mut_ptr(),
            reason.len(),
        );
    }
}

/// A record's headers. rdkafka's own iterator panics on a name that is not UTF-8.
pub fn headers<'a>(message: &'a BorrowedMessage) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> {
    let mut list = ptr::null_mut();
    // SAFETY: the message is alive. Without headers, `list` stays null.
    unsafe { sys::rd_kafka_message_headers(message.ptr(), &mut list) };
    (0..).map_while(move |index| {
        if list.is_null() {
            return None;
        }
        let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
        // SAFETY: the list and its bytes belong to the message, which outlives 'a.
        unsafe {
            succeeded(sys::rd_kafka_header_get_all(list, index, &mut name, &mut value, &mut size)).ok()?;
            let value = (!value.is_null()).then(|| slice::from_raw_parts(value.cast(), size));
            Some((CStr::from_ptr(name).to_bytes(), value))
        }
    })
}

/// A partition's end as of the last fetch, without asking a broker.
pub fn cached_high_watermark(
    client: &Client<impl ClientContext>,
    topic: &str,
    partition: i32,
) -> Option<i64> {
    let name = CString::new(topic).ok()?;
    let (mut low, mut high) = (-1, -1);
    // SAFETY: the client and the name are alive during the call.
    unsafe {
        sys::rd_kafka_get_watermark_offsets(
            client.native_ptr(),
            name.as_ptr(),
            partition,
            &mut low,
            &mut high,
        );
    }
    (high >= 0).then_some(high)
}

/// Asks a broker for a topic's id. It blocks.
pub fn topic_id(client: &Client<impl ClientContext>, topic: &str) -> Result<String, Code> {
    describe_topic(client, topic, false)?.id.ok_or(Code::Fail)
}

/// Asks a broker whether this client may write to a topic; `None` if it does not tell. It blocks.
pub(crate) fn may_write(client: &Client<impl ClientContext>, topic: &str) -> Option<bool> {
    describe_topic(client, topic, true).ok()?.may_write
}

struct TopicDescription {
    id: Option<String>,
    may_write: Option<bool>,
}

/// DescribeTopics, which alone tells a topic's id and a client's own rights.
fn describe_topic(
    client: &Client<impl ClientContext>,
    topic: &str,
    with_rights: bool,
) -> Result<TopicDescription, Code> {
    let name = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
    let client = client.native_ptr();
    // SAFETY: each object is made here, and destroyed once, after its last use.
    unsafe {
        let topics = sys::rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
        let options = sys::rd_kafka_AdminOptions_new(
            client,
            sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS,
        );
        let error = sys::rd_kafka_AdminOptions_set_include_authorized_operations(options, with_rights.into());
        sys::rd_kafka_error_destroy(error);
        let queue = sys::rd_kafka_queue_new(client);
        sys::rd_kafka_DescribeTopics(client, topics, options, queue);
        let event = sys::rd_kafka_queue_poll(queue, REQUEST_TIMEOUT.as_millis() as i32);
        let description = if event.is_null() { Err(Code::OperationTimedOut) } else { description_in(event) };
        sys::rd_kafka_event_destroy(event);
        sys::rd_kafka_queue_destroy(queue);
        sys::rd_kafka_AdminOptions_destroy(options);
        sys::rd_kafka_TopicCollection_destroy(topics);
        description
    }
}

/// # Safety
/// `event` is a live result of DescribeTopics.
unsafe fn description_in(event: *mut sys::rd_kafka_event_t) -> Result<TopicDescription, Code> {
    // SAFETY: all that is read belongs to the event, and an array is read only within the length
    // that librdkafka has returned with it.
    unsafe {
        succeeded(sys::rd_kafka_event_error(event))?;
        let mut count = 0;
        let topics = sys::rd_kafka_DescribeTopics_result_topics(event, &mut count);
        if count == 0 {
            return Err(Code::UnknownTopicOrPartition);
        }
        let topic = *topics;
        succeeded(sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic)))?;
        let id = sys::rd_kafka_Uuid_base64str(sys::rd_kafka_TopicDescription_topic_id(topic));
        let rights = sys::rd_kafka_TopicDescription_authorized_operations(topic, &mut count);
        let write = sys::rd_kafka_AclOperation_t::RD_KAFKA_ACL_OPERATION_WRITE;
        Ok(TopicDescription {
            id: (!id.is_null()).then(|| CStr::from_ptr(id).to_string_lossy().into_owned()),
            may_write: (!rights.is_null()).then(|| slice::from_raw_parts(rights, count).contains(&write)),
        })
    }
}

fn succeeded(outcome: RDKafkaRespErr) -> Result<(), Code> {
    match Code::from(outcome) {
        Code::NoError => Ok(()),
        code => Err(code),
    }
}

/// Ends the process without the C libraries' exit handlers. OpenSSL's would free what librdkafka's
/// threads still use, and those can take long to end when a broker is down. It flushes nothing.
pub fn exit_without_handlers(code: i32) -> ! {
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(code) }
}
