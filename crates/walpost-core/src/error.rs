//! The one error type. Its kind decides between retrying and stopping; its text never holds a
//! password or a payload.

use std::fmt;

use serde::Serialize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorKind {
    /// It can pass by itself, so the work is tried again.
    Transient,
    /// Bad usage or set-up: exit 2.
    Config,
    /// Going on could lose data, and a person must act: exit 3.
    Halt,
}

/// What happened, the facts around it, and what mends it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    pub details: Vec<String>,
    pub help: Option<String>,
    #[serde(skip)]
    pub origin: Option<Box<Origin>>,
    /// The failed attempt has learned something, so the next needs no pause and no warning.
    #[serde(skip)]
    pub retry_at_once: bool,
}

/// Identifies an error that PostgreSQL raised, whose text may be in any language.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub sqlstate: String,
    pub routine: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            details: Vec::new(),
            help: None,
            origin: None,
            retry_at_once: false,
        }
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Transient, message)
    }

    pub fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub fn halt(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Halt, message)
    }

    pub fn detail(mut self, detail: impl Into<String>) -> Self {
        self.details.push(detail.into());
        self
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Sets [`Self::retry_at_once`], which matters only for a transient error.
    pub fn at_once(mut self) -> Self {
        self.retry_at_once = true;
        self
    }

    /// Says what was being done, ahead of the message.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    pub fn is_transient(&self) -> bool {
        self.kind == ErrorKind::Transient
    }

    pub fn is(&self, sqlstate: &str) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.sqlstate == sqlstate)
    }
}

/// `{}` gives one line, for logs; `{:#}` gives the block for a terminal.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let separator = if f.alternate() { "\n  " } else { "; " };
        f.write_str(&self.message)?;
        for detail in &self.details {
            write!(f, "{separator}{detail}")?;
        }
        self.help.iter().try_for_each(|help| write!(f, "{separator}help: {help}"))
    }
}

impl std::error::Error for Error {}

/// Why one event can never be sent as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadEvent(pub String);

impl BadEvent {
    pub fn new(reason: impl Into<String>) -> Self {
        Self(reason.into())
    }
}

impl fmt::Display for BadEvent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The name among `known` that `typed` was most likely meant to be.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(&typed, &name.to_lowercase()), name));
    scored.filter(|(score, _)| *score > 0.7).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}
