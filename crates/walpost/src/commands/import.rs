//! `walpost import debezium`.

use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
};

use clap::{Args, Subcommand, builder::BoolishValueParser};
use tokio_util::sync::CancellationToken;
use walpost_core::{Result, TableName};
use walpost_debezium::import::{Properties, Surroundings, import};

use crate::{Status, cli::Format, config::read_text, output::list};

const EXAMPLES: &str = "Examples:
  walpost import debezium connector.json --worker connect-distributed.properties > walpost.toml
  walpost import debezium kafka-connector.yaml --worker kafka-connect.yaml --table shop.outbox";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    from: Origin,
}

#[derive(Subcommand)]
enum Origin {
    /// Print the config that sends what a Debezium outbox connector sends, from its slot
    #[command(after_help = EXAMPLES)]
    Debezium(Debezium),
}

#[derive(Args)]
struct Debezium {
    /// The connector: JSON, properties or a Strimzi KafkaConnector
    file: PathBuf,
    /// The Connect worker's properties, or a Strimzi KafkaConnect: converters, brokers and delivery mode
    #[arg(long, env = "WALPOST_WORKER", value_name = "FILE")]
    worker: Option<PathBuf>,
    /// An outbox table, in place of table.include.list; may be repeated
    #[arg(long, env = "WALPOST_TABLE")]
    table: Vec<TableName>,
    /// The worker has an OpenTelemetry SDK, so records carry their row's trace context
    #[arg(long, env = "WALPOST_OPENTELEMETRY", value_parser = BoolishValueParser::new())]
    opentelemetry: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(
    Arguments { from: Origin::Debezium(arguments) }: Arguments,
    _: &CancellationToken,
) -> Result<Status> {
    let read = |path: &Path, parse: fn(&str) -> Result<Properties>| {
        parse(&read_text(path)?).map_err(|error| error.context(path.display()))
    };
    let connector = read(&arguments.file, Properties::of_connector)?;
    let worker = arguments.worker.map(|path| read(&path, Properties::of_worker)).transpose()?;
    let surroundings = Surroundings { worker, tables: arguments.table, traced: arguments.opentelemetry };
    let imported =
        import(connector, surroundings).map_err(|error| error.context(arguments.file.display()))?;
    // On a terminal the config's own comments say the same.
    if !arguments.format.json && !std::io::stdout().is_terminal() {
        let ignored =
            imported.ignored.iter().map(|one| format!("{}: {}", one.property.escape_debug(), one.reason));
        eprint!("{}{}", list("Notes:", &imported.notes), list("Ignored:", &ignored.collect::<Vec<_>>()));
    }
    arguments.format.print(&imported, |imported| imported.config.clone());
    Ok(Status::Done)
}
