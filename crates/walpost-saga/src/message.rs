//! Reads a participant's reply. Commands are put together in SQL, where the saga's input is.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use uuid::{Uuid, fmt::Simple};
use walpost_core::{Error, Origin, Result};

use crate::machine::{Action, Outcome};

const LARGEST_RESULT: usize = 16 << 10;
const LONGEST_REASON: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct SagaId(Uuid);

#[derive(Deserialize)]
pub struct Reply<'a> {
    version: u32,
    pub saga: SagaId,
    pub step: String,
    pub action: Action,
    pub attempt: u32,
    pub outcome: Outcome,
    #[serde(borrow)]
    pub data: Option<&'a RawValue>,
    pub reason: Option<String>,
}

impl<'a> Reply<'a> {
    /// Fails as the server does on bad data, so that the inbox sets the record aside.
    pub fn parse(value: Option<&'a [u8]>) -> Result<Self> {
        let bad = |why: &dyn fmt::Display| Error {
            origin: Some(Box::new(Origin { sqlstate: "22023".into(), routine: String::new() })),
            ..Error::config(format!("the record is not a saga reply: {why}").replace('\0', " "))
        };
        let mut reply: Self =
            serde_json::from_slice(value.unwrap_or_default()).map_err(|error| bad(&error))?;
        if reply.version != 1 {
            return Err(bad(&"its version is not 1"));
        }
        if reply.data.is_some_and(|data| data.get().len() > LARGEST_RESULT) {
            return Err(bad(&"its data has more than 16 KiB"));
        }
        // This limits its nesting, which PostgreSQL might take now and fail on in a later command.
        reply
            .data
            .map(|data| serde_json::from_str::<serde_json::Value>(data.get()))
            .transpose()
            .map_err(|error| bad(&error))?;
        reply.reason =
            reply.reason.map(|reason| reason.chars().take(LONGEST_REASON).filter(|c| *c != '\0').collect());
        Ok(reply)
    }
}

impl SagaId {
    pub(crate) fn bytes(self) -> [u8; 16] {
        self.0.into_bytes()
    }
}

impl FromStr for SagaId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Hyphens may stand anywhere, or nowhere.
        let digits = text.replace('-', "");
        digits.parse::<Simple>().map(|id| Self(id.into_uuid())).map_err(|_| "a saga's id is a UUID")
    }
}

impl fmt::Display for SagaId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl TryFrom<String> for SagaId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<SagaId> for String {
    fn from(id: SagaId) -> Self {
        id.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::SagaId;

    #[test]
    fn an_id_is_32_hex_digits_with_any_hyphens() {
        let id = "019cb2f4-6a10-7c1e-9d52-0f6b1a7e3c44";
        let digits = id.replace('-', "");
        for text in [id, &digits, &id.to_uppercase(), "019c-b2f46a107c1e9d520f6b1a7e3c-44"] {
            assert_eq!(text.parse::<SagaId>().unwrap().to_string(), id);
        }
        for text in [&id[1..], &format!("+{}", &id[1..]), &format!("{id}0"), &format!("{{{id}}}")] {
            assert!(text.parse::<SagaId>().is_err(), "{text}");
        }
    }
}
