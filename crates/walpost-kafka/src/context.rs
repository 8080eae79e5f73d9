//! Takes in what a librdkafka client has to say, so that an error can name its cause.

use std::{
    fmt::Display,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use rdkafka::{
    ClientContext,
    config::RDKafkaLogLevel,
    consumer::ConsumerContext,
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use tracing::{debug, trace};
use walpost_core::Error;

#[derive(Default)]
pub struct Context {
    trouble: Mutex<Option<(Option<Code>, String)>>,
    coordinator_failures: AtomicU64,
}

impl Context {
    pub fn new(_kafka: &crate::Kafka) -> Self {
        Self::default()
    }

    /// The error for a call that failed, with what the client knows of the reason.
    pub fn explain(&self, doing: impl Display, code: Option<Code>, cause: impl Display) -> Error {
        if let Some(refusal) = self.refusal() {
            return refusal;
        }
        let message = format!("cannot {doing}: {cause}");
        match (code, self.trouble.lock().expect("no holder panics").clone()) {
            (Some(code), _) if is_denial(code) => Error::transient(message).help(ACL_HELP),
            (_, Some((_, trouble))) => Error::transient(message)
                .detail(trouble)
                .help("check that the brokers run, and their addresses in --kafka"),
            _ => Error::transient(message),
        }
    }

    pub fn failed(&self, doing: impl Display, error: &KafkaError) -> Error {
        match error {
            KafkaError::Transaction(inner) => self.explain(doing, Some(inner.code()), inner),
            _ => self.explain(doing, error.rdkafka_error_code(), error),
        }
    }

    /// The broker has refused who we are, or we it. Trying again will not help.
    pub fn refusal(&self) -> Option<Error> {
        let (code, trouble) = self.trouble.lock().expect("no holder panics").clone()?;
        let help = match code? {
            // A connection that breaks during the exchange has the same code.
            Code::Authentication if !trouble.contains("Local: ") => {
                "check sasl.mechanism and its credentials in properties"
            }
            Code::SSL if trouble.contains("certificate") => {
                "check ssl.ca.location, and the client's certificate, in properties"
            }
            _ => return None,
        };
        Some(Error::config(format!("cannot log in to Kafka: {trouble}")).help(help))
    }

    /// How often the connection to the transaction coordinator has broken.
    pub(crate) fn coordinator_failures(&self) -> u64 {
        self.coordinator_failures.load(Ordering::Relaxed)
    }
}

pub(crate) const ACL_HELP: &str = "grant the ACLs that docs/security.md lists";

pub(crate) fn is_denial(code: Code) -> bool {
    use Code::*;
    matches!(
        code,
        TopicAuthorizationFailed
            | GroupAuthorizationFailed
            | ClusterAuthorizationFailed
            | TransactionalIdAuthorizationFailed
    )
}

impl ClientContext for Context {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        if facility == "FAIL" && message.contains("TxnCoordinator") {
            self.coordinator_failures.fetch_add(1, Ordering::Relaxed);
        }
        if matches!(level, RDKafkaLogLevel::Debug) {
            return trace!(target: "librdkafka", "{facility} {message}");
        }
        debug!(target: "librdkafka", "{facility} {message}");
        // A broker that hangs up, as one that expects TLS does, is logged but raises no error.
        if facility == "FAIL" && self.refusal().is_none() {
            let trouble = message.split_once("]: ").map_or(message, |(_thread, rest)| rest);
            *self.trouble.lock().expect("no holder panics") = Some((None, trouble.to_owned()));
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code();
        if !matches!(code, Some(Code::AllBrokersDown | Code::PartitionEOF)) && self.refusal().is_none() {
            *self.trouble.lock().expect("no holder panics") = Some((code, reason.to_owned()));
        }
    }
}

impl ConsumerContext for Context {}
