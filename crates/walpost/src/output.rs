//! Prints results, for people or as JSON.

use std::io::Write;

use serde::Serialize;

use crate::cli::Format;

impl Format {
    pub fn print<T: Serialize>(self, result: &T, for_people: impl FnOnce(&T) -> String) {
        let text = if self.json {
            serde_json::to_string_pretty(result).expect("results have only string keys")
        } else {
            for_people(result)
        };
        // A reader that has gone, as `head` does, is no fault.
        writeln!(std::io::stdout(), "{}", text.trim_end()).ok();
    }
}

/// A heading and its items, or nothing if there are none.
pub fn list(heading: &str, items: &[String]) -> String {
    let lines = items.iter().map(|item| format!("  - {item}\n"));
    items.first().map(|_| format!("{heading}\n")).into_iter().chain(lines).collect()
}

/// Lines up rows of cells, of which the first is the heading.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>()
    };
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
