//! Serves a client's event queue from the runtime's thread, as soon as it has events.
//!
//! rdkafka offers only a polling thread for this, which would cost each delivery report a hop
//! between threads.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr};

use rdkafka::{
    ClientContext,
    bindings::{
        rd_kafka_queue_cb_event_enable, rd_kafka_queue_destroy, rd_kafka_queue_get_main,
        rd_kafka_queue_length,
    },
    client::Client,
    types::{RDKafka, RDKafkaQueue},
};
use tokio::sync::Notify;

/// A handle on a client's main queue. It must be dropped before the client.
pub struct Pump {
    queue: *mut RDKafkaQueue,
    /// Boxed, because librdkafka holds its address.
    arrived: Box<Notify>,
}

// SAFETY: librdkafka's queues may be used from any thread.
unsafe impl Send for Pump {}
// SAFETY: as above.
unsafe impl Sync for Pump {}

unsafe extern "C" fn wake(_: *mut RDKafka, arrived: *mut c_void) {
    // SAFETY: this is the pointer from `Pump::new`, and `drop` ends the calls before it frees it.
    unsafe { &*arrived.cast::<Notify>() }.notify_one();
}

impl Pump {
    pub fn new(client: &Client<impl ClientContext>) -> Self {
        let arrived = Box::new(Notify::new());
        // SAFETY: the client is alive, and `arrived` outlives the callback.
        let queue = unsafe {
            let queue = rd_kafka_queue_get_main(client.native_ptr());
            rd_kafka_queue_cb_event_enable(queue, Some(wake), ptr::from_ref(&*arrived).cast_mut().cast());
            queue
        };
        Self { queue, arrived }
    }

    pub fn has_events(&self) -> bool {
        // SAFETY: the handle is valid until `drop`.
        unsafe { rd_kafka_queue_length(self.queue) > 0 }
    }

    /// It may be cancelled.
    pub async fn events(&self) {
        while !self.has_events() {
            self.arrived.notified().await;
        }
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        // SAFETY: librdkafka calls `wake` under the queue's lock, which the first call takes too.
        unsafe {
            rd_kafka_queue_cb_event_enable(self.queue, None, ptr::null_mut());
            rd_kafka_queue_destroy(self.queue);
        }
    }
}
