//! The two ways to write a connection string, to and from its keys and values.

use std::collections::HashMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::KEYS;

type Pairs = HashMap<String, String>;

pub fn pairs(text: &str) -> Result<Pairs, String> {
    let pairs = match text.split_once("://") {
        Some(("postgres" | "postgresql" | "jdbc:postgresql", rest)) => url(rest)?,
        Some((scheme, _)) if !scheme.contains('=') => return Err("it must start with postgres://".into()),
        _ => key_values(text)?,
    };
    // In the start-up message it would end one parameter and begin another.
    if pairs.values().any(|value| value.contains('\0')) { Err("it holds a NUL".into()) } else { Ok(pairs) }
}

fn url(text: &str) -> Result<Pairs, String> {
    let decode =
        |text: &str| percent_decode_str(text).decode_utf8().map(String::from).or(Err("it is not UTF-8"));
    let authority = &text[..text.find('/').unwrap_or(text.len())];
    let (credentials, rest) = authority.rfind('@').map_or(("", text), |at| (&text[..at], &text[at + 1..]));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (addresses, database) = rest.split_once('/').unwrap_or((rest, ""));
    if database.contains('@') {
        return Err("its password seems to hold a /".into());
    }
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses
        .split(',')
        .map(|address| match address.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((host, port)) => (host, port.trim_start_matches(':')),
            None => address.split_once(':').unwrap_or((address, "")),
        })
        .unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let parts =
        [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)];
    let parameters = query
        .split('&')
        .filter(|pair| !pair.is_empty())
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let mut pairs = Pairs::new();
    for (key, value) in parts.into_iter().chain(parameters) {
        let (key, value) =
            if (key, value) == ("ssl", "true") { ("sslmode", "require") } else { (key, value) };
        pairs.insert(decode(key)?, decode(value)?);
    }
    Ok(pairs)
}

pub fn without_secrets(pairs: &Pairs) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b',');
    let get = |key: &str| {
        pairs
            .get(key)
            .map(|value| utf8_percent_encode(value, RESERVED).to_string())
            .filter(|value| value.contains(|c| c != ','))
    };
    let (host, port) =
        (get("host").unwrap_or_default(), get("port").map(|port| format!(":{port}")).unwrap_or_default());
    // Only a plain host goes before the path. Lists, socket paths and IPv6 addresses become parameters.
    let plain = !host.contains([',', '%']) && !port.contains(',');
    let placed = |key: &str| {
        matches!(key, "user" | "dbname" | "password" | "sslpassword")
            || plain && matches!(key, "host" | "port")
    };
    let rest: Vec<_> = KEYS
        .iter()
        .filter(|(key, _)| !placed(key))
        .filter_map(|(key, _)| Some(format!("{key}={}", get(key)?)))
        .collect();
    let user = get("user").map(|user| user + "@").unwrap_or_default();
    let address = if plain { host + &port } else { String::new() };
    format!("postgres://{user}{address}/{}?{}", get("dbname").unwrap_or_default(), rest.join("&"))
        .trim_end_matches('?')
        .into()
}

fn key_values(mut text: &str) -> Result<Pairs, String> {
    let mut pairs = Pairs::new();
    while !text.is_empty() {
        let (key, rest) =
            text.split_once('=').ok_or("it is neither a postgres:// URL nor key=value pairs")?;
        let rest = rest.trim_start();
        let quoted = rest.starts_with('\'');
        let mut chars = rest[usize::from(quoted)..].chars();
        let (value, ended) = unescaped(&mut chars, |c| if quoted { c == '\'' } else { c.is_whitespace() });
        if quoted && !ended {
            return Err("a ' is not closed".into());
        }
        pairs.insert(key.trim().to_owned(), value);
        text = chars.as_str().trim_start();
    }
    Ok(pairs)
}

/// Reads up to an `end` that no backslash escapes, and says whether there was one.
pub fn unescaped(chars: &mut std::str::Chars, end: impl Fn(char) -> bool) -> (String, bool) {
    let mut text = String::new();
    while let Some(c) = chars.next() {
        match c {
            '\\' => text.extend(chars.next()),
            _ if end(c) => return (text, true),
            _ => text.push(c),
        }
    }
    (text, false)
}
