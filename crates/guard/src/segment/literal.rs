//! Finds the strings of JSON and of Python literals, and quoted values in other text.
//!
//! No parser serves here. What `str()` prints is often not Python (`<Status.OK: 1>`), and tools cut JSON short.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::escape::Escaping;
use super::field::{Field, Role};
use crate::span::{Bytes, Span};

/// What a quote mark opens, which decides what can close it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Quoting {
    /// A string inside brackets.
    Literal,
    /// A YAML value, or a whole document in quotes.
    Scalar,
    /// A keyword argument or a CSV cell.
    Cell,
}

/// The punctuation between values.
pub const STRUCTURE: [char; 6] = ['{', '}', '[', ']', ',', ':'];
const MAX_KEY_BYTES: usize = 100;

/// The fields of JSON, or of a text that starts as a literal does and has a string in it.
pub fn fields(text: &str) -> Option<Vec<Field>> {
    static CONSTANTS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^(?i-u:[-+.\s\d{}\[\](),:]|\de|true|false|null|none)*$").unwrap());
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?-u)-?\d[-+.\deE]*").unwrap());
    let is_json = serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    let strings = (is_json || text.trim_start().starts_with(['{', '[', '(', '"', '\''])).then(|| quoted(text))?;
    if !is_json && (strings.is_empty() || has_words_outside(text, &strings)) {
        return None;
    }
    let mut fields = Vec::new();
    for (Span { mut start, end, .. }, is_string) in with_gaps(text, &strings) {
        let bytes = &text.as_bytes()[start..end];
        if is_string {
            fields.push(Field::new(start, end, Role::Value(Escaping::Backslash)));
        } else if CONSTANTS.is_match(bytes) {
            // A number this long can be text in hex.
            let gap = start;
            for number in NUMBER.find_iter(bytes).filter(|number| number.len() >= 24) {
                fields.push(Field::new(start, gap + number.start(), Role::Fixed));
                start = gap + number.end();
                fields.push(Field::new(gap + number.start(), start, Role::Value(Escaping::Bare { in_flow: true })));
            }
            fields.push(Field::new(start, end, Role::Fixed));
        } else {
            fields.push(Field::new(start, end, Role::Value(Escaping::None)));
        }
    }
    Some(fields)
}

/// Words outside every bracket and string are prose that only starts as a literal does, such as a Markdown link.
fn has_words_outside(text: &str, strings: &[Span<Bytes>]) -> bool {
    let starts = [0].into_iter().chain(strings.iter().map(|string| string.end));
    let ends = strings.iter().map(|string| string.start).chain([text.len()]);
    let mut depth = 0;
    starts.zip(ends).flat_map(|(start, end)| text[start..end].chars()).any(|c| {
        depth += i32::from("{[(".contains(c)) - i32::from("}])".contains(c));
        depth <= 0 && c.is_alphabetic()
    })
}

/// The fields of a value that holds a literal in its turn. Text that only stands in quotes is not one.
pub fn nested(text: &str) -> Option<Vec<Field>> {
    let is_quotation = text.trim_start().starts_with(['"', '\'']) && !text.trim_start()[1..].starts_with(['{', '[']);
    if is_quotation || !text.contains(['"', '\'']) { None } else { fields(text) }
}

/// Other text is cut at its quoted values, which a removal may run across.
pub fn in_text(text: &str) -> Vec<Field> {
    let strings = quoted(text);
    if strings.is_empty() {
        return vec![Field::new(0, text.len(), Role::Text)];
    }
    with_gaps(text, &strings).into_iter().map(|(span, _)| Field { span, role: Role::Text }).collect()
}

fn quoted(text: &str) -> Vec<Span<Bytes>> {
    let (bytes, is_tuple) = (text.as_bytes(), text.trim_start().starts_with('('));
    let (mut quoted, mut never_closed) = (Vec::new(), Vec::new());
    let (mut at, mut line, mut depth, mut previous) = (0, 0, 0usize, b' ');
    while let Some(&byte) = bytes.get(at) {
        match byte {
            b'{' | b'[' => depth += 1,
            b'(' if is_tuple => depth += 1,
            b')' if is_tuple => depth = depth.saturating_sub(1),
            b'}' | b']' => depth = depth.saturating_sub(1),
            b'\n' => line = at + 1,
            b'"' | b'\'' => {
                let in_brackets = depth > 0 && b"{[,:(".contains(&previous);
                // A search that failed once would fail again: remembering it keeps the time linear.
                let quoting = opens(bytes, line, at, in_brackets).filter(|&q| !never_closed.contains(&(byte, q)));
                match quoting.map(|quoting| closing(bytes, at, quoting).ok_or(quoting)) {
                    Some(Ok(end)) => {
                        quoted.push(Span::new(at + 1, end));
                        at = end;
                    }
                    Some(Err(quoting)) => never_closed.push((byte, quoting)),
                    None => {}
                }
            }
            _ => {}
        }
        previous = if byte.is_ascii_whitespace() { previous } else { byte };
        at += 1;
    }
    quoted
}

fn opens(bytes: &[u8], line: usize, at: usize, in_brackets: bool) -> Option<Quoting> {
    static YAML_LEAD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^ *(- +)*([\w-]+: +|- +)$").unwrap());
    if in_brackets {
        Some(Quoting::Literal)
    } else if bytes[..at].iter().rev().all(u8::is_ascii_whitespace) {
        // Quotes around a literal are a wrapping, and the values are inside it.
        let wraps = matches!(bytes.get(at + 1), Some(b'{' | b'['));
        (!wraps || serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_ok()).then_some(Quoting::Scalar)
    } else if at - line <= MAX_KEY_BYTES && YAML_LEAD.is_match(&bytes[line..at]) {
        Some(Quoting::Scalar)
    } else {
        b"=,".contains(&bytes[at - 1]).then_some(Quoting::Cell)
    }
}

/// Where the quote at `open` closes. A mark that is followed by more of the sentence is part of the value.
fn closing(bytes: &[u8], open: usize, quoting: Quoting) -> Option<usize> {
    let mut at = open + 1;
    while let Some(&byte) = bytes.get(at) {
        if byte == bytes[open] {
            let after = &bytes[at + 1..];
            let closes = match quoting {
                Quoting::Literal => after.trim_ascii_start().first().is_none_or(|next| b",:}])".contains(next)),
                Quoting::Scalar => after.iter().find(|&&next| next != b' ').is_none_or(|next| b"\r\n".contains(next)),
                Quoting::Cell => true,
            };
            if closes {
                return Some(at);
            }
        }
        at += if byte == b'\\' { 2 } else { 1 };
    }
    None
}

/// The strings, and what lies between them without the punctuation at its ends. The flag is set for a string.
fn with_gaps(text: &str, strings: &[Span<Bytes>]) -> Vec<(Span<Bytes>, bool)> {
    let punctuation = |c: char| c.is_whitespace() || STRUCTURE.contains(&c);
    let gap = |start: usize, end: usize| {
        let rest = text[start..end].trim_start_matches(punctuation);
        let start = end - rest.len();
        (Span::new(start, start + rest.trim_end_matches(punctuation).len()), false)
    };
    let (mut all, mut from) = (Vec::new(), 0);
    for &span in strings {
        all.extend([gap(from, span.start - 1), (span, true)]);
        from = span.end + 1;
    }
    all.push(gap(from, text.len()));
    all
}
