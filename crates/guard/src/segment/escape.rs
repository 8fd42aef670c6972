//! How each format spells the text of a value, and the way back to that text.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use encoding_rs::{Encoding, UTF_8};
use regex::Regex;

use super::rewrite::Rewritten;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Escaping {
    None,
    /// A string of JSON or Python.
    Backslash,
    /// A YAML scalar or a JSON number, with no quotes. A flow is the inside of brackets.
    Bare {
        in_flow: bool,
    },
    SingleQuoted,
    DoubleQuoted,
    /// A YAML scalar under `|`.
    Indented,
    /// A YAML scalar under `>`.
    Folded,
    QuotedPrintable(&'static Encoding),
    Base64(&'static Encoding),
}

const ESCAPE: &str = r"\\u[dD][89abAB]HEX{2}\\u[dD]HEX{3}|\\uHEX{4}|\\UHEX{8}|(\\xHEX{2})+|\\.";
const FOLD: &str = r"[ \t]*(\r?\n[ \t]*)+";

pub fn unescaped(source: &str, escaping: Escaping) -> Rewritten<'_> {
    static PATTERNS: LazyLock<[Regex; 6]> = LazyLock::new(|| {
        let double = format!(r"\\\r?\n[ \t]*|{ESCAPE}|{FOLD}");
        [ESCAPE, FOLD, &format!("''|{FOLD}"), &double, r"\n[ \t]+", r"=[ \t]*\r?\n|(=HEX{2}(=\r?\n)?)+"]
            .map(|pattern| Regex::new(&pattern.replace("HEX", "[0-9a-fA-F]")).unwrap())
    });
    let [escapes, folds, single, double, indents, printable] = &*PATTERNS;
    let mut text = Rewritten::new(source);
    match escaping {
        Escaping::None => {}
        Escaping::Backslash => text.replace(escapes, spelled),
        Escaping::Bare { .. } | Escaping::Folded => text.replace(folds, spelled),
        Escaping::SingleQuoted => text.replace(single, spelled),
        Escaping::DoubleQuoted => text.replace(double, spelled),
        Escaping::Indented => text.replace(indents, |_| Some("\n".into())),
        Escaping::QuotedPrintable(charset) => text.replace(printable, |run| {
            let bytes = hex::decode(run.replace(['=', ' ', '\t', '\r', '\n'], "")).ok()?;
            Some(if charset == UTF_8 { bytes_as_text(bytes) } else { charset.decode(&bytes).0.into() })
        }),
        Escaping::Base64(charset) if charset == UTF_8 => text.splice(base64_groups(source).unwrap_or_default()),
        Escaping::Base64(charset) => {
            let bytes = STANDARD.decode(source.replace(char::is_whitespace, "")).ok();
            let whole = |bytes: Vec<u8>| (0..source.trim_end().len(), charset.decode(&bytes).0.into());
            text.splice(bytes.map(whole).into_iter().collect());
        }
    }
    text
}

/// What an escape or a folded line break stands for. One that is not known stands for itself.
fn spelled(escape: &str) -> Option<String> {
    let Some(rest) = escape.strip_prefix('\\') else {
        return Some(match escape.matches('\n').count() {
            0 => "'".into(),
            1 => " ".into(),
            breaks => "\n".repeat(breaks - 1),
        });
    };
    Some(match rest {
        "n" | "N" => "\n".into(),
        "r" => "\r".into(),
        "t" => "\t".into(),
        "_" => " ".into(),
        "\"" | "'" | "\\" | "/" | " " => rest.into(),
        _ if rest.contains('\n') => String::new(),
        _ => code_points(escape).unwrap_or_else(|| escape.into()),
    })
}

/// The text of `\u`, `\U` and `\x` escapes.
pub fn code_points(escape: &str) -> Option<String> {
    let numbers = escape.split(['\\', 'u', 'U', 'x']).filter(|digits| digits.len() > 1);
    let numbers: Vec<u32> = numbers.filter_map(|digits| u32::from_str_radix(digits, 16).ok()).collect();
    match numbers[..] {
        [] => None,
        _ if escape.starts_with("\\x") => Some(bytes_as_text(numbers.iter().map(|&number| number as u8).collect())),
        [code_point] => char::from_u32(code_point).map(String::from),
        _ => String::from_utf16(&numbers.iter().map(|&unit| unit as u16).collect::<Vec<_>>()).ok(),
    }
}

/// Python and mail spell UTF-8 byte by byte, and the code points below 256 in the same way.
fn bytes_as_text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| error.as_bytes().iter().copied().map(char::from).collect())
}

/// The shortest stretches of base64 that decode to whole characters, so that one sentence can be cut from a body.
fn base64_groups(source: &str) -> Option<Vec<(std::ops::Range<usize>, String)>> {
    let digits: Vec<(usize, u8)> = source.bytes().enumerate().filter(|(_, byte)| !byte.is_ascii_whitespace()).collect();
    let (mut groups, mut text, mut pending, mut start) = (Vec::new(), String::new(), Vec::new(), 0);
    for four in digits.chunks(4) {
        STANDARD.decode_vec(four.iter().map(|&(_, digit)| digit).collect::<Vec<_>>(), &mut pending).ok()?;
        let whole = match str::from_utf8(&pending) {
            Err(error) if error.error_len().is_none() => error.valid_up_to(),
            _ => pending.len(),
        };
        text.push_str(&bytes_as_text(pending.drain(..whole).collect()));
        if pending.is_empty() {
            let end = four[four.len() - 1].0 + 1;
            groups.push((std::mem::replace(&mut start, end)..end, std::mem::take(&mut text)));
        }
    }
    pending.is_empty().then_some(groups)
}
