//! Reads the TOML file. Each section belongs to the crate that uses it.

use std::{io::Read, path::Path};

use serde::Deserialize;
use walpost_core::{Error, RelayName, Result, nearest, outbox::OutboxConfig};
use walpost_kafka::KafkaConfig;
use walpost_postgres::PostgresConfig;

const LARGEST_FILE: usize = 4 << 20;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub name: Option<RelayName>,
    pub postgres: PostgresConfig,
    pub kafka: KafkaConfig,
    pub outbox: Vec<OutboxConfig>,
    pub debezium: Option<walpost_debezium::DebeziumConfig>,
    pub inbox: Vec<walpost_inbox::InboxConfig>,
    pub saga: Vec<walpost_saga::SagaConfig>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path)?).map_err(|error| error.context(path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        toml::from_str(text).map_err(|error| explain(&error, text))
    }
}

pub fn read_text(path: &Path) -> Result<String> {
    let (shown, mut bytes) = (path.display(), Vec::new());
    let read =
        std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::config(format!("cannot read {shown}: {error}")))? > LARGEST_FILE {
        return Err(Error::config(format!(
            "{shown} is larger than {} MiB, so it is not a config",
            LARGEST_FILE >> 20
        )));
    }
    String::from_utf8(bytes)
        .map_err(|_| Error::config(format!("{shown} is not UTF-8")).help("save it as UTF-8"))
}

/// Gives the line's number and not the line, which may hold a password.
fn explain(error: &toml::de::Error, text: &str) -> Error {
    let at = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let (line, message) = (at.matches('\n').count() + 1, error.message().trim_end());
    let mut quoted = message.split('`').skip(1).step_by(2);
    let unknown = [("unknown field", "key"), ("unknown variant", "value")]
        .into_iter()
        .find(|(start, _)| message.starts_with(start));
    if let Some(((_, kind), typed)) = unknown.zip(quoted.next()) {
        let known: Vec<_> = quoted.collect();
        let mut error = Error::config(format!("line {line}: unknown {kind} \"{typed}\""))
            .detail(format!("known here: {}", known.join(", ")));
        error.help = nearest(typed, known).map(|near| format!("did you mean \"{near}\"?"));
        return error;
    }
    match message.strip_prefix("invalid type: ").and_then(|rest| rest.rsplit_once(", expected ")) {
        Some(("map", "a sequence")) => Error::config(format!("line {line}: this is a list of sections"))
            .help("write its name in double brackets: [[outbox]]"),
        Some((_, expected)) => {
            Error::config(format!("line {line}: expected {}", expected.replace("struct ", "a section like ")))
        }
        None => Error::config(format!("line {line}: {message}")),
    }
}
