//! Reads the format of Java's `.properties` files.

use std::collections::BTreeMap;

const BLANKS: [char; 3] = [' ', '\t', '\x0c'];

/// Of two lines with one name, the later wins.
pub fn parse(text: &str) -> BTreeMap<String, String> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches(BLANKS));
    let mut properties = BTreeMap::new();
    while let Some(mut line) = lines.find(|line| !line.is_empty() && !line.starts_with(['#', '!'])) {
        let mut whole = String::new();
        while line.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1 {
            whole.push_str(&line[..line.len() - 1]);
            line = lines.next().unwrap_or_default();
        }
        whole.push_str(line);
        let (name, rest) = unescape(&whole, |c| matches!(c, '=' | ':') || BLANKS.contains(&c));
        let rest = rest.trim_start_matches(BLANKS);
        let value = rest.strip_prefix(['=', ':']).unwrap_or(rest).trim_start_matches(BLANKS);
        properties.insert(name, unescape(value, |_| false).0);
    }
    properties
}

/// Reads up to the first character that `ends` the text and is not escaped.
fn unescape(text: &str, ends: impl Fn(char) -> bool) -> (String, &str) {
    let (mut units, mut chars) = (Vec::new(), text.chars());
    while let Some(mut c) = chars.clone().next().filter(|&c| !ends(c)) {
        chars.next();
        if c == '\\' {
            let hex = chars.as_str().strip_prefix('u').and_then(|rest| rest.get(..4));
            if let Some(unit) = hex.and_then(|hex| u16::from_str_radix(hex, 16).ok()) {
                units.push(unit);
                chars.nth(4);
                continue;
            }
            c = match chars.next().unwrap_or(c) {
                't' => '\t',
                'n' => '\n',
                'r' => '\r',
                'f' => '\x0c',
                other => other,
            };
        }
        units.extend_from_slice(c.encode_utf16(&mut [0; 2]));
    }
    (String::from_utf16_lossy(&units), chars.as_str())
}

#[cfg(test)]
mod tests {
    #[test]
    fn lines_are_read_as_java_reads_them() {
        let text = "# c\\\r\n a = 1\n!x\nb:2\rc 3\nlist=x,\\\n   y\nk\\:\\ y=\\u00e9\\ud83d\\ude00\\t\\\\\na=4=5\nbare";
        let read: Vec<_> = super::parse(text).iter().map(|(name, value)| format!("{name}|{value}")).collect();
        assert_eq!(read, ["a|4=5", "b|2", "bare|", "c|3", "k: y|é😀\t\\", "list|x,y"]);
    }
}
