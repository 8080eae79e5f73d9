//! Connect's converters, which turn a key, a value or a header into bytes.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Converter {
    pub format: Format,
    /// JSON goes in a wrapper with its schema.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub schemas: bool,
    /// JSON has a decimal as a number, and not as base64.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub numeric_decimals: bool,
    /// Bytes go as they are, and only the rest takes the format.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub raw_bytes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    String,
    Json,
    /// `SimpleHeaderConverter`.
    Simple,
}

impl Converter {
    pub fn of(format: Format) -> Self {
        Self { format, schemas: false, numeric_decimals: false, raw_bytes: false }
    }

    pub fn writes_schemas(self) -> bool {
        self.schemas && self.format == Format::Json
    }
}
