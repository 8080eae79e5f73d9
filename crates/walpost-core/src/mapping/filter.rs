//! The row filter: a small part of SQL's `WHERE`, over the text of values.
//!
//! walpost evaluates it, so that streamed rows, scanned rows and messages are judged alike, on any
//! server and with any publication.

use serde::Deserialize;

use super::{
    Layout,
    expression::{Bound, Expression, Named, word},
};
use crate::{BadEvent, Result, names::quoted, row::Row};

const DEEPEST: usize = 32;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Filter {
    text: String,
    condition: Condition<Named>,
}

pub type BoundFilter = Condition<Bound>;

#[derive(Clone, Debug)]
pub enum Condition<Operand> {
    All(Vec<Self>),
    Any(Vec<Self>),
    Not(Box<Self>),
    IsNull(Expression<Operand>),
    In(Expression<Operand>, Vec<String>),
}

impl TryFrom<String> for Filter {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut parser = Parser { rest: &text, depth: 0 };
        let parsed = parser.any().and_then(|condition| match parser.rest.trim() {
            "" => Ok(Self { text: text.clone(), condition }),
            rest => Err(format!("{rest:?} is left over")),
        });
        parsed.map_err(|why| format!("in the filter, {why}; it knows =, <>, IN, IS NULL, NOT, AND and OR"))
    }
}

impl Filter {
    /// As the config has it.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn bind(&self, layout: Layout) -> Result<BoundFilter> {
        self.condition.bind(layout)
    }
}

impl Condition<Named> {
    fn bind(&self, layout: Layout) -> Result<Condition<Bound>> {
        let each = |parts: &[Self]| parts.iter().map(|part| part.bind(layout)).collect::<Result<_>>();
        Ok(match self {
            Self::All(parts) => Condition::All(each(parts)?),
            Self::Any(parts) => Condition::Any(each(parts)?),
            Self::Not(inner) => Condition::Not(Box::new(inner.bind(layout)?)),
            Self::IsNull(value) => Condition::IsNull(value.bind(layout, "the filter")?),
            Self::In(value, list) => Condition::In(value.bind(layout, "the filter")?, list.clone()),
        })
    }
}

impl Condition<Bound> {
    /// `None` is SQL's unknown.
    pub fn holds(&self, row: &Row) -> Result<Option<bool>, BadEvent> {
        let decided_by = |parts: &[Self], decisive: bool| {
            let mut result = Some(!decisive);
            for part in parts {
                match part.holds(row)? {
                    Some(outcome) if outcome == decisive => return Ok(Some(decisive)),
                    Some(_) => {}
                    None => result = None,
                }
            }
            Ok(result)
        };
        match self {
            Self::All(parts) => decided_by(parts, false),
            Self::Any(parts) => decided_by(parts, true),
            Self::Not(inner) => Ok(inner.holds(row)?.map(|outcome| !outcome)),
            Self::IsNull(value) => Ok(Some(value.evaluate(row)?.is_none())),
            Self::In(value, list) => {
                Ok(value.evaluate(row)?.map(|value| list.iter().any(|item| item.as_bytes() == &*value)))
            }
        }
    }
}

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
}

type Parsed = Result<Condition<Named>, String>;

impl Parser<'_> {
    fn any(&mut self) -> Parsed {
        self.joined("or", Self::all).map(Condition::Any)
    }

    fn all(&mut self) -> Parsed {
        self.joined("and", Self::term).map(Condition::All)
    }

    fn joined(
        &mut self,
        keyword: &str,
        part: fn(&mut Self) -> Parsed,
    ) -> Result<Vec<Condition<Named>>, String> {
        let mut parts = vec![part(self)?];
        while self.keyword(keyword) {
            parts.push(part(self)?);
        }
        Ok(parts)
    }

    fn term(&mut self) -> Parsed {
        let negated = self.keyword("not");
        if !self.symbol("(") {
            return self.comparison().map(|comparison| not_if(negated, comparison));
        }
        self.depth += 1;
        if self.depth > DEEPEST {
            return Err(format!("parentheses are nested more than {DEEPEST} deep"));
        }
        let inner = self.any()?;
        self.depth -= 1;
        self.expect(")").map(|()| not_if(negated, inner))
    }

    fn comparison(&mut self) -> Parsed {
        let (value, rest) = Expression::parse(self.rest)?;
        self.rest = rest;
        if self.keyword("is") {
            let negated = self.keyword("not");
            return self
                .keyword("null")
                .then(|| not_if(negated, Condition::IsNull(value)))
                .ok_or("IS needs NULL".into());
        }
        let mut list = Vec::new();
        let negated = self.symbol("<>") || self.symbol("!=");
        if negated || self.symbol("=") {
            self.literal(&mut list)?;
            return Ok(not_if(negated, Condition::In(value, list)));
        }
        let negated = self.keyword("not");
        if !self.keyword("in") {
            return Err("a comparison is missing".into());
        }
        self.expect("(")?;
        self.literal(&mut list)?;
        while self.symbol(",") {
            self.literal(&mut list)?;
        }
        self.expect(")").map(|()| not_if(negated, Condition::In(value, list)))
    }

    fn literal(&mut self, list: &mut Vec<String>) -> Result<(), String> {
        if let Some((text, rest)) = quoted(self.rest.trim_start(), '\'') {
            list.push(text);
            self.rest = rest;
            return Ok(());
        }
        let (bare, rest) = word(self.rest.trim_start());
        self.rest = rest;
        match bare.to_ascii_lowercase().as_str() {
            // A boolean column says t or f, and JSON true or false.
            truth @ ("true" | "false") => list.extend([truth.to_owned(), truth[..1].to_owned()]),
            number if number.parse::<i64>().is_ok() => list.push(number.to_owned()),
            _ => return Err("a value must be 'text', a whole number, true or false".into()),
        }
        Ok(())
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        let (next, rest) = word(self.rest.trim_start());
        next.eq_ignore_ascii_case(keyword).then(|| self.rest = rest).is_some()
    }

    fn symbol(&mut self, symbol: &str) -> bool {
        self.rest.trim_start().strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, symbol: &str) -> Result<(), String> {
        self.symbol(symbol).then_some(()).ok_or(format!("a {symbol} is missing"))
    }
}

fn not_if(negated: bool, condition: Condition<Named>) -> Condition<Named> {
    if negated { Condition::Not(Box::new(condition)) } else { condition }
}
