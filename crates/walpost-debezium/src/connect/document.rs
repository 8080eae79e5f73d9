//! Expands a JSON text: writes it again as Jackson would, and infers Connect's schema for it.
//! Unlike Debezium it keeps each member and each number as it is, and invents none.

use std::ops::Range;

use foldhash::HashMap;
use walpost_core::{LARGEST_EVENT, json};
use xxhash_rust::xxh3::xxh3_128;

use super::{java, put};

/// Jackson's limit. A deeper text is sent as a string, as Debezium sends it.
const DEEPEST: usize = 1000;

/// One text, in buffers that are reused for the next.
#[derive(Default)]
pub struct Document {
    /// The names and the scalars, as they are to be written.
    tokens: Vec<u8>,
    values: Tree,
    /// The values merged: all of an array's elements fall on one node.
    shapes: Tree,
    path: Vec<u8>,
}

/// Of two kinds of number, the greater holds both.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Kind {
    #[default]
    Null,
    Int32,
    Int64,
    Double,
    Boolean,
    String,
    Array,
    Struct,
}

/// Node 0 is the root, so as a link 0 means none.
#[derive(Clone, Default)]
struct Node {
    kind: Kind,
    /// Empty for an array's element.
    name: Range<usize>,
    scalar: Range<usize>,
    first: usize,
    last: usize,
    next: usize,
    /// Tells its members from those of an earlier value under the same name.
    serial: usize,
}

#[derive(Default)]
struct Tree {
    nodes: Vec<Node>,
    members: HashMap<(usize, u128), usize>,
}

impl Tree {
    fn reset(&mut self) {
        // One large event does not keep its memory, or slow down the clearing for all after it.
        const KEPT: usize = 4096;
        self.members.clear();
        self.members.shrink_to(KEPT);
        self.nodes.clear();
        self.nodes.shrink_to(KEPT);
        self.nodes.push(Node::default());
    }

    fn append(&mut self, parent: usize, name: Range<usize>) -> usize {
        let new = self.nodes.len();
        self.nodes.push(Node { name, serial: new, ..Node::default() });
        match std::mem::replace(&mut self.nodes[parent].last, new) {
            0 => self.nodes[parent].first = new,
            before => self.nodes[before].next = new,
        }
        new
    }

    /// Finds the child of that name, or else appends it.
    fn member(&mut self, parent: usize, name: Range<usize>, tokens: &[u8]) -> usize {
        let (key, new) = ((self.nodes[parent].serial, xxh3_128(&tokens[name.clone()])), self.nodes.len());
        match *self.members.entry(key).or_insert(new) {
            found if found < new => found,
            _ => self.append(parent, name),
        }
    }

    fn children(&self, parent: usize) -> impl Iterator<Item = usize> {
        let link = |at: usize| (at != 0).then_some(at);
        std::iter::successors(link(self.nodes[parent].first), move |&at| link(self.nodes[at].next))
    }
}

impl Document {
    /// Takes `text` in, or returns false if it is not one whole JSON value.
    pub fn parse(&mut self, mut text: &[u8]) -> bool {
        self.tokens.clear();
        self.tokens.shrink_to(1 << 20);
        self.values.reset();
        json::validate(text).is_ok() && self.value(0, &mut text, 0).is_some()
    }

    /// Reads a value, which is known to be valid, into `node`.
    fn value(&mut self, node: usize, text: &mut &[u8], depth: usize) -> Option<()> {
        let (first, start) = (next_token(text)?, self.tokens.len());
        let kind = match first {
            b'{' | b'[' if depth == DEEPEST => return None,
            b'{' | b'[' => {
                // A name may repeat: its last value then takes the place of its first.
                let container = &mut self.values.nodes[node];
                (container.first, container.last, container.serial) = (0, 0, usize::MAX - text.len());
                text.split_off_first();
                while !matches!(next_token(text)?, b'}' | b']') {
                    let child = if first == b'{' {
                        let name = self.string(text)?;
                        self.values.member(node, name, &self.tokens)
                    } else {
                        self.values.append(node, 0..0)
                    };
                    self.value(child, text, depth + 1)?;
                }
                text.split_off_first();
                if first == b'{' { Kind::Struct } else { Kind::Array }
            }
            b'"' => self.string(text).map(|_| Kind::String)?,
            _ => {
                let ends = |byte: &u8| matches!(byte, b',' | b'}' | b']' | ..=b' ');
                let token = text.split_off(..text.iter().position(ends).unwrap_or(text.len()))?;
                self.tokens.extend_from_slice(token);
                match (first, str::from_utf8(token).ok()?.parse::<i64>()) {
                    (b'n', _) => Kind::Null,
                    (b't' | b'f', _) => Kind::Boolean,
                    (_, Ok(integer)) if i32::try_from(integer).is_ok() => Kind::Int32,
                    (_, Ok(_)) => Kind::Int64,
                    (_, Err(_)) => Kind::Double,
                }
            }
        };
        (self.values.nodes[node].kind, self.values.nodes[node].scalar) = (kind, start..self.tokens.len());
        Some(())
    }

    /// Reads a string into the tokens, with Jackson's choice of escapes.
    fn string(&mut self, text: &mut &[u8]) -> Option<Range<usize>> {
        let start = self.tokens.len();
        self.tokens.push(*text.split_off_first()?);
        loop {
            let plain = text.split_off(..text.iter().position(|byte| matches!(byte, b'"' | b'\\'))?)?;
            java::json_characters(plain, &mut self.tokens);
            if *text.split_off_first()? == b'"' {
                self.tokens.push(b'"');
                return Some(start..self.tokens.len());
            }
            match *text.split_off_first()? {
                b'/' => self.tokens.push(b'/'),
                b'u' => {
                    let unit = const_hex::decode_to_array(text.split_off(..4)?).ok()?;
                    java::json_unit(u16::from_be_bytes(unit), &mut self.tokens);
                }
                short => self.tokens.extend([b'\\', short]),
            }
        }
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        self.write_value(0, out);
    }

    fn write_value(&self, at: usize, out: &mut Vec<u8>) {
        let node = &self.values.nodes[at];
        let [open, close] = match node.kind {
            Kind::Struct => *b"{}",
            Kind::Array => *b"[]",
            _ => return out.extend_from_slice(&self.tokens[node.scalar.clone()]),
        };
        out.push(open);
        for child in self.values.children(at) {
            out.extend((child != node.first).then_some(b','));
            if node.kind == Kind::Struct {
                out.extend_from_slice(&self.tokens[self.values.nodes[child].name.clone()]);
                out.push(b':');
            }
            self.write_value(child, out);
        }
        out.push(close);
    }

    /// Writes all of the schema but its closing brace. `None` if Connect has no schema for the value,
    /// as for an array of numbers and strings.
    pub fn open_schema(&mut self, name: &str, out: &mut Vec<u8>) -> Option<()> {
        self.shapes.reset();
        self.merge(0, 0)?;
        self.path.clear();
        java::json_characters(name.as_bytes(), &mut self.path);
        self.open_shape(0, 0, out)
    }

    fn merge(&mut self, value: usize, shape: usize) -> Option<()> {
        let (found, known) = (self.values.nodes[value].kind, &mut self.shapes.nodes[shape].kind);
        let (low, high) = if found < *known { (found, *known) } else { (*known, found) };
        *known = (low == high || low == Kind::Null || high <= Kind::Double).then_some(high)?;
        let mut child = if found >= Kind::Array { self.values.nodes[value].first } else { 0 };
        while child != 0 {
            // Connect allows no member the name "".
            let name = Some(self.values.nodes[child].name.clone()).filter(|name| name.len() != 2)?;
            let merged = self.shapes.member(shape, name, &self.tokens);
            self.merge(child, merged)?;
            child = self.values.nodes[child].next;
        }
        Some(())
    }

    /// A struct's name is the path from `from` on.
    fn open_shape(&mut self, at: usize, from: usize, out: &mut Vec<u8>) -> Option<()> {
        let Node { kind, first, .. } = self.shapes.nodes[at];
        let base = match kind {
            Kind::Null => "bytes",
            Kind::Int32 => "int32",
            Kind::Int64 => "int64",
            Kind::Double => "double",
            Kind::Boolean => "boolean",
            Kind::String => "string",
            Kind::Array => "array",
            Kind::Struct => "struct",
        };
        put!(out, r#"{{"type":"{base}""#);
        let end = self.path.len();
        match kind {
            Kind::Array if first == 0 => put!(out, r#","items":{{"type":"string","optional":true}}"#),
            Kind::Array => {
                put!(out, r#","items":"#);
                // In an array of arrays the path starts again.
                self.open_shape(
                    first,
                    if self.shapes.nodes[first].kind == Kind::Struct { from } else { end },
                    out,
                )?;
                out.push(b'}');
            }
            Kind::Struct => {
                put!(out, r#","fields":["#);
                let mut child = first;
                while child != 0 {
                    let name = self.shapes.nodes[child].name.clone();
                    out.extend((child != first).then_some(b','));
                    self.path.extend((from < end).then_some(b'.'));
                    self.path.extend_from_slice(&self.tokens[name.start + 1..name.end - 1]);
                    self.open_shape(child, from, out)?;
                    self.path.truncate(end);
                    out.extend_from_slice(br#","field":"#);
                    out.extend_from_slice(&self.tokens[name]);
                    out.push(b'}');
                    child = self.shapes.nodes[child].next;
                }
                out.push(b']');
            }
            _ => {}
        }
        out.extend_from_slice(br#","optional":true"#);
        if kind == Kind::Struct && from < end {
            [br#","name":""#, &self.path[from..], b"\""].iter().for_each(|part| out.extend_from_slice(part));
        }
        // Each name repeats its path, so a schema can be far larger than its value.
        (out.len() <= LARGEST_EVENT).then_some(())
    }
}

/// Skips blanks and separators, and gives the first byte after them.
fn next_token(text: &mut &[u8]) -> Option<u8> {
    *text = &text[text.iter().position(|byte| !matches!(byte, b',' | b':' | ..=b' '))?..];
    text.first().copied()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn expanded(text: &str) -> Option<String> {
        let (mut document, mut out) = (Document::default(), Vec::new());
        document.parse(text.as_bytes()).then(|| document.write(&mut out))?;
        document.open_schema("payload", &mut Vec::new());
        Some(String::from_utf8(out).unwrap())
    }

    fn any_value(rng: &mut fastrand::Rng, depth: u8) -> Value {
        let text = |rng: &mut fastrand::Rng| -> String {
            (0..rng.u8(..3))
                .map(|_| rng.choice(['a', '"', '\\', '\n', '\x01', 'é', '😀', ',', '}']).unwrap())
                .collect()
        };
        match rng.u8(..if depth == 0 { 4 } else { 8 }) {
            0 => Value::Null,
            1 => json!(rng.bool()),
            2 => json!(rng.i64(..) >> rng.u8(..64)),
            3 => json!(text(rng)),
            4 | 5 => (0..rng.u8(..4)).map(|_| any_value(rng, depth - 1)).collect(),
            _ => (0..rng.u8(..4)).map(|_| (text(rng), any_value(rng, depth - 1))).collect(),
        }
    }

    #[test]
    fn any_value_comes_through_whole() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let value = any_value(&mut rng, 4);
            let text = expanded(&format!("{value:#}")).unwrap();
            assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), value);
        }
    }

    #[test]
    fn a_repeated_name_keeps_its_last_value_only() {
        let text = r#"{"a":{"x":1,"y":2},"b":[1],"\u0061":{"y":3},"b":4}"#;
        assert_eq!(expanded(text).unwrap(), r#"{"a":{"y":3},"b":4}"#);
    }

    #[test]
    fn nesting_ends_where_jackson_ends_it() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert_eq!(expanded(&nested(DEEPEST)), Some(nested(DEEPEST)));
        assert_eq!(expanded(&nested(1_000_000)), None);
    }
}
