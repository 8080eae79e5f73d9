//! Expands `${VAR}`, `${env:VAR}`, `${file:PATH}` and `${file:PATH:KEY}`. `$${` stands for `${`.

use std::path::Path;

use secrecy::{ExposeSecret, SecretString};
use walpost_core::{Error, Result};

use super::file::read_text;

pub fn expand_secret(text: &SecretString) -> Result<SecretString> {
    expand(text.expose_secret()).map(Into::into)
}

pub fn expand(mut text: &str) -> Result<String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            text = rest;
            continue;
        }
        let (reference, after) = rest.split_once('}').ok_or_else(|| {
            Error::config("a ${ in the config is not closed").help("write $${ for those characters")
        })?;
        expanded.push_str(&look_up(reference)?);
        text = after;
    }
    Ok(expanded + text)
}

fn look_up(reference: &str) -> Result<String> {
    let Some(file) = reference.strip_prefix("file:") else {
        let name = reference.strip_prefix("env:").unwrap_or(reference);
        return std::env::var(name)
            .map_err(|_| Error::config(format!("the config needs the variable {name}, which is not set")));
    };
    let Some((path, key)) = file.split_once(':') else {
        return read_text(Path::new(file)).map(|secret| secret.trim_end_matches(['\r', '\n']).to_owned());
    };
    let properties = read_text(Path::new(path))?;
    let value =
        properties.lines().filter_map(|line| line.split_once('=')).rfind(|(name, _)| name.trim() == key);
    value
        .map(|(_, value)| value.trim_start().to_owned())
        .ok_or_else(|| Error::config(format!("{path} has no line {key}=")))
}
