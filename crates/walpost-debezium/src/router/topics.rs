//! From a row's route value to its topic, as Connect's `RegexRouter` goes.

use foldhash::HashMap;
use regex::Regex;

use crate::config::Route;

#[derive(Clone, Debug)]
pub struct Topics {
    rules: Vec<Rule>,
    known: HashMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Rule {
    whole: Regex,
    search: Regex,
    /// In the syntax of the `regex` crate.
    replacement: String,
}

impl Topics {
    /// Bounds the memory, should a column hold a new value in each row.
    const REMEMBERED: usize = 4096;

    pub fn new(routes: &[Route]) -> Result<Self, String> {
        Ok(Self { rules: routes.iter().map(Rule::new).collect::<Result<_, _>>()?, known: HashMap::default() })
    }

    pub fn write(&mut self, route: &str, topic: &mut String) {
        if let Some(known) = self.known.get(route) {
            return topic.push_str(known);
        }
        route.clone_into(topic);
        let remember = self.known.len() < Self::REMEMBERED && route.len() < 1024;
        for (at, rule) in self.rules.iter().enumerate() {
            if rule.whole.is_match(topic) {
                // The second search is not anchored, so its hit can be shorter.
                *topic = rule.search.replace(topic, &rule.replacement).into_owned();
            } else if at == 0 && remember {
                tracing::warn!(
                    "the route {route:?} does not match {}, so it is the topic's name",
                    rule.search
                );
            }
        }
        if remember {
            self.known.insert(route.into(), topic.clone());
        }
    }
}

/// A regex that must match all of a text, as with Java's `matches`.
pub fn whole(pattern: &str) -> Result<Regex, String> {
    compile(pattern).and_then(|_| compile(&format!("^(?:{pattern})$")))
}

fn compile(pattern: &str) -> Result<Regex, String> {
    // `\Q` and `\E` enclose literal text.
    let mut parts = pattern.split("\\Q");
    let mut translated = parts.next().unwrap_or_default().to_owned();
    for (literal, rest) in parts.map(|part| part.split_once("\\E").unwrap_or((part, ""))) {
        translated += &(regex::escape(literal) + rest);
    }
    Regex::new(&translated).map_err(|error| {
        let error = error.to_string();
        format!(
            "the regex {pattern:?} cannot be used: {}",
            error.rsplit("error: ").next().unwrap_or_default()
        )
    })
}

impl Rule {
    pub fn new(Route { regex, replacement }: &Route) -> Result<Self, String> {
        let search = compile(regex)?;
        let wrong = |why: &str| format!("the replacement {replacement:?} {why}");
        let (mut translated, mut chars) = (String::new(), replacement.chars().peekable());
        while let Some(c) = chars.next() {
            let group = match (c, chars.peek()) {
                ('$', Some('{')) => {
                    let name: String = chars.by_ref().skip(1).take_while(|&c| c != '}').collect();
                    search.capture_names().position(|known| known == Some(&name))
                }
                ('$', Some('0'..='9')) => {
                    // Java takes further digits as long as there is such a group.
                    let longer = |number, digit: &char| Some(number * 10 + digit.to_digit(10)? as usize);
                    let exists = |number: &usize| *number < search.captures_len();
                    let mut number = None;
                    while let Some(next) =
                        chars.peek().and_then(|digit| longer(number.unwrap_or(0), digit)).filter(exists)
                    {
                        number = chars.next().and(Some(next));
                    }
                    number
                }
                ('$', _) => return Err(wrong("has a $ that is followed by no group")),
                _ => {
                    let literal =
                        if c == '\\' { chars.next().ok_or_else(|| wrong("ends in a \\"))? } else { c };
                    translated.extend(std::iter::repeat_n(literal, if literal == '$' { 2 } else { 1 }));
                    continue;
                }
            };
            let group = group.ok_or_else(|| wrong(&format!("names a group that {regex:?} does not have")))?;
            translated += &format!("${{{group}}}");
        }
        Ok(Self { whole: whole(regex)?, search, replacement: translated })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topic(regex: &str, replacement: &str, route: &str) -> Result<String, String> {
        let mut topic = String::new();
        Topics::new(&[Route { regex: regex.into(), replacement: replacement.into() }])?
            .write(route, &mut topic);
        Ok(topic)
    }

    #[test]
    fn routes_are_replaced_as_java_replaces_them() {
        assert_eq!(topic("(Order|OrderLine)", "t.$1.x", "OrderLine").unwrap(), "t.Order.xLine");
        assert_eq!(topic("(.*)", "$1_v$10\\$", "a").unwrap(), "a_va0$");
        assert_eq!(topic(r"\Qa.\E(b)?(.*)", "$1$2", "a.c").unwrap(), "c");
        assert_eq!(topic("a", "x", "ab").unwrap(), "ab");
    }

    #[test]
    fn mistakes_are_found_before_the_first_row() {
        assert!(topic("(.*)", "${routedByValue}", "a").unwrap_err().contains("names a group"));
        assert!(topic("(.*)", "$2", "a").unwrap_err().contains("names a group"));
        assert!(topic("(?!a).*", "x", "a").unwrap_err().contains("look-around"));
    }
}
