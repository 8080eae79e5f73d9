//! Reads PostgreSQL's text output, under the settings that walpost pins on each connection.

use jiff::{Timestamp, civil::DateTime, tz::Offset};

/// Decodes `\x4142`.
pub fn bytea(text: &[u8]) -> Option<Vec<u8>> {
    const_hex::decode(text.strip_prefix(b"\\x")?).ok()
}

/// Reads a timestamp, taking one without a zone as UTC, or a number as milliseconds since 1970.
pub fn time(text: &[u8]) -> Option<Timestamp> {
    let text = str::from_utf8(text).ok()?;
    if let Ok(milliseconds) = text.parse() {
        return Timestamp::from_millisecond(milliseconds).ok();
    }
    text.parse().ok().or_else(|| Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok())
}

/// The elements of a one-dimensional array, such as `{a,"b c",NULL}`.
pub fn array(text: &[u8]) -> Option<Vec<Option<Vec<u8>>>> {
    // An array whose indexes do not start at 1 is led by its bounds: `[0:1]={a,b}`.
    let open = text.iter().position(|&byte| byte == b'{')?;
    let mut bytes = text[open + 1..].strip_suffix(b"}")?.iter().copied().peekable();
    let mut elements = Vec::new();
    while let Some(first) = bytes.next() {
        let mut element = Vec::new();
        match first {
            b'{' => return None,
            b'"' => loop {
                match bytes.next()? {
                    b'"' => break,
                    b'\\' => element.push(bytes.next()?),
                    byte => element.push(byte),
                }
            },
            _ => {
                element.push(first);
                element.extend(std::iter::from_fn(|| bytes.next_if(|&byte| byte != b',')));
            }
        }
        bytes.next_if_eq(&b',');
        elements.push((first == b'"' || element != b"NULL").then_some(element));
    }
    Some(elements)
}
