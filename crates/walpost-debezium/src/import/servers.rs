//! The `[postgres]` and `[kafka]` sections. A secret that was a reference stays one.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use regex::Regex;
use toml::Table;
use walpost_core::SlotName;

use super::{Notes, tracker::PropertyTracker};

const ESCAPED_IN_URLS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':').remove(b',');

pub fn postgres(tracker: &mut PropertyTracker, notes: &mut Notes) -> Table {
    let mut part = |name: &str| {
        let (name, encode) =
            (format!("database.{name}"), |text: &str| utf8_percent_encode(text, ESCAPED_IN_URLS).to_string());
        tracker.raw(&name).map(|text| references(&name, text.trim(), encode, notes))
    };
    let (host, port, user, database) = (part("hostname"), part("port"), part("user"), part("dbname"));
    let tls = ["sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword"]
        .map(|key| Some(format!("{key}={}", part(key)?)));
    let query = tls.into_iter().flatten().collect::<Vec<_>>().join("&").replace("%2F", "/");
    let mut section = Table::new();
    if let Some(host) = host {
        let host = host.replace("%5B", "").replace("%5D", "");
        let host = if host.parse::<std::net::Ipv6Addr>().is_ok() { format!("[{host}]") } else { host };
        let (user, port) =
            (user.map(|user| user + "@").unwrap_or_default(), port.as_deref().unwrap_or("5432"));
        let url = format!("postgres://{user}{host}:{port}/{}?{query}", database.unwrap_or_default());
        section.insert("url".into(), url.trim_end_matches('?').into());
    } else {
        notes.push("The connector has no database.hostname: pass --postgres to `walpost run`.".into());
    }
    if let Some(password) = tracker.raw("database.password") {
        section.insert("password".into(), secret("database.password", &password, notes).into());
    }

    let slot = tracker.text("slot.name").unwrap_or_else(|| "debezium".into());
    if let Err(why) = slot.parse::<SlotName>() {
        tracker.refuse("slot.name", why);
    }
    section.insert("slot".into(), slot.into());
    section.insert(
        "publication".into(),
        tracker.text("publication.name").unwrap_or_else(|| "dbz_publication".into()).into(),
    );
    match tracker.word("plugin.name").as_deref() {
        Some("pgoutput") => {}
        Some(_) => tracker.refuse("plugin.name", "walpost can take over only a pgoutput slot; set it to pgoutput, with a new slot.name"),
        None => notes.push("The connector has no plugin.name. walpost can take over its slot only if that is a pgoutput one.".into()),
    }
    section
}

pub fn kafka(connector: &mut PropertyTracker, worker: &mut PropertyTracker, notes: &mut Notes) -> Table {
    let exactly_once = connector.word("exactly.once.support").is_some_and(|support| support == "required")
        | worker.word("exactly.once.source.support").is_some_and(|support| support == "enabled");
    // The connector's override beats the worker's setting for producers, which beats its general one.
    let mut producer = |name: &str| {
        let own = connector.raw(&format!("producer.override.{name}"));
        own.or_else(|| worker.raw(&format!("producer.{name}")))
            .or_else(|| worker.raw(name))
            .map(|text| text.trim().to_owned())
    };
    let (mut section, mut properties) = (Table::new(), Table::new());
    match producer("bootstrap.servers") {
        Some(brokers) => drop(
            section.insert("brokers".into(), references("bootstrap.servers", &brokers, escape, notes).into()),
        ),
        None => notes.push("The brokers are a setting of the worker: pass --kafka to `walpost run`.".into()),
    }
    section.insert("delivery".into(), if exactly_once { "exactly-once" } else { "at-least-once" }.into());
    for name in ["security.protocol", "sasl.mechanism", "compression.type", "client.id"] {
        properties
            .extend(producer(name).map(|text| (name.into(), references(name, &text, escape, notes).into())));
    }
    if let Some(jaas) = producer("sasl.jaas.config") {
        for key in ["username", "password"] {
            let pattern =
                Regex::new(&format!(r#"\b{key}\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s;"']+))"#))
                    .expect("a valid regex");
            let name = format!("sasl.{key}");
            match pattern
                .captures(&jaas)
                .map(|found| found.extract::<1>().1[0].replace("\\\"", "\"").replace("\\\\", "\\"))
            {
                Some(text) if key == "password" => {
                    drop(properties.insert(name.clone(), secret(&name, &text, notes).into()))
                }
                Some(text) => {
                    drop(properties.insert(name.clone(), references(&name, &text, escape, notes).into()))
                }
                None => notes.push(format!(
                    "sasl.jaas.config shows no {key}: add the login to the properties under [kafka]."
                )),
            }
        }
    }
    if producer("ssl.truststore.location").or(producer("ssl.keystore.location")).is_some() {
        notes.push("Java's key stores do not carry over: set ssl.ca.location, and ssl.certificate.location and ssl.key.location if needed, to PEM files in the properties under [kafka].".into());
    }
    if let Some(kind) = producer("authentication.type") {
        notes.push(format!(
            "Strimzi's {kind} login does not carry over: add it to the properties under [kafka]."
        ));
    }
    let partitioner =
        producer("partitioner.class").is_some_and(|class| !class.ends_with(".DefaultPartitioner"));
    let ignores_keys =
        producer("partitioner.ignore.keys").is_some_and(|flag| flag.eq_ignore_ascii_case("true"));
    for (name, _) in [("partitioner.class", partitioner), ("partitioner.ignore.keys", ignores_keys)]
        .iter()
        .filter(|(_, set)| *set)
    {
        connector.refuse(name, "walpost hashes keys as Java's default partitioner does, so they would move");
    }
    if !properties.is_empty() {
        section.insert("properties".into(), properties.into());
    }
    section.extend(new_topics(connector).map(|topics| ("create_topics".into(), topics.into())));
    section
}

fn new_topics(tracker: &mut PropertyTracker) -> Option<Table> {
    const DEFAULT: &str = "topic.creation.default.";
    if !tracker.list("topic.creation.groups").iter().all(|group| group == "default") {
        tracker.refuse(
            "topic.creation.groups",
            "walpost creates all topics alike; create the groups' topics ahead, and remove it",
        );
    }
    let (mut topics, mut config) = (Table::new(), Table::new());
    for (name, key) in [("partitions", "partitions"), ("replication.factor", "replication_factor")] {
        // -1 stands for the broker's default.
        let count = tracker.parsed::<i16>(&format!("{DEFAULT}{name}")).filter(|count| *count > 0);
        topics.extend(count.map(|count| (key.into(), i64::from(count).into())));
    }
    for name in tracker
        .under(DEFAULT)
        .iter()
        .filter(|name| !name.ends_with(".include") && !name.ends_with(".exclude"))
    {
        config.extend(tracker.text(name).map(|text| (name[DEFAULT.len()..].into(), text.into())));
    }
    if !config.is_empty() {
        topics.insert("config".into(), config.into());
    }
    (!topics.is_empty()).then_some(topics)
}

fn escape(text: &str) -> String {
    text.replace("${", "$${")
}

fn secret(name: &str, text: &str, notes: &mut Notes) -> String {
    let translated = references(name, text, escape, notes);
    if translated == escape(text) {
        notes.push(format!("This config holds {name} in plain text, as the imported file does. ${{env:NAME}} and ${{file:PATH}} can stand in for it."));
    }
    translated
}

/// Turns Connect's `${provider:path:key}` into walpost's, and gives the text between them to `literal`.
fn references(name: &str, mut text: &str, literal: impl Fn(&str) -> String, notes: &mut Notes) -> String {
    let pattern = Regex::new(r"\$\{([^}:]*):([^}]*)\}").expect("a valid regex");
    let mut translated = String::new();
    while let Some(found) = pattern.captures(text) {
        let (whole, (_, [provider, rest])) = (found.get_match(), found.extract());
        translated += &literal(&text[..whole.start()]);
        translated += &match (provider, rest.split_once(':')) {
            ("env", _) => format!("${{env:{}}}", rest.trim_start_matches(':')),
            ("file", _) => whole.as_str().into(),
            ("dir" | "directory", Some((directory, file))) => format!("${{file:{directory}/{file}}}"),
            _ => {
                let variable = name.replace('.', "_").to_ascii_uppercase();
                notes.push(format!("walpost does not have the provider {provider:?}: set the variable {variable} to what {name} refers to."));
                format!("${{env:{variable}}}")
            }
        };
        text = &text[whole.end()..];
    }
    translated + &literal(text)
}
