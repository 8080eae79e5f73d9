//! Debezium's outbox event router: which field of an event becomes which part of its record.

mod fields;
pub mod topics;

use std::sync::LazyLock;

use fields::{Fields, Wanted};
use topics::Topics;
use uuid::Uuid;
use walpost_core::{
    BadEvent, Error, Headers, Record, Result, Source,
    mapping::{Encoder, Layout, Mapping, Unrepeatable, text},
    row::{Row, types},
};

use crate::{
    DebeziumConfig,
    config::Place,
    connect::{Cell, Converter, Envelope, Schema, Writer},
    properties,
};

const RUN_ID_HEADER: &str = "__debezium.context.runId";

/// A UUID of version 7, new at each start.
static RUN_ID: LazyLock<String> = LazyLock::new(|| Uuid::now_v7().to_string());

/// Each number in it indexes `wanted`.
#[derive(Clone, Debug)]
pub struct Router {
    config: DebeziumConfig,
    key_converter: Converter,
    value_converter: Converter,
    topics: Topics,
    wanted: Vec<Wanted>,
    route: usize,
    key: usize,
    payload: usize,
    timestamp: Option<usize>,
    version: Option<usize>,
    trace: Option<usize>,
    partitions: Vec<usize>,
    headers: Vec<(String, usize)>,
    /// The members after `payload`. With none, there is no envelope.
    envelope: Vec<(String, usize)>,
}

impl Router {
    pub fn new(config: &DebeziumConfig) -> Result<Self> {
        let converter = |given: Option<Converter>, name: &str| {
            given.ok_or_else(|| {
                Error::config(format!("[debezium] has no {name}, and the bytes depend on it"))
                    .help("let `walpost import debezium` write the section")
            })
        };
        let mut wanted = Vec::new();
        let mut want = |name: &String, by, required| {
            wanted.push(Wanted { name: name.clone(), by, required });
            wanted.len() - 1
        };
        let mut headers = vec![("id".to_owned(), want(&config.id, "id", true))];
        let (mut envelope, mut partitions) = (Vec::<(String, usize)>::new(), Vec::new());
        for placement in &config.additional {
            let (alias, at) =
                (placement.alias.clone(), want(&placement.column, "additional", !config.ignore_missing));
            match placement.place {
                Place::Header => headers.push((alias, at)),
                Place::Partition => partitions.push(at),
                Place::Envelope if alias == "payload" || envelope.iter().any(|(name, _)| *name == alias) => {
                    return Err(Error::config(format!("the envelope would have the member {alias:?} twice"))
                        .help("give the additional field another alias"));
                }
                Place::Envelope => envelope.push((alias, at)),
            }
        }
        headers.retain(|(name, _)| !config.drop_headers.contains(name));
        Ok(Self {
            key_converter: converter(config.key_converter, "key_converter")?,
            value_converter: converter(config.value_converter, "value_converter")?,
            topics: Topics::new(&config.routes)
                .map_err(|why| Error::config(why).context("[debezium] routes"))?,
            route: want(&config.route_by, "route_by", true),
            key: want(&config.key, "key", true),
            payload: want(&config.payload, "payload", true),
            timestamp: config.timestamp.as_ref().map(|name| want(name, "timestamp", true)),
            version: config
                .schema_version
                .as_ref()
                .filter(|_| !envelope.is_empty())
                .map(|name| want(name, "schema_version", true)),
            trace: config.trace_context.as_ref().map(|name| want(name, "trace_context", false)),
            config: config.clone(),
            wanted,
            partitions,
            headers,
            envelope,
        })
    }
}

impl Mapping for Router {
    fn bind(&self, layout: Layout) -> Result<Box<dyn Encoder>> {
        let config = &self.config;
        let mut routing = Routing {
            router: self.clone(),
            fields: Fields::members(),
            context: Headers::default(),
            schema_name: Default::default(),
            string: Schema::plain(types::TEXT, true),
            writer: Writer::default(),
        };
        if let Source::Table(table) = layout.source {
            routing.fields = Fields::columns(&self.wanted, layout, config.modes)?;
            routing.schema_name =
                (format!("{}.{}.{}.", config.topic_prefix, table.schema, table.table), ".Value");
            let mut context = Headers::default();
            for (name, text) in [
                ("__debezium.context.connectorLogicalName", config.topic_prefix.as_str()),
                ("__debezium.context.taskId", "0"),
                ("__debezium.context.connectorName", "postgresql"),
                (RUN_ID_HEADER, &RUN_ID),
            ] {
                if config.context_headers {
                    routing.text_header(name, text, &mut context).map_err(|bad| Error::config(bad.0))?;
                }
            }
            routing.context = context;
        }
        Ok(Box::new(routing))
    }

    fn unrepeatable(&self) -> Unrepeatable {
        Unrepeatable { headers: vec![RUN_ID_HEADER.into()], ..Unrepeatable::default() }
    }
}

/// The router, bound to one layout.
struct Routing {
    router: Router,
    fields: Fields,
    /// The headers that every record starts with. Messages have none.
    context: Headers,
    /// What an envelope's name has before and after the route.
    schema_name: (String, &'static str),
    string: Schema,
    writer: Writer,
}

impl Routing {
    fn text_header(&mut self, name: &str, text: &str, headers: &mut Headers) -> Result<(), BadEvent> {
        let config = &self.router.config;
        if config.drop_headers.iter().any(|dropped| dropped == name) {
            return Ok(());
        }
        let cell = Cell { schema: &self.string, text: Some(text.as_bytes()), expand: None };
        self.writer.cell(config.header_converter, cell, headers.push(name))
    }

    /// Passes on a W3C trace context, which is stored as Java properties or as a bare `traceparent`.
    fn trace_headers(&mut self, row: &Row, headers: &mut Headers) -> Result<(), BadEvent> {
        let stored = self.router.trace.and_then(|at| self.fields.get(&self.router.wanted, at, row)?.text);
        let Some(stored) = stored.map(String::from_utf8_lossy) else { return Ok(()) };
        let mut context = properties::parse(&stored);
        if stored.len() == 55 && stored.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-') {
            context.insert("traceparent".into(), stored.into_owned());
        }
        ["traceparent", "tracestate"]
            .into_iter()
            .filter_map(|name| Some((name, context.get(name)?)))
            .try_for_each(|(name, text)| self.text_header(name, text, headers))
    }
}

impl Encoder for Routing {
    fn encode(&mut self, row: &Row, record: &mut Record) -> Result<(), BadEvent> {
        self.fields.load(&self.router.wanted, row)?;
        for (name, value) in self.context.iter() {
            record.headers.push(name).set(value.unwrap_or_default());
        }
        self.trace_headers(row, &mut record.headers)?;

        let Self { router, fields, writer, schema_name, .. } = self;
        let (config, wanted) = (&router.config, &router.wanted);
        let field = |at| fields.get(wanted, at, row);
        let required = |at| field(at).expect("binding or loading has found it");
        let number = |at: usize, what: &str| {
            let parse = |text| {
                let number = str::from_utf8(text).ok().and_then(|text| text.parse::<i32>().ok());
                let wrong = || BadEvent(format!("{:?} does not hold {what}", wanted[at].name));
                number.filter(|number| *number >= 0).ok_or_else(wrong)
            };
            field(at).and_then(|cell| cell.text).map(parse).transpose()
        };

        for (name, at) in &router.headers {
            if let Some(cell) = field(*at) {
                writer.cell(config.header_converter, cell, record.headers.push(name))?;
            }
        }
        writer.cell(router.key_converter, required(router.key), &mut record.key)?;
        if let Some(&at) = router.partitions.iter().rfind(|&&at| field(at).is_some()) {
            record.partition = number(at, "a partition's number")?;
        }
        // Kafka has no time before 1970, and such an event is worth more than its time.
        let time = router.timestamp.and_then(|at| text::time(required(at).text?));
        record.timestamp = time.map(|time| time.as_millisecond()).filter(|millis| *millis > 0);

        let route = required(router.route).text;
        let mut payload = required(router.payload);
        let is_string = payload.schema.is_text() && payload.expand.is_none();
        let is_empty = payload.text.is_none_or(|text| is_string && text.iter().all(|&byte| byte <= b' '));
        if config.expand_json && is_string {
            payload.expand = Some(&config.payload);
        }
        if config.tombstone_on_empty && is_empty {
            record.value.clear();
        } else if router.envelope.is_empty() {
            writer.cell(router.value_converter, payload, &mut record.value)?;
        } else {
            let envelope = Envelope {
                name: [schema_name.0.as_bytes(), route.unwrap_or_default(), schema_name.1.as_bytes()],
                version: router.version.map(|at| number(at, "a schema's version")).transpose()?.flatten(),
            };
            let additional =
                router.envelope.iter().filter_map(|(name, at)| Some((name.as_str(), field(*at)?)));
            let members = [("payload", payload)].into_iter().chain(additional);
            writer.envelope(router.value_converter, envelope, members, &mut record.value)?;
        }

        if record.topic.is_empty() {
            let null = || BadEvent(format!("{:?} is NULL, and it picks the topic", config.route_by));
            router.topics.write(&String::from_utf8_lossy(route.ok_or_else(null)?), &mut record.topic);
        }
        Ok(())
    }
}
