//! The arguments of `walpost import`.

use std::path::PathBuf;

use clap::{Args, Subcommand, builder::BoolishValueParser};
use walpost_core::TableName;

use super::Format;

const EXAMPLES: &str = "Examples:
  walpost import debezium connector.json --worker connect-distributed.properties > walpost.toml
  walpost import debezium kafka-connector.yaml --worker kafka-connect.yaml --table shop.outbox";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub from: Origin,
}

#[derive(Subcommand)]
pub enum Origin {
    /// Print the config that sends what a Debezium outbox connector sends, from its slot
    #[command(after_help = EXAMPLES)]
    Debezium(Debezium),
}

#[derive(Args)]
pub struct Debezium {
    /// The connector: JSON, properties or a Strimzi KafkaConnector
    pub file: PathBuf,
    /// The Connect worker's properties, or a Strimzi KafkaConnect: converters, brokers and delivery mode
    #[arg(long, env = "WALPOST_WORKER", value_name = "FILE")]
    pub worker: Option<PathBuf>,
    /// An outbox table, in place of table.include.list; may be repeated
    #[arg(long, env = "WALPOST_TABLE")]
    pub table: Vec<TableName>,
    /// The worker has an OpenTelemetry SDK, so records carry their row's trace context
    #[arg(long, env = "WALPOST_OPENTELEMETRY", value_parser = BoolishValueParser::new())]
    pub opentelemetry: bool,
    #[command(flatten)]
    pub format: Format,
}
