//! Dates, times and intervals: from PostgreSQL's text to microseconds, and from there to Java's text.

use jiff::{
    SignedDuration,
    civil::{self, DateTime},
};

use super::put;

pub const SECOND: i64 = 1_000_000;
pub const DAY: i64 = 86_400 * SECOND;
const EPOCH: DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);

/// Reads a date or a timestamp, from 9999 BC to the year 9999. Each connection's zone is UTC.
pub fn instant(text: &str) -> Option<i64> {
    let (text, before_christ) = text.strip_suffix(" BC").map_or((text, false), |text| (text, true));
    let (date, time) = text.split_once(' ').unwrap_or((text, "00:00:00"));
    let mut parts = date.split('-');
    let year: i16 = parts.next()?.parse().ok()?;
    let year = if before_christ { 1 - year } else { year };
    let date = civil::Date::new(year, parts.next()?.parse().ok()?, parts.next()?.parse().ok()?).ok()?;
    Some(date.duration_since(EPOCH.date()).as_secs() * SECOND + time_of_day(time)?)
}

/// Reads a time, less its offset if it has one. `24:00:00` is a time too.
pub fn time_of_day(text: &str) -> Option<i64> {
    let (time, offset) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
    let clock = |text: &str| {
        let parts = text.split(':').zip([3600, 60, 1]).map(|(part, unit)| Some(micros(part)? * unit));
        parts.sum::<Option<i64>>()
    };
    match offset.split_at_checked(1) {
        Some(("+", offset)) => Some(clock(time)? - clock(offset)?),
        Some((_, offset)) => Some(clock(time)? + clock(offset)?),
        None => clock(time),
    }
}

/// Of a number of seconds below 100.
fn micros(seconds: &str) -> Option<i64> {
    let seconds = seconds.parse::<f64>().ok().filter(|seconds| seconds.abs() < 100.0)?;
    Some((seconds * 1e6).round() as i64)
}

/// How many digits of a second are written.
#[derive(Clone, Copy)]
pub enum Fraction {
    /// As few as lose nothing.
    Shortest,
    Digits(usize),
}

fn civil(micros: i64) -> DateTime {
    EPOCH.saturating_add(SignedDuration::from_micros(micros))
}

pub fn write_date(micros: i64, out: &mut Vec<u8>) {
    let date = civil(micros);
    let sign = if date.year() < 0 { "-" } else { "" };
    put!(out, "{sign}{:04}-{:02}-{:02}", date.year().abs(), date.month(), date.day());
}

pub fn write_time(micros: i64, fraction: Fraction, out: &mut Vec<u8>) {
    let (seconds, rest) = (micros.rem_euclid(DAY) / SECOND, micros.rem_euclid(SECOND));
    put!(out, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    let digits = match fraction {
        Fraction::Digits(digits) => digits.min(6),
        Fraction::Shortest => (0..6).find(|digits| rest % 10_i64.pow(6 - *digits as u32) == 0).unwrap_or(6),
    };
    if digits > 0 {
        put!(out, ".{:0digits$}", rest / 10_i64.pow(6 - digits as u32));
    }
    out.push(b'Z');
}

pub fn write_timestamp(micros: i64, fraction: Fraction, out: &mut Vec<u8>) {
    write_date(micros, out);
    out.push(b'T');
    write_time(micros, fraction, out);
}

/// Connect's header converter picks the pattern by the value, and not by its type.
pub fn write_as_header(micros: i64, out: &mut Vec<u8>) {
    match micros {
        0..DAY => write_time(micros, Fraction::Digits(3), out),
        _ if micros.rem_euclid(DAY) < 1000 => write_date(micros, out),
        _ => write_timestamp(micros, Fraction::Digits(3), out),
    }
}

/// `java.util.Date.toString`, in a JVM whose zone is UTC.
pub fn write_as_java_date(micros: i64, out: &mut Vec<u8>) {
    put!(out, "{}", civil(micros).strftime("%a %b %d %H:%M:%S UTC %Y"));
}

/// Years, months, days, hours, minutes and seconds.
pub struct Interval([f64; 6]);

impl Interval {
    /// Reads `P1Y-2M3DT4H5M6.5S`.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix('P')?;
        let (date, time) = text.split_once('T').unwrap_or((text, ""));
        let mut parts = [0.0; 6];
        for (text, units, first) in [(date, "YMD", 0), (time, "HMS", 3)] {
            for part in text.split_inclusive(char::is_alphabetic) {
                let (number, unit) = part.split_at_checked(part.len() - 1)?;
                parts[first + units.find(unit)?] = number.parse().ok()?;
            }
        }
        Some(Self(parts))
    }

    /// With the average month, and in floating point, as Debezium reckons it.
    pub fn micros(&self) -> i64 {
        let [years, months, days, hours, minutes, seconds] = self.0;
        let days = (years * 12.0 + months) * (365.25 / 12.0) + days;
        ((((days * 24.0 + hours) * 60.0 + minutes) * 60.0 + seconds) * 1e6) as i64
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let [years, months, days, hours, minutes, seconds] = self.0;
        put!(out, "P{years}Y{months}M{days}DT{hours}H{minutes}M{seconds}S");
    }
}
