//! Reads a connector or a worker in any of the forms that people keep them in.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use walpost_core::{Error, Result};
use yaml_rust2::parser::{Event, Parser};

use crate::properties;

const DEEPEST: usize = 64;

/// What a file says, as Connect's flat properties.
#[derive(Debug, Default)]
pub struct Properties(pub(super) BTreeMap<String, String>);

impl Properties {
    /// JSON (as the REST API has it, or flat), properties, or Strimzi's `KafkaConnector`.
    pub fn of_connector(text: &str) -> Result<Self> {
        Self::read(text, "KafkaConnector")
    }

    /// The same forms, with Strimzi's `KafkaConnect`.
    pub fn of_worker(text: &str) -> Result<Self> {
        Self::read(text, "KafkaConnect")
    }

    fn read(text: &str, kind: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let has_line = |starts: &[&str]| {
            text.lines().any(|line| starts.iter().any(|start| line.trim_start().starts_with(start)))
        };
        let document = if !text.trim_start().starts_with(['{', '[']) && has_line(&["apiVersion:", "spec:"]) {
            resource(text, kind)?
        } else if text.trim_start().starts_with('[') || has_line(&["{"]) {
            serde_json::from_str(text).map_err(|error| Error::config(format!("it is not JSON: {error}")))?
        } else {
            return Self::plain(text);
        };
        let spec = &document["spec"];
        let config =
            [&spec["config"], &document["config"], &document].into_iter().find(|config| config.is_object());
        let config = config.and_then(Value::as_object).filter(|config| !config.contains_key("spec"));
        let none = Map::new();
        let config = config.or(spec.is_object().then_some(&none)).ok_or_else(|| {
            Error::config("it is a list").help("give one connector, as GET /connectors/NAME prints it")
        })?;
        let beside = [
            ("connector.class", &spec["class"]),
            ("bootstrap.servers", &spec["bootstrapServers"]),
            ("ssl.truststore.location", &spec["tls"]["trustedCertificates"][0]["secretName"]),
            ("authentication.type", &spec["authentication"]["type"]),
        ];
        let mut properties = BTreeMap::new();
        for (name, value) in config.iter().map(|(name, value)| (name.as_str(), value)).chain(beside) {
            let text = match value {
                Value::Null => continue,
                Value::String(text) => text.clone(),
                Value::Bool(_) | Value::Number(_) => value.to_string(),
                _ => {
                    return Err(Error::config(format!(
                        "the property {name:?} is a list or an object, and not text"
                    )));
                }
            };
            properties.insert(name.to_owned(), text);
        }
        Ok(Self(properties))
    }

    fn plain(text: &str) -> Result<Self> {
        let properties = properties::parse(text);
        let is_quoted = |name: &&str| properties.get(*name).is_some_and(|text| text.starts_with(['"', '\'']));
        match ["transforms", "key.converter"].into_iter().find(is_quoted) {
            Some(name) => Err(Error::config(format!("the value of {name} is in quotes"))
                .help("remove them: in a properties file they are part of the value")),
            None if properties.is_empty() => Err(Error::config("it is empty")),
            None => Ok(Self(properties)),
        }
    }
}

/// The one resource of this kind among the file's documents.
fn resource(text: &str, kind: &str) -> Result<Value> {
    let (mut parser, mut found) = (Parser::new_from_str(text), Vec::new());
    loop {
        match next(&mut parser)? {
            Event::StreamEnd => break,
            Event::DocumentStart => {
                found.extend(node(&mut parser, 0)?.filter(|document| document["kind"] == kind))
            }
            _ => {}
        }
    }
    let count = found.len();
    found.pop().filter(|_| count == 1).ok_or_else(|| {
        Error::config(format!("it has {count} resources of the kind {kind}")).help("give a file with one")
    })
}

/// Keeps each scalar as its text, as Connect gets it. `None` ends a list or a mapping.
fn node(parser: &mut Parser<std::str::Chars>, depth: usize) -> Result<Option<Value>> {
    if depth > DEEPEST {
        return Err(Error::config(format!("it nests deeper than {DEEPEST} levels")));
    }
    Ok(Some(match next(parser)? {
        Event::Scalar(text, ..) if matches!(text.as_str(), "~" | "null") => Value::Null,
        Event::Scalar(text, ..) => text.into(),
        Event::SequenceStart(..) => {
            std::iter::from_fn(|| node(parser, depth + 1).transpose()).collect::<Result<_>>()?
        }
        Event::MappingStart(..) => {
            let mut members = Map::new();
            while let Some(name) = node(parser, depth + 1)? {
                members.insert(name.as_str().unwrap_or_default().into(), node(parser, depth + 1)?.into());
            }
            members.into()
        }
        Event::Alias(_) => {
            return Err(Error::config("it has a YAML alias")
                .help("give the resource as `kubectl get -o yaml` prints it"));
        }
        _ => return Ok(None),
    }))
}

fn next(parser: &mut Parser<std::str::Chars>) -> Result<Event> {
    parser
        .next_token()
        .map(|(event, _)| event)
        .map_err(|error| Error::config(format!("it is not YAML: {error}")))
}
