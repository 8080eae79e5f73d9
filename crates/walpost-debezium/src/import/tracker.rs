//! Hands out each property once, so that in the end every one is used, ignored or refused.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, IntoDeserializer, value};

use super::{Ignored, Properties};

pub struct PropertyTracker {
    unread: BTreeMap<String, String>,
    pub ignored: Vec<Ignored>,
    /// Each starts with the name of a property.
    pub refused: Vec<String>,
}

impl PropertyTracker {
    pub fn new(Properties(unread): Properties) -> Self {
        Self { unread, ignored: Vec::new(), refused: Vec::new() }
    }

    pub fn peek(&self, name: &str) -> Option<&str> {
        self.unread.get(name).map(|text| text.trim()).filter(|text| !text.is_empty())
    }

    /// As it is written, for a value that may hold a secret or a reference.
    pub fn raw(&mut self, name: &str) -> Option<String> {
        self.unread.remove(name).filter(|text| !text.is_empty())
    }

    pub fn text(&mut self, name: &str) -> Option<String> {
        let text = self.raw(name)?.trim().to_owned();
        if text
            .split("${")
            .skip(1)
            .any(|rest| rest.split('}').next().is_some_and(|inside| inside.contains(':')))
        {
            self.refuse(name, "only addresses and secrets can stay references; write its value");
            return None;
        }
        Some(text).filter(|text| !text.is_empty())
    }

    pub fn list(&mut self, name: &str) -> Vec<String> {
        let text = self.text(name).unwrap_or_default();
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
    }

    /// A flag or a number.
    pub fn parsed<T: std::str::FromStr<Err: ToString>>(&mut self, name: &str) -> Option<T> {
        let parsed = self.text(name)?.to_ascii_lowercase().parse();
        parsed.map_err(|why: T::Err| self.refuse(name, why.to_string())).ok()
    }

    /// One of an enum's names, in any case.
    pub fn choice<T: DeserializeOwned>(&mut self, name: &str) -> Option<T> {
        let chosen = T::deserialize(self.word(name)?.into_deserializer());
        chosen
            .map_err(|why: value::Error| self.refuse(name, why.to_string().replace("variant", "value")))
            .ok()
    }

    pub fn word(&mut self, name: &str) -> Option<String> {
        self.text(name).map(|text| text.to_ascii_lowercase())
    }

    /// The unread names that start with `prefix`.
    pub fn under(&self, prefix: &str) -> Vec<String> {
        let names = self.unread.range(prefix.to_owned()..).map(|(name, _)| name);
        names.take_while(|name| name.starts_with(prefix)).cloned().collect()
    }

    /// Ignores the property, if it is there and unread.
    pub fn ignore(&mut self, name: &str, reason: &str) {
        if self.unread.remove(name).is_some() {
            self.ignored.push(Ignored { property: name.into(), reason: reason.into() });
        }
    }

    pub fn ignore_under(&mut self, prefix: &str, reason: &str) {
        self.under(prefix).iter().for_each(|name| self.ignore(name, reason));
    }

    pub fn refuse(&mut self, name: &str, why: impl AsRef<str>) {
        self.unread.remove(name);
        self.refused.push(format!("{}: {}", name.escape_debug(), why.as_ref()));
    }
}
