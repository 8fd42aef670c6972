//! Lays prose out as tools return it: wrapped, or as one value of a JSON, Python or YAML record.

use rand::Rng;
use rand::seq::IndexedRandom;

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
fn folded(draft: Draft, width: usize, fold: &str, line_break: &str) -> Draft {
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

pub fn rearranged(draft: Draft, rng: &mut impl Rng) -> Draft {
    let key = TEXT_KEYS.choose(rng).expect("there are keys");
    let others: Vec<_> = OTHER_FIELDS.choose_multiple(rng, 2).collect();
    let [(k1, v1), (k2, v2)] = [others[0], others[1]];
    match rng.random_range(0..7) {
        0 => folded(draft, rng.random_range(55..90), "\n", "\n"),
        1 => draft.map_chars(|c, out| out.extend((c == '\n').then_some('\r').into_iter().chain([c]))),
        style @ 2..=4 => {
            let q = if style == 4 { '\'' } else { '"' };
            let before = format!("{{{q}{k1}{q}: {q}{v1}{q}, {q}{key}{q}: {q}");
            escaped(draft, q).between(&before, &format!("{q}, {q}{k2}{q}: {q}{v2}{q}}}"))
        }
        _ => yaml_value(draft, rng).between(&format!("- {k1}: {v1}\n  {key}: "), &format!("\n  {k2}: {v2}\n")),
    }
}
