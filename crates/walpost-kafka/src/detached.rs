//! Gives a client a thread of its own, for what must neither wait for the client's user nor hold
//! it up: handing it fresh tokens, and closing it.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    ops::Deref,
    ptr,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError, Sender},
    },
};

use rdkafka::{
    ClientContext,
    admin::AdminClient,
    bindings::rd_kafka_oauthbearer_set_token,
    client::{Client, OAuthToken},
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    producer::{BaseProducer, Producer, ProducerContext},
};

use crate::token::RENEW_EVERY;

pub struct Detached<T> {
    // Declared first, so that the thread's is the last reference.
    client: Arc<T>,
    _in_use: Sender<()>,
}

impl<T: AnyClient> Detached<T> {
    pub fn new(client: T) -> Self {
        let (client, (in_use, dropped)) = (Arc::new(client), mpsc::channel());
        let kept = client.clone();
        std::thread::spawn(move || {
            let (client, mut handed) = (kept.native(), String::new());
            loop {
                // After a failure the old token serves while it lasts. The next session then says why.
                if let Ok(fresh) = client.context().generate_oauth_token(None)
                    && fresh.token != handed
                {
                    set_token(client, &fresh);
                    handed = fresh.token;
                }
                if dropped.recv_timeout(RENEW_EVERY) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
        });
        Self { client, _in_use: in_use }
    }
}

impl<T> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.client
    }
}

fn set_token(client: &Client<impl ClientContext>, token: &OAuthToken) {
    let text = |text: &str| CString::new(text).expect("tokens are printable");
    let (value, principal) = (text(&token.token), text(&token.principal_name));
    // Its reasons to refuse, another mechanism or a token that is not printable, were ruled out before.
    let mut reason = [0; 256];
    // SAFETY: the client is alive, librdkafka copies the strings, and `reason` is as long as is said.
    unsafe {
        rd_kafka_oauthbearer_set_token(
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
