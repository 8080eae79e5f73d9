//! Reads the connector's chain of transforms into the `[debezium]` section.

use walpost_core::Source;

use super::{sources::first_topic, tracker::PropertyTracker};
use crate::{
    DebeziumConfig,
    config::Route,
    router::topics::{Rule, whole},
};

const ROUTER: &str = "io.debezium.transforms.outbox.EventRouter";
const DECODER: &str = "io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent";
const DROP_HEADERS: &str = "org.apache.kafka.connect.transforms.DropHeaders";
const REGEX_ROUTER: &str = "org.apache.kafka.connect.transforms.RegexRouter";

pub struct Chain(Vec<Transform>);

struct Transform {
    /// Of its properties' names: `transforms.NAME.`.
    prefix: String,
    class: String,
}

impl Transform {
    /// Connect also takes a class's simple name.
    fn is(&self, class: &str) -> bool {
        self.class == class || class.rsplit('.').next() == Some(&self.class)
    }

    fn option(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

impl Chain {
    pub fn read(tracker: &mut PropertyTracker) -> Self {
        let transform = |name| {
            let prefix = format!("transforms.{name}.");
            Transform { class: tracker.peek(&format!("{prefix}type")).unwrap_or_default().into(), prefix }
        };
        let names = tracker.peek("transforms").unwrap_or_default().split(',').map(str::trim);
        let chain = Self(names.filter(|name| !name.is_empty()).map(transform).collect());
        tracker.raw("transforms");
        chain
    }

    pub fn has_router(&self) -> bool {
        self.0.iter().any(|transform| transform.is(ROUTER))
    }

    pub fn decodes_messages(&self) -> bool {
        self.0.iter().take_while(|transform| !transform.is(ROUTER)).any(|transform| transform.is(DECODER))
    }

    pub fn apply(
        &self,
        tracker: &mut PropertyTracker,
        sources: &[Source],
        traced: bool,
        config: &mut DebeziumConfig,
    ) {
        let (mut routed, mut predicates) = (false, Vec::new());
        let topics: Vec<_> = sources.iter().map(|source| first_topic(&config.topic_prefix, source)).collect();
        for transform in &self.0 {
            let (class, predicate) = (transform.option("type"), transform.option("predicate"));
            let negate = tracker.parsed(&transform.option("negate")).unwrap_or(false);
            // The decoder touches only messages, whatever its predicate lets through.
            if let Some(name) = tracker.text(&predicate).filter(|_| !transform.is(DECODER)) {
                let matched = matches(tracker, &name, &topics).filter(|_| !routed);
                let applies = |wanted| {
                    matched.as_ref().is_some_and(|all| all.iter().all(|one| (*one != negate) == wanted))
                };
                if applies(false) && !transform.is(ROUTER) {
                    tracker
                        .ignore_under(&transform.prefix, "its predicate keeps it from the outbox's events");
                    continue;
                } else if !applies(true) {
                    tracker.refuse(&predicate, "it may hold for some events only, and walpost treats all alike; if other tables are captured, name the outboxes with --table");
                }
                predicates.push(name);
            }
            tracker.raw(&class);
            if transform.is(ROUTER) && !routed {
                router(tracker, transform, traced, config);
                routed = true;
            } else if transform.is(DECODER) && !routed {
                tracker.ignore(&transform.option("fields.null.include"), "a null member is always NULL");
            } else if transform.is(DROP_HEADERS) {
                // Before the router, only the connector's own headers exist.
                let names = tracker.list(&transform.option("headers")).into_iter();
                config.drop_headers.extend(names.filter(|name| routed || name.starts_with("__debezium.")));
            } else if transform.is(REGEX_ROUTER) && routed {
                let mut option = |name| tracker.text(&transform.option(name)).unwrap_or_default();
                let route = Route { regex: option("regex"), replacement: option("replacement") };
                config.routes.push(checked(tracker, &transform.option("regex"), route));
            } else if transform.class.is_empty() {
                tracker.refuse(&class, "it is missing");
            } else {
                tracker.refuse(&class, format!("walpost cannot apply {} here", transform.class));
            }
            tracker.ignore_under(
                &transform.prefix,
                "the transform has no such option, so Debezium ignores it too",
            );
        }
        for name in predicates {
            tracker.under(&format!("predicates.{name}.")).iter().for_each(|name| drop(tracker.raw(name)));
        }
        tracker.raw("predicates");
        tracker.ignore_under("predicates.", "no transform of the outbox's events uses it");
        tracker.ignore_under("transforms.", "its transform is not listed in transforms");
    }
}

/// Whether the predicate holds for the events of each topic; `None` if that cannot be told.
fn matches(tracker: &PropertyTracker, name: &str, topics: &[String]) -> Option<Vec<bool>> {
    match tracker.peek(&format!("predicates.{name}.type"))?.rsplit('.').next()? {
        "RecordIsTombstone" => Some(vec![false]),
        "TopicNameMatches" => {
            let pattern = whole(tracker.peek(&format!("predicates.{name}.pattern"))?).ok()?;
            Some(topics.iter().map(|topic| pattern.is_match(topic)).collect())
        }
        _ => None,
    }
}

fn checked(tracker: &mut PropertyTracker, name: &str, route: Route) -> Route {
    if let Err(why) = Rule::new(&route) {
        tracker.refuse(name, why);
    }
    route
}

fn router(tracker: &mut PropertyTracker, transform: &Transform, traced: bool, config: &mut DebeziumConfig) {
    let option = |name| transform.option(name);
    let mut route = Route::default();
    let blamed = option(if tracker.peek(&option("route.topic.regex")).is_some() {
        "route.topic.regex"
    } else {
        "route.topic.replacement"
    });
    for (name, setting) in [
        ("table.field.event.id", &mut config.id),
        ("table.field.event.key", &mut config.key),
        ("table.field.event.payload", &mut config.payload),
        ("route.by.field", &mut config.route_by),
        ("route.topic.regex", &mut route.regex),
        ("route.topic.replacement", &mut route.replacement),
    ] {
        if let Some(text) = tracker.text(&option(name)) {
            *setting = text;
        }
    }
    config.routes = vec![checked(tracker, &blamed, route)];
    config.timestamp = tracker.text(&option("table.field.event.timestamp"));
    config.schema_version = tracker.text(&option("table.field.event.schema.version"));
    config.expand_json = tracker.parsed(&option("table.expand.json.payload")).unwrap_or(false);
    config.tombstone_on_empty = tracker.parsed(&option("route.tombstone.on.empty.payload")).unwrap_or(false);

    let placements = option("table.fields.additional.placement");
    match tracker.list(&placements).iter().map(|text| text.parse()).collect() {
        Ok(additional) => config.additional = additional,
        Err(why) => tracker.refuse(&placements, why as String),
    }
    // The first name is the one up to Debezium 3.5.
    let strict = tracker.parsed(&option("table.fields.additional.error.on.missing")).unwrap_or(true);
    let missing = option("table.field.additional.missing");
    match tracker.word(&missing).as_deref() {
        None => config.ignore_missing = !strict,
        Some(word @ ("ignore" | "error")) => config.ignore_missing = word == "ignore",
        Some(_) => tracker.refuse(&missing, "it is error or ignore"),
    }

    if traced {
        config.trace_context =
            tracker.text(&option("tracing.span.context.field")).or(Some("tracingspancontext".into()));
        tracker.ignore_under(
            &option("tracing."),
            "walpost passes the row's trace on, and starts no span or trace",
        );
    }
    tracker.ignore_under(
        &option("tracing."),
        "it acts only on a worker with an OpenTelemetry SDK; if yours has one, pass --opentelemetry",
    );
    for (name, reason) in [
        (
            "table.op.invalid.behavior",
            "walpost reads inserts only, so an UPDATE neither sends nor stops anything",
        ),
        (
            "table.field.event.type",
            "it has no effect in Debezium either; the type is sent only if it is an additional field",
        ),
        ("table.json.payload.null.behavior", "expanded JSON always keeps its nulls"),
        ("table.json.payload.empty.array.behavior", "expanded JSON always keeps its empty arrays"),
        ("field.name.adjustment.mode", "expanded JSON always keeps its names"),
    ] {
        tracker.ignore(&option(name), reason);
    }
}
