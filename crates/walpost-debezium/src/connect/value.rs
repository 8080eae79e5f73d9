//! Writes one cell, in the notation of one converter.

use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use num_bigint::BigUint;
use walpost_core::mapping::text;

use super::{
    BinaryMode, DecimalMode, IntervalMode,
    converter::{Converter, Format},
    java,
    number::Decimal,
    put,
    time::{self, DAY, Fraction, Interval},
};

/// How a column's text becomes a value in Connect.
#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    Text,
    Bool,
    Integer,
    Real,
    Double,
    Bytes(BinaryMode),
    Bits,
    /// With its scale, if the column fixes one.
    Numeric(DecimalMode, Option<i32>),
    Money(DecimalMode, i32),
    Date(Unit),
    Time(Unit),
    Timestamp(Unit),
    /// With the digits of its fraction.
    ZonedTimestamp(usize),
    ZonedTime,
    Interval(IntervalMode),
    Array(Box<Type>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Days,
    Millis,
    Micros,
    Nanos,
    Iso,
    /// Connect's own logical types, which are a `java.util.Date`.
    JavaDays,
    JavaMillis,
}

/// The value does not fit its type in Connect.
pub struct Unfit;

/// Where a value is written, and in whose notation.
pub struct Output<'a> {
    pub converter: Converter,
    /// The value is an array's element.
    pub inside: bool,
    pub out: &'a mut Vec<u8>,
}

impl Type {
    pub fn write(&self, cell: &[u8], output: &mut Output) -> Result<(), Unfit> {
        let text = || str::from_utf8(cell).or(Err(Unfit));
        match *self {
            Self::Text if output.converter.format == Format::Json => output.text(text()?.as_bytes()),
            Self::Text => output.text(cell),
            Self::Bool => put!(output.out, "{}", matches!(cell, [b't' | b'1', ..])),
            Self::Integer => put!(output.out, "{}", text()?.parse::<i64>().or(Err(Unfit))?),
            Self::Real => output.float::<f32>(text()?)?,
            Self::Double | Self::Numeric(DecimalMode::Double, _) => output.float::<f64>(text()?)?,
            Self::Bytes(mode) => output.bytea(cell.strip_prefix(b"\\x").ok_or(Unfit)?, mode)?,
            Self::Bits => {
                let bits = BigUint::parse_bytes(cell, 2).filter(|bits| bits.bits() > 0);
                output.bytes(&bits.map(|bits| bits.to_bytes_le()).unwrap_or_default());
            }
            Self::Numeric(DecimalMode::String, _) => output.text(match cell {
                b"NaN" => b"NAN",
                b"Infinity" => b"POSITIVE_INFINITY",
                b"-Infinity" => b"NEGATIVE_INFINITY",
                digits => digits,
            }),
            Self::Numeric(DecimalMode::Precise, scale) => output.decimal(text()?, scale)?,
            Self::Money(mode, scale) => {
                let digits = text()?.replace(['$', ','], "");
                Self::Numeric(mode, Some(scale)).write(digits.as_bytes(), output)?;
            }
            Self::Date(unit) | Self::Timestamp(unit) if cell.ends_with(b"infinity") => {
                output.infinity(cell, unit)
            }
            Self::Date(unit) => output.time(time::instant(text()?), unit, |micros, _, out| {
                time::write_date(micros, out);
                out.push(b'Z');
            })?,
            Self::Time(unit) => output.time(time::time_of_day(text()?), unit, time::write_time)?,
            Self::Timestamp(unit) => output.time(time::instant(text()?), unit, time::write_timestamp)?,
            Self::ZonedTimestamp(_) if cell.ends_with(b"infinity") => output.text(cell),
            Self::ZonedTimestamp(digits) => {
                output.time(time::instant(text()?), Unit::Iso, |micros, _, out| {
                    time::write_timestamp(micros, Fraction::Digits(digits), out);
                })?
            }
            Self::ZonedTime => output.time(time::time_of_day(text()?), Unit::Iso, time::write_time)?,
            Self::Interval(mode) => match (Interval::parse(text()?).ok_or(Unfit)?, mode) {
                (interval, IntervalMode::Numeric) => put!(output.out, "{}", interval.micros()),
                (interval, IntervalMode::String) => output.plain_text(|out| interval.write(out)),
            },
            Self::Array(ref element) => {
                // Bounds may lead: `[0:1]={a,b}`.
                let open = cell.iter().position(|&byte| byte == b'{').ok_or(Unfit)?;
                Output { inside: true, out: output.out, ..*output }.array(element, &cell[open..])?;
            }
        }
        Ok(())
    }

    /// Whether the column's schema describes this cell. An array's type does not give its dimensions.
    pub fn describes(&self, cell: &[u8]) -> bool {
        !matches!(self, Self::Array(_)) || !cell.iter().skip_while(|&&byte| byte != b'{').take(2).eq(b"{{")
    }
}

impl Output<'_> {
    fn quotes(&self) -> bool {
        self.converter.format == Format::Json || self.converter.format == Format::Simple && self.inside
    }

    fn text(&mut self, text: &[u8]) {
        match self.converter.format {
            Format::Json => java::json_string(text, self.out),
            _ if !self.quotes() => self.out.extend_from_slice(text),
            _ => self.plain_text(|out| {
                for &byte in text {
                    out.extend(matches!(byte, b'"' | b'\\').then_some(b'\\').into_iter().chain([byte]));
                }
            }),
        }
    }

    /// A string that needs no escapes.
    fn plain_text(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let quote = self.quotes().then_some(b'"');
        self.out.extend(quote);
        write(self.out);
        self.out.extend(quote);
    }

    fn float<F>(&mut self, text: &str) -> Result<(), Unfit>
    where
        F: std::str::FromStr + Copy + std::fmt::Display + std::fmt::LowerExp + Into<f64>,
    {
        let number: F = text.parse().or(Err(Unfit))?;
        let name = match number.into() {
            f64::INFINITY => "Infinity",
            f64::NEG_INFINITY => "-Infinity",
            wide if wide.is_nan() => "NaN",
            _ => {
                java::float(number, self.out);
                return Ok(());
            }
        };
        // Only JSON has no such number.
        let quote = if self.converter.format == Format::Json { "\"" } else { "" };
        put!(self.out, "{quote}{name}{quote}");
        Ok(())
    }

    /// `StringConverter` would describe the Java object, and so lose the bytes.
    fn takes_raw_bytes(&self) -> bool {
        self.converter.format == Format::String && !self.inside
    }

    fn bytes(&mut self, bytes: &[u8]) {
        if self.takes_raw_bytes() {
            return self.out.extend_from_slice(bytes);
        }
        self.plain_text(|out| java::base64(&STANDARD, bytes, out));
    }

    fn bytea(&mut self, hex: &[u8], mode: BinaryMode) -> Result<(), Unfit> {
        let alphabet = match mode {
            BinaryMode::Hex => {
                self.text(hex);
                return Ok(());
            }
            BinaryMode::Bytes if self.takes_raw_bytes() => {
                let start = self.out.len();
                self.out.resize(start + hex.len() / 2, 0);
                return const_hex::decode_to_slice(hex, &mut self.out[start..]).or(Err(Unfit));
            }
            BinaryMode::Bytes | BinaryMode::Base64 => &STANDARD,
            BinaryMode::Base64UrlSafe => &URL_SAFE,
        };
        let mut outcome = Ok(());
        self.plain_text(|out| {
            // A multiple of three bytes needs no padding, so the pieces join up.
            let mut bytes = [0; 768];
            outcome = hex.chunks(2 * bytes.len()).try_for_each(|piece| {
                let bytes = &mut bytes[..piece.len() / 2];
                const_hex::decode_to_slice(piece, bytes).map(|()| java::base64(alphabet, bytes, out))
            });
        });
        outcome.or(Err(Unfit))
    }

    fn decimal(&mut self, text: &str, scale: Option<i32>) -> Result<(), Unfit> {
        let Converter { format, numeric_decimals, .. } = self.converter;
        match (Decimal::parse(text, scale), scale, format) {
            (None, _, Format::Json) => return Err(Unfit),
            (None, ..) | (_, None, Format::String) => self.text(text.as_bytes()),
            (Some(decimal), None, _) => {
                put!(self.out, r#"{{"scale":{},"value":"#, decimal.scale);
                decimal.write_bytes(self.out);
                self.out.push(b'}');
            }
            (Some(decimal), _, Format::Json) if !numeric_decimals => decimal.write_bytes(self.out),
            (Some(decimal), ..) => decimal.write_text(self.out),
        }
        Ok(())
    }

    fn time(
        &mut self,
        micros: Option<i64>,
        unit: Unit,
        iso: impl FnOnce(i64, Fraction, &mut Vec<u8>),
    ) -> Result<(), Unfit> {
        let micros = micros.ok_or(Unfit)?;
        match (unit, self.converter.format) {
            (Unit::Iso, _) => self.plain_text(|out| iso(micros, Fraction::Shortest, out)),
            (Unit::JavaDays | Unit::JavaMillis, Format::Simple) => time::write_as_header(micros, self.out),
            (Unit::JavaDays | Unit::JavaMillis, Format::String) => time::write_as_java_date(micros, self.out),
            (Unit::Days | Unit::JavaDays, _) => put!(self.out, "{}", micros.div_euclid(DAY)),
            (Unit::Millis | Unit::JavaMillis, _) => put!(self.out, "{}", micros.div_euclid(1000)),
            (Unit::Micros, _) => put!(self.out, "{micros}"),
            (Unit::Nanos, _) => put!(self.out, "{}", micros.checked_mul(1000).ok_or(Unfit)?),
        }
        Ok(())
    }

    /// These are the numbers that Debezium 3.7 gives.
    fn infinity(&mut self, cell: &[u8], unit: Unit) {
        let (days, millis, micros): (i32, i64, i64) = match cell {
            [b'-', ..] => (-2_147_472_691, -9_223_372_036_832_400_000, i64::MIN),
            _ => (2_146_033_979, 9_223_372_036_825_200_000, i64::MAX),
        };
        match unit {
            Unit::Iso => self.text(cell),
            Unit::Days | Unit::JavaDays => put!(self.out, "{days}"),
            Unit::Millis | Unit::JavaMillis => put!(self.out, "{millis}"),
            Unit::Micros | Unit::Nanos => put!(self.out, "{micros}"),
        }
    }

    /// `text` is `{...}`, with up to six dimensions.
    fn array(&mut self, element: &Type, text: &[u8]) -> Result<(), Unfit> {
        let comma: &[u8] = if self.converter.format == Format::String { b", " } else { b"," };
        self.out.push(b'[');
        if text.starts_with(b"{{") {
            for (at, inner) in inner_arrays(text).enumerate() {
                self.out.extend_from_slice(if at > 0 { comma } else { b"" });
                self.array(element, inner)?;
            }
        } else {
            for (at, cell) in text::array(text).ok_or(Unfit)?.iter().enumerate() {
                self.out.extend_from_slice(if at > 0 { comma } else { b"" });
                match cell {
                    Some(cell) => element.write(cell, self)?,
                    None => self.out.extend_from_slice(b"null"),
                }
            }
        }
        self.out.push(b']');
        Ok(())
    }
}

fn inner_arrays(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (mut depth, mut quoted, mut escaped) = (0, false, false);
    text[1..text.len() - 1].split(move |byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => quoted = !quoted,
            b'{' if !quoted => depth += 1,
            b'}' if !quoted => depth -= 1,
            _ => {}
        }
        depth == 0 && *byte == b','
    })
}
