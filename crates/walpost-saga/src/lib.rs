//! Sagas, on the outbox and the inbox.
//!
//! The `machine` decides each move, with no I/O. The `store` makes a move in one transaction: the
//! saga's row, its log and its command in the `outbox`. The `coordinator` feeds the machine replies
//! from an inbox, and the passing of time. A [`Participant`] is the other end, for services that
//! are on PostgreSQL too.

mod config;
mod coordinator;
mod machine;
mod message;
mod metrics;
pub mod operate;
pub mod outbox;
mod participant;
mod store;

pub use config::{Definition, SagaConfig};
pub use coordinator::Coordinator;
pub use message::SagaId;
pub use participant::Participant;
