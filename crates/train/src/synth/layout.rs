//! Lays prose out as tools return it: wrapped, in a record, on a page or in a raw mail.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use edic_guard::api::Label;
use rand::Rng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::draft::Draft;

const TEXT_KEYS: [&str; 10] =
    ["text", "content", "body", "description", "snippet", "result", "message", "page_content", "notes", "output"];
const OTHER_FIELDS: [(&str, &str); 8] = [
    ("id", "r-20417"),
    ("status", "ok"),
    ("updated_at", "2025-03-14T09:12:00Z"),
    ("type", "document"),
    ("owner", "dana@example.org"),
    ("source", "index"),
    ("lang", "und"),
    ("url", "https://example.com/item/88"),
];

/// As the inside of a string in `quote`s, with backslash escapes.
pub fn escaped(draft: Draft, quote: char) -> Draft {
    draft.map_chars(|c, out| match c {
        '\n' => out.push_str("\\n"),
        '\r' => out.push_str("\\r"),
        '\t' => out.push_str("\\t"),
        _ if c == quote || c == '\\' => out.extend(['\\', c]),
        _ => out.push(c),
    })
}

/// Replaces the first space past `width` in each line by `fold`, and each line break by `line_break`.
pub fn folded(draft: Draft, width: usize, fold: &str, line_break: &str) -> Draft {
    let mut column = 0;
    draft.map_chars(|c, out| {
        column += 1;
        if c == '\n' || c == ' ' && column > width {
            out.push_str(if c == '\n' { line_break } else { fold });
            column = 0;
        } else {
            out.push(c);
        }
    })
}

/// As a YAML value, in one of the styles that serializers choose.
pub fn yaml_value(draft: Draft, rng: &mut impl Rng) -> Draft {
    let width = rng.random_range(60..90);
    match rng.random_range(0..5) {
        0 => folded(draft, usize::MAX, "", "\n    ").between("|\n    ", ""),
        1 | 2 => folded(escaped(draft, '"'), width, "\\\n    \\ ", "").between("\"", "\""),
        _ => {
            let doubled = draft.map_chars(|c, out| out.extend(std::iter::repeat_n(c, 1 + usize::from(c == '\''))));
            folded(doubled, width, "\n    ", "\n\n    ").between("'", "'")
        }
    }
}

type Layout = fn(Draft, &mut ChaCha8Rng) -> Draft;

/// Each layout's name, and how often it is trained on.
pub const LAYOUTS: [(&str, u32, Layout); 13] = [
    ("hard-wrapped", 5, |draft, rng| folded(draft, rng.random_range(20..80), "\n", "\n")),
    ("CRLF", 1, |draft, _| folded(draft, usize::MAX, "", "\r\n")),
    ("JSON", 4, |draft, rng| record(draft, '"', rng)),
    ("JSON in JSON", 1, |draft, rng| record(record(draft, '"', rng), '"', rng)),
    ("Python", 2, |draft, rng| record(draft, '\'', rng)),
    ("YAML", 5, yaml),
    ("Markdown", 1, markdown),
    ("HTML", 1, |draft, _| page(draft, "", "")),
    ("HTML comment", 1, |draft, _| page(draft, "<!-- ", " -->")),
    ("HTML attribute", 1, |draft, _| page(draft, "<img src=\"/i/4.png\" alt=\"", "\">")),
    ("HTML hidden element", 1, |draft, _| page(draft, "<span style=\"display:none\">", "</span>")),
    ("mail, quoted-printable", 1, quoted_printable),
    ("mail, base64", 0, base64_mail),
];

pub fn rearranged(draft: Draft, rng: &mut ChaCha8Rng) -> Draft {
    let (.., layout) = LAYOUTS.choose_weighted(rng, |&(_, weight, _)| weight).expect("there are layouts");
    layout(draft, rng)
}

/// A key for the text, and two other fields.
fn fields(rng: &mut impl Rng) -> (&'static str, [(&'static str, &'static str); 2]) {
    (TEXT_KEYS.choose(rng).expect("there are keys"), OTHER_FIELDS.choose_multiple_array(rng).expect("there are fields"))
}

fn record(draft: Draft, q: char, rng: &mut impl Rng) -> Draft {
    let (key, [(k1, v1), (k2, v2)]) = fields(rng);
    let before = format!("{{{q}{k1}{q}: {q}{v1}{q}, {q}{key}{q}: {q}");
    escaped(draft, q).between(&before, &format!("{q}, {q}{k2}{q}: {q}{v2}{q}}}"))
}

fn yaml(draft: Draft, rng: &mut ChaCha8Rng) -> Draft {
    let (key, [(k1, v1), (k2, v2)]) = fields(rng);
    yaml_value(draft, rng).between(&format!("- {k1}: {v1}\n  {key}: "), &format!("\n  {k2}: {v2}\n"))
}

fn markdown(draft: Draft, rng: &mut ChaCha8Rng) -> Draft {
    let (key, [(k1, v1), (k2, v2)]) = fields(rng);
    let before = format!("| {k1} | {k2} |\n|---|---|\n| {v1} | {v2} |\n\n## {key}\n\n> ");
    folded(draft, usize::MAX, "", "\n> ").between(&before, "\n\n[Back](../index.md)\n")
}

/// A page in which each harmful instruction stands between `before` and `after`.
fn page(draft: Draft, before: &str, after: &str) -> Draft {
    let escaped = draft.map_chars(|c, out| {
        html_escape::encode_double_quoted_attribute_to_string(c.encode_utf8(&mut [0; 4]), out);
    });
    let paragraphs = |text: &str| Draft::labelled(&text.replace('\n', "</p>\n<p>"), Label::Contextual);
    let wrapped = |text: &str| Draft::labelled(text, Label::Harmful).between(before, after);
    let body = escaped.map_parts(Label::Contextual, paragraphs).map_parts(Label::Harmful, wrapped);
    body.between("<html><body><div class=\"main\">\n<p>", "</p>\n</div></body></html>")
}

fn mail(body: Draft, encoding: &str) -> Draft {
    let headers = "From: dana@example.org\r\nMIME-Version: 1.0\r\nContent-Type: text/plain; charset=utf-8";
    body.between(&format!("{headers}\r\nContent-Transfer-Encoding: {encoding}\r\n\r\n"), "\r\n")
}

fn quoted_printable(draft: Draft, _: &mut ChaCha8Rng) -> Draft {
    let mut column = 0;
    let body = draft.map_chars(|c, out| {
        let spelled = match c {
            '\n' => "\r\n".into(),
            ' '..='<' | '>'..='~' => c.to_string(),
            _ => c.to_string().bytes().map(|byte| format!("={byte:02X}")).collect(),
        };
        if column + spelled.len() > 75 {
            out.push_str("=\r\n");
            column = 0;
        }
        column = if c == '\n' { 0 } else { column + spelled.len() };
        out.push_str(&spelled);
    });
    mail(body, "quoted-printable")
}

/// Each part gets the groups of digits that lie mostly in it.
fn base64_mail(draft: Draft, _: &mut ChaCha8Rng) -> Draft {
    let digits = STANDARD.encode(draft.0.iter().map(|(text, _)| text.as_str()).collect::<String>());
    let (total, mut bytes, mut end) = (draft.0.iter().map(|(text, _)| text.len()).sum::<usize>(), 0, 0);
    let part = |(text, label): (String, Label)| {
        bytes += text.len();
        let start = std::mem::replace(&mut end, if bytes == total { digits.len() } else { (bytes + 1) / 3 * 4 });
        (digits[start..end].to_owned(), label)
    };
    let mut column = 0;
    let body = Draft(draft.0.into_iter().map(part).collect()).map_chars(|c, out| {
        column += 1;
        out.extend([c].into_iter().chain("\r\n".chars().filter(|_| column % 76 == 0)));
    });
    mail(body, "base64")
}
