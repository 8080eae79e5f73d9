//! Reads parts of a JSON text without building it, so that what is passed on keeps its bytes.

use std::{borrow::Cow, cell::RefCell, fmt, ops::Range};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

/// The text is not JSON, or not of the kind that was asked for.
#[derive(Debug, PartialEq, Eq)]
pub struct NotJson;

/// Calls `each` with the name and the JSON text of each member of an object.
pub fn members<'a>(json: &'a [u8], each: impl FnMut(&str, &'a str)) -> Result<(), NotJson> {
    struct Members<F>(F);

    impl<'a, F: FnMut(&str, &'a str)> Visitor<'a> for Members<F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<Map: MapAccess<'a>>(mut self, mut map: Map) -> Result<(), Map::Error> {
            while let Some((Text(name), value)) = map.next_entry::<Text, &RawValue>()? {
                (self.0)(&name, value.get());
            }
            Ok(())
        }
    }

    let mut parser = serde_json::Deserializer::from_slice(json);
    parser.deserialize_map(Members(each)).and_then(|()| parser.end()).or(Err(NotJson))
}

fn element(json: &[u8], index: usize) -> Result<Option<&str>, NotJson> {
    struct Element(usize);

    impl<'a> Visitor<'a> for Element {
        type Value = Option<&'a str>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an array")
        }

        fn visit_seq<Seq: SeqAccess<'a>>(self, mut seq: Seq) -> Result<Self::Value, Seq::Error> {
            let (mut found, mut at) = (None, 0);
            while let Some(value) = seq.next_element::<&RawValue>()? {
                found = found.or((at == self.0).then(|| value.get()));
                at += 1;
            }
            Ok(found)
        }
    }

    serde_json::Deserializer::from_slice(json).deserialize_seq(Element(index)).or(Err(NotJson))
}

/// The JSON text at `path`, whose steps are member names and array indexes.
pub fn at<'a>(mut json: &'a [u8], path: &[impl AsRef<str>]) -> Result<Option<&'a [u8]>, NotJson> {
    for step in path.iter().map(AsRef::as_ref) {
        let mut found = None;
        match (json.trim_ascii_start().first(), step.parse()) {
            (Some(b'{'), _) => {
                members(json, |name, value| found = (name == step).then_some(value).or(found))?
            }
            (Some(b'['), Ok(index)) => found = element(json, index)?,
            _ => validate(json)?,
        }
        let Some(value) = found else { return Ok(None) };
        json = value.as_bytes();
    }
    Ok(Some(json))
}

/// The members of the object that was read last, so that several paths into it take one pass.
#[derive(Debug, Default)]
pub struct Memo(RefCell<Scanned>);

#[derive(Debug, Default)]
struct Scanned {
    /// The object's address and length, and whether it was valid.
    object: Option<((usize, usize), bool)>,
    names: String,
    /// Where each name lies in `names`, and its value in the object.
    members: Vec<(Range<usize>, Range<usize>)>,
}

impl Memo {
    /// Call it before the bytes that it has seen can change.
    pub fn forget(&mut self) {
        self.0.get_mut().object = None;
    }

    /// As [`at`].
    pub fn at<'a>(&self, json: &'a [u8], path: &[impl AsRef<str>]) -> Result<Option<&'a [u8]>, NotJson> {
        match path {
            [name, rest @ ..] if json.trim_ascii_start().starts_with(b"{") => {
                self.member(json, name.as_ref())?.map_or(Ok(None), |member| at(member, rest))
            }
            _ => at(json, path),
        }
    }

    fn member<'a>(&self, json: &'a [u8], name: &str) -> Result<Option<&'a [u8]>, NotJson> {
        let Scanned { object, names, members: found } = &mut *self.0.borrow_mut();
        let place = (json.as_ptr().addr(), json.len());
        if object.is_none_or(|(scanned, _)| scanned != place) {
            names.clear();
            found.clear();
            let valid = members(json, |name, value| {
                let start = value.as_ptr().addr() - place.0;
                found.push((names.len()..names.len() + name.len(), start..start + value.len()));
                names.push_str(name);
            });
            *object = Some((place, valid.is_ok()));
        }
        object.filter(|(_, valid)| *valid).ok_or(NotJson)?;
        let member = found.iter().rfind(|(spelt, _)| names[spelt.clone()] == *name);
        Ok(member.map(|(_, value)| &json[value.clone()]))
    }
}

pub fn validate(json: &[u8]) -> Result<(), NotJson> {
    let text = str::from_utf8(json).or(Err(NotJson))?;
    serde_json::from_str::<IgnoredAny>(text).map(drop).or(Err(NotJson))
}

/// A value as SQL's `->>` gives it: a string without its quotes, `null` as NULL, the rest as it is.
pub fn unquoted(value: &[u8]) -> Result<Option<Cow<'_, [u8]>>, NotJson> {
    Ok(match value {
        b"null" => None,
        [b'"', ..] => Some(match serde_json::from_slice::<Text>(value).or(Err(NotJson))?.0 {
            Cow::Borrowed(text) => Cow::Borrowed(text.as_bytes()),
            Cow::Owned(text) => Cow::Owned(text.into_bytes()),
        }),
        _ => Some(Cow::Borrowed(value)),
    })
}

pub fn write_string(text: &[u8], out: &mut Vec<u8>) -> Result<(), NotJson> {
    serde_json::to_writer(out, str::from_utf8(text).or(Err(NotJson))?).or(Err(NotJson))
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);
