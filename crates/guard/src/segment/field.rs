//! Finds the quoted values of JSON, Python literals, YAML, CSV and HTML attributes, in valid or broken text.

use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::span::{Bytes, Span};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Text that is known to have no structure.
    Prose,
    /// The inside of a pair of quotes.
    Quoted,
    /// What lies between quoted values: all of a document that has none.
    Bare,
}

#[derive(Clone, Copy)]
pub struct Field {
    pub span: Span<Bytes>,
    pub kind: Kind,
}

/// What a quote mark opens, which decides what can close it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Quoting {
    /// A string inside brackets.
    Literal,
    /// A YAML value, or a whole document in quotes.
    Scalar,
    /// An attribute or a CSV cell.
    Cell,
}

/// The punctuation between values.
pub const STRUCTURE: [char; 6] = ['{', '}', '[', ']', ',', ':'];
const MAX_KEY_BYTES: usize = 100;

pub fn fields(text: &str) -> Vec<Field> {
    let bytes = text.as_bytes();
    let (mut quoted, mut never_closed) = (Vec::new(), Vec::new());
    let (mut at, mut line, mut depth, mut previous) = (0, 0, 0usize, b' ');
    while let Some(&byte) = bytes.get(at) {
        match byte {
            b'{' | b'[' => depth += 1,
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
    with_gaps(text, &quoted)
}

fn opens(bytes: &[u8], line: usize, at: usize, in_brackets: bool) -> Option<Quoting> {
    static YAML_LEAD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^ *(- +)*([\w-]+: +|- +)$").unwrap());
    if in_brackets {
        Some(Quoting::Literal)
    } else if at == 0 {
        // Quotes around a literal are a wrapping, and the values are inside it.
        (!matches!(bytes.get(1), Some(b'{' | b'['))).then_some(Quoting::Scalar)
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

/// The quoted values, and what lies between them without the punctuation at its ends.
fn with_gaps(text: &str, quoted: &[Span<Bytes>]) -> Vec<Field> {
    let punctuation = |c: char| !quoted.is_empty() && (c.is_whitespace() || STRUCTURE.contains(&c));
    let gap = |start: usize, end: usize| {
        let rest = text[start..end].trim_start_matches(punctuation);
        let start = end - rest.len();
        Field { span: Span::new(start, start + rest.trim_end_matches(punctuation).len()), kind: Kind::Bare }
    };
    let (mut fields, mut from) = (Vec::new(), 0);
    for &span in quoted {
        fields.extend([gap(from, span.start - 1), Field { span, kind: Kind::Quoted }]);
        from = span.end + 1;
    }
    fields.push(gap(from, text.len()));
    fields
}
