//! What `walpost check` has found.

use serde::Serialize;
use walpost_core::{Error, Result};

/// The findings in order, each message once.
#[derive(Debug, Default, Serialize)]
pub struct Checklist {
    pub findings: Vec<Finding>,
}

/// The result of one test.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    /// What was tested, such as `postgres` or `topic`.
    pub subject: &'static str,
    pub message: String,
    pub details: Vec<String>,
    pub help: Option<String>,
}

/// How grave a finding is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    Ok,
    /// It works, at a risk.
    Warning,
    /// It will not work.
    Error,
}

impl Checklist {
    pub fn ok(&mut self, subject: &'static str, message: impl Into<String>) {
        self.add(Level::Ok, subject, Error::config(message));
    }

    pub fn warn(&mut self, subject: &'static str, doubt: Error) {
        self.add(Level::Warning, subject, doubt);
    }

    /// Notes the error, if there is one.
    pub fn require<T>(&mut self, subject: &'static str, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.add(Level::Error, subject, error)).ok()
    }

    pub fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }

    fn add(&mut self, level: Level, subject: &'static str, Error { message, details, help, .. }: Error) {
        if self.findings.iter().all(|earlier| earlier.message != message) {
            self.findings.push(Finding { level, subject, message, details, help });
        }
    }
}
