//! A record's headers: from templates, from a JSON object or two arrays, and the trace context.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};

use super::{Layout, Template, template::BoundTemplate, text};
use crate::{BadEvent, Field, Headers, Result, Source, json, row::Row};

const TRACE_HEADERS: [&str; 2] = ["traceparent", "tracestate"];

/// Names and templates, in the order in which they were written.
#[derive(Clone, Debug)]
pub struct HeaderTemplates(pub(crate) Vec<(String, Template)>);

impl<'de> Deserialize<'de> for HeaderTemplates {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct InOrder;

        impl<'de> Visitor<'de> for InOrder {
            type Value = HeaderTemplates;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(r#"header names and templates, such as { id = "{id}" }"#)
            }

            fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<Self::Value, Map::Error> {
                std::iter::from_fn(|| map.next_entry().transpose())
                    .collect::<Result<_, _>>()
                    .map(HeaderTemplates)
            }
        }

        deserializer.deserialize_map(InOrder)
    }
}

/// Columns that hold any number of headers.
#[derive(Clone, Debug, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "headers_from is a column, or { names = COLUMN, values = COLUMN }"
)]
pub enum HeadersFrom {
    Object(Reference),
    Arrays { names: Reference, values: Reference },
}

/// A column or a path into one, with or without braces.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Reference(Template);

impl TryFrom<String> for Reference {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.starts_with('{') { text } else { format!("{{{text}}}") }.parse().map(Self)
    }
}

pub struct HeaderEncoder {
    named: Vec<(String, BoundTemplate)>,
    spread: Option<Spread>,
    trace: Vec<(&'static str, BoundTemplate)>,
    /// Debezium's column, which holds the trace context as Java properties.
    span_context: Option<usize>,
    scratch: [Field; 2],
}

enum Spread {
    Object(BoundTemplate),
    Arrays { names: BoundTemplate, values: BoundTemplate },
}

impl HeaderEncoder {
    pub fn new(named: &HeaderTemplates, from: Option<&HeadersFrom>, layout: Layout) -> Result<Self> {
        let reference = |Reference(template): &Reference| template.bind(layout, "headers_from");
        let spread = match from {
            None => None,
            Some(HeadersFrom::Object(object)) => Some(Spread::Object(reference(object)?)),
            Some(HeadersFrom::Arrays { names, values }) => {
                Some(Spread::Arrays { names: reference(names)?, values: reference(values)? })
            }
        };
        let bind =
            |(name, template): &(String, Template)| Ok((name.clone(), template.bind(layout, "header")?));
        let trace = |name| Some((name, Template::fixed(&format!("{{{name}}}")).bind(layout, "header").ok()?));
        Ok(Self {
            named: named.0.iter().map(bind).collect::<Result<_>>()?,
            spread,
            trace: TRACE_HEADERS.into_iter().filter_map(trace).collect(),
            span_context: layout
                .find("tracingspancontext")
                .filter(|_| matches!(layout.source, Source::Table(_))),
            scratch: Default::default(),
        })
    }

    pub fn encode(&mut self, row: &Row, headers: &mut Headers) -> Result<(), BadEvent> {
        for (name, template) in &self.named {
            push_unless_null(headers, name, template, row)?;
        }
        self.spread(row, headers)?;
        let has = |headers: &Headers, name: &str| headers.iter().any(|(present, _)| present == name);
        for (name, template) in &self.trace {
            // A binary message has no fields to look in, which is no fault.
            if !has(headers, name) && push_unless_null(headers, name, template, row).is_err() {
                headers.pop();
            }
        }
        if let Some(properties) = self.span_context.and_then(|at| row.text(at)) {
            for (name, value) in properties.lines().filter_map(|line| line.split_once('=')) {
                if TRACE_HEADERS.contains(&name) && !has(headers, name) {
                    // The only escapes that these values can hold are `\=` and `\:`.
                    headers.push(name).set(value.replace('\\', "").as_bytes());
                }
            }
        }
        Ok(())
    }

    fn spread(&mut self, row: &Row, headers: &mut Headers) -> Result<(), BadEvent> {
        let [first, second] = &mut self.scratch;
        match &self.spread {
            None => Ok(()),
            Some(Spread::Object(object)) => {
                let spread = |json: &[u8]| {
                    let mut valid = true;
                    let each = |name: &str, value: &str| match json::unquoted(value.as_bytes()) {
                        Ok(value) => push(headers, name, value.as_deref()),
                        Err(_) => valid = false,
                    };
                    (matches!(json, b"" | b"null") || json::members(json, each).is_ok() && valid)
                        .then_some(())
                };
                object.parsed(row, first, "a JSON object", spread).map(drop)
            }
            Some(Spread::Arrays { names: name_array, values: value_array }) => {
                let names = name_array.parsed(row, first, "an array", text::array)?.unwrap_or_default();
                let values = value_array.parsed(row, second, "an array", text::array)?.unwrap_or_default();
                if names.len() != values.len() {
                    return Err(name_array.bad(&format!(
                        "it has {} names for {} values",
                        names.len(),
                        values.len()
                    )));
                }
                for (name, value) in names.iter().zip(&values) {
                    let name = name.as_deref().and_then(|name| str::from_utf8(name).ok());
                    push(
                        headers,
                        name.ok_or_else(|| name_array.bad("a name is NULL or not UTF-8"))?,
                        value.as_deref(),
                    );
                }
                Ok(())
            }
        }
    }
}

fn push(headers: &mut Headers, name: &str, value: Option<&[u8]>) {
    let field = headers.push(name);
    if let Some(value) = value {
        field.set(value);
    }
}

fn push_unless_null(
    headers: &mut Headers,
    name: &str,
    template: &BoundTemplate,
    row: &Row,
) -> Result<(), BadEvent> {
    let field = headers.push(name);
    template.render_or_null(row, field)?;
    if field.get().is_none() {
        headers.pop();
    }
    Ok(())
}
