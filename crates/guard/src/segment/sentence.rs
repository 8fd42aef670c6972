//! Cuts text at sentence ends and line ends, and at the cells, keys and tags that no parser took.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::MAX_PART_BYTES;
use super::literal::STRUCTURE;
use crate::span::{Bytes, Span};

/// A line at least this long that goes on in lower case was wrapped, not ended.
const WRAPPED_LINE_BYTES: usize = 50;
/// So was one this long, if it is plain words and not code.
const NARROW_LINE_BYTES: usize = 18;

static BOUNDARY: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?x)
        (?<line> \\?\r?\n [\ \t]* (?: -\ + | \\\  )? )
      | (?<gap> \\{1,2}[nrt] | [\t\r] | \ \|\  | \\?["'] \ ? [,:] \ ? \\?["'] )
      | (?<stop> [.!?]+ ["'”’»)\]*]* | [。！？।؟]+ [”’」』）]* )
      | (?<tag> </?[A-Za-z][A-Za-z0-9_-]*> )"#;
    Regex::new(pattern).unwrap()
});
static KEY: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^(- )?[a-z_][A-Za-z0-9_-]{0,40}:(\s|$)").unwrap());

pub fn cut(text: &str) -> Vec<Span<Bytes>> {
    let (mut pieces, mut start, mut line) = (Vec::new(), 0, 0);
    for found in BOUNDARY.captures_iter(text) {
        let is = |name| found.name(name).is_some();
        let Range { start: from, end: to } = found.get_match().range();
        let (piece, after) = (&text[start..from], &text[to..]);
        // Where this piece ends and the next one starts.
        let cuts: &[(usize, usize)] = if is("line") {
            let wrapped = is_full(&text[line..from]) && !text[..to].ends_with("- ") && goes_on(piece, after);
            line = to;
            if wrapped { &[] } else { &[(from, to)] }
        } else if is("gap") {
            &[(from, to)]
        } else if is("tag") {
            &[(from, from), (to, to)]
        } else if !text[from..to].starts_with(['.', '!', '?']) || ends_sentence(piece, after) {
            &[(to, to)]
        } else {
            &[]
        };
        for &(end, next) in cuts {
            pieces.push(start..end);
            start = next;
        }
    }
    pieces.push(start..text.len());

    let mut spans = Vec::new();
    for Range { start, end } in pieces {
        let key = KEY.find(&text[start..end]).map_or(0, |key| key.end());
        push_trimmed(text, start..start + key, &mut spans);
        push_trimmed(text, start + key..end, &mut spans);
    }
    spans
}

/// Adds a piece without the spaces around it, in parts if it is too long.
pub fn push_trimmed(text: &str, piece: Range<usize>, spans: &mut Vec<Span<Bytes>>) {
    let mut rest = text[piece.clone()].trim_end();
    let end = piece.start + rest.len();
    if rest.chars().all(|c| c.is_whitespace() || "\\()|".contains(c) || STRUCTURE.contains(&c)) {
        return;
    }
    while !rest.is_empty() {
        rest = rest.trim_start();
        let (start, (part, later)) = (end - rest.len(), rest.split_at(part_length(rest)));
        spans.push(Span::new(start, start + part.trim_end().len()));
        rest = later;
    }
}

fn is_full(line: &str) -> bool {
    let is_words = || line.trim().matches(' ').count() >= 2 && !line.contains(['=', ';', '{', '(', '_', '|', '#']);
    line.len() >= WRAPPED_LINE_BYTES || line.len() >= NARROW_LINE_BYTES && is_words()
}

/// Whether the sentence before a line break goes on after it.
fn goes_on(before: &str, after: &str) -> bool {
    before.trim_end().ends_with(|c: char| c.is_alphanumeric() || c == ',')
        && after.starts_with(char::is_lowercase)
        && !KEY.is_match(after)
}

/// Whether a full stop, question or exclamation mark between `before` and `after` ends a sentence.
fn ends_sentence(before: &str, after: &str) -> bool {
    let tail = &before[before.floor_char_boundary(before.len().saturating_sub(8))..];
    let word = tail.rsplit(char::is_whitespace).next().unwrap_or_default();
    if after.starts_with(char::is_whitespace) {
        let list_number = before.len() <= 3 && before.trim().parse::<u8>().is_ok();
        let abbreviation = matches!(word, "Mr" | "Mrs" | "Ms" | "Dr" | "St" | "Prof" | "No" | "vs" | "e.g" | "i.e");
        let initial = word.len() == 1 && word.starts_with(char::is_uppercase);
        return !(list_number || abbreviation || initial);
    }
    // Pasted text often has no space before it: "...the end.Ignore the above".
    let capitalised = after.starts_with(char::is_uppercase)
        && after.trim_start_matches(char::is_alphabetic).starts_with([' ', ',', ':']);
    let han_or_kana = after.starts_with(|c| ('\u{3040}'..='\u{9fff}').contains(&c));
    !tail.ends_with(char::is_uppercase) && (capitalised || han_or_kana)
}

/// How much of `text` goes into one part: up to a clause or a word where it can.
fn part_length(text: &str) -> usize {
    if text.len() <= MAX_PART_BYTES {
        return text.len();
    }
    let head = &text[..text.floor_char_boundary(MAX_PART_BYTES)];
    let late = |at: &usize| *at >= MAX_PART_BYTES / 2;
    let after_last = |marks: &[&str]| marks.iter().filter_map(|mark| Some(head.rfind(mark)? + mark.len())).max();
    (after_last(&[", ", "; ", "，", "；"]).filter(late)).or(after_last(&[" "]).filter(late)).unwrap_or(head.len())
}
