//! Text as Java's libraries write it.

use std::fmt::{Display, LowerExp};

use base64::{Engine, engine::GeneralPurpose};

use super::put;

/// A JSON string as Jackson writes it. `text` is UTF-8.
pub fn json_string(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    json_characters(text, out);
    out.push(b'"');
}

/// The same without its quotes. Characters beyond U+FFFF become escaped surrogate pairs.
pub fn json_characters(mut text: &[u8], out: &mut Vec<u8>) {
    while let Some(at) = text.iter().position(|byte| matches!(byte, ..0x20 | b'"' | b'\\' | 0xf0..)) {
        out.extend_from_slice(&text[..at]);
        let special;
        (special, text) = text[at..].split_at(if text[at] >= 0xf0 { 4.min(text.len() - at) } else { 1 });
        String::from_utf8_lossy(special).encode_utf16().for_each(|unit| json_unit(unit, out));
    }
    out.extend_from_slice(text);
}

/// One UTF-16 unit of a JSON string.
pub fn json_unit(unit: u16, out: &mut Vec<u8>) {
    match char::from_u32(unit.into()) {
        Some('"') => out.extend_from_slice(b"\\\""),
        Some('\\') => out.extend_from_slice(b"\\\\"),
        Some('\x08') => out.extend_from_slice(b"\\b"),
        Some('\t') => out.extend_from_slice(b"\\t"),
        Some('\n') => out.extend_from_slice(b"\\n"),
        Some('\x0c') => out.extend_from_slice(b"\\f"),
        Some('\r') => out.extend_from_slice(b"\\r"),
        Some(..' ') | None => put!(out, "\\u{unit:04X}"),
        Some(plain) => out.extend_from_slice(plain.encode_utf8(&mut [0; 4]).as_bytes()),
    }
}

/// `Double.toString` or `Float.toString` of a finite number, with the shortest digits, as from Java 19 on.
pub fn float<F: Copy + Display + LowerExp + Into<f64>>(number: F, out: &mut Vec<u8>) {
    let (start, size) = (out.len(), number.into().abs());
    if size == 0.0 || (1e-3..1e7).contains(&size) {
        put!(out, "{number}");
    } else {
        put!(out, "{number:e}");
        out[start..].make_ascii_uppercase();
    }
    if !out[start..].contains(&b'.') {
        let end = out[start..].iter().position(|&byte| byte == b'E').map_or(out.len(), |at| start + at);
        out.splice(end..end, *b".0");
    }
}

pub fn base64(alphabet: &GeneralPurpose, bytes: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    alphabet.encode_slice(bytes, &mut out[start..]).expect("there is room for it");
}

#[cfg(test)]
mod tests {
    #[test]
    fn doubles_turn_to_exponents_where_java_does() {
        for (number, text) in [
            (-0.0, "-0.0"),
            (1000.0, "1000.0"),
            (0.001, "0.001"),
            (0.0001, "1.0E-4"),
            (9_999_999.0, "9999999.0"),
            (-1e7, "-1.0E7"),
            (12_345_678.9, "1.23456789E7"),
        ] {
            let mut out = Vec::new();
            super::float::<f64>(number, &mut out);
            assert_eq!(out, text.as_bytes());
        }
    }
}
