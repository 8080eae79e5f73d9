//! Stands in for Debezium's PostgreSQL connector with its outbox event router. [`import`] turns a
//! connector's config into walpost's, whose `[debezium]` section gives each outbox the `router` in
//! place of its templates. The router picks a row's parts, and `connect` makes of them the bytes
//! that Kafka Connect would. Nothing here does I/O.

mod config;
mod connect;
pub mod import;
mod outbox;
pub mod properties;
mod router;

pub use config::DebeziumConfig;
