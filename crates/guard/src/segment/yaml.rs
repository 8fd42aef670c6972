//! Finds the scalars and comments of YAML.

use std::sync::LazyLock;

use regex::Regex;
use saphyr_parser::{Event, Parser, ScalarStyle};

use super::escape::Escaping;
use super::field::{Field, Role};
use crate::span::ByteCounter;

/// The fields of a text that parses as a mapping or a sequence.
///
/// So does much prose, such as "Note: call me" or a bulleted list. Unless the text is `declared` to be YAML, it
/// also needs what prose lacks: a first key in lower case, nested mappings, or a quoted or block scalar.
pub fn fields(text: &str, declared: bool) -> Option<Vec<Field>> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^[a-z_$][\w.-]*$").unwrap());
    let (mut fields, mut counter, mut end) = (Vec::new(), ByteCounter::new(text), 0);
    // For each collection that is open, whether it is a mapping and whether it is in a flow.
    let (mut open, mut keys, mut is_yaml) = (Vec::<(bool, bool)>::new(), 0, declared);
    for event in Parser::new_from_str(text) {
        let (event, span) = event.ok()?;
        let in_flow = open.last().is_some_and(|&(_, in_flow)| in_flow);
        match event {
            Event::MappingStart(..) | Event::SequenceStart(..) => {
                let is_mapping = matches!(event, Event::MappingStart(..));
                let bracket = text[past_properties(text, counter.byte(span.start.index())?)..].starts_with(['{', '[']);
                is_yaml |= is_mapping && open.iter().take(2).any(|&(outer, _)| outer);
                open.push((is_mapping, in_flow || bracket && !span.is_empty()));
            }
            Event::MappingEnd | Event::SequenceEnd => _ = open.pop(),
            Event::Scalar(value, style, ..) => {
                let (start, stop) = (counter.byte(span.start.index())?, counter.byte(span.end.index())?);
                let start = past_properties(text.get(..stop)?, start.min(stop));
                let raw = &text[start..stop];
                let below_header = || start + raw.find(['\r', '\n']).unwrap_or(raw.len())..stop;
                let (inside, escaping) = match style {
                    // A missing value is reported as a scalar, at the token beside it.
                    ScalarStyle::Plain if raw.chars().next() != value.chars().next() || value.is_empty() => continue,
                    ScalarStyle::Plain => (start..stop, Escaping::Bare { in_flow }),
                    ScalarStyle::SingleQuoted => (start + 1..start + closing(raw, '\'')?, Escaping::SingleQuoted),
                    ScalarStyle::DoubleQuoted => (start + 1..start + closing(raw, '"')?, Escaping::DoubleQuoted),
                    _ if value.trim().is_empty() => continue,
                    ScalarStyle::Literal => (below_header(), Escaping::Indented),
                    ScalarStyle::Folded => (below_header(), Escaping::Folded),
                };
                let &(in_mapping, _) = open.last()?;
                is_yaml |= style != ScalarStyle::Plain || in_mapping && keys == 0 && NAME.is_match(raw);
                keys += usize::from(in_mapping);
                fields.extend(comments(text.get(end..inside.start)?, end));
                fields.push(Field::new(inside.start, inside.end, Role::Value(escaping)));
                end = inside.end;
            }
            _ => {}
        }
    }
    (is_yaml && end > 0).then(|| fields.into_iter().chain(comments(&text[end..], end)).collect())
}

/// The parser's span of a node starts with its anchor and its tag.
fn past_properties(text: &str, start: usize) -> usize {
    static PROPERTIES: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^((!<[^\s>]*>|[&!][^\s,\[\]{}]*)\s*(#.*\s*)*)*").unwrap());
    start + PROPERTIES.find(&text[start..]).map_or(0, |found| found.len())
}

/// Where a quoted scalar closes. The parser's span can go on through a comment.
fn closing(raw: &str, quote: char) -> Option<usize> {
    static QUOTED: LazyLock<[Regex; 2]> =
        LazyLock::new(|| [r"^'([^']|'')*'", r#"^(?s)"([^"\\]|\\.)*""#].map(|pattern| Regex::new(pattern).unwrap()));
    Some(QUOTED[usize::from(quote == '"')].find(raw)?.end() - 1)
}

fn comments(syntax: &str, offset: usize) -> impl Iterator<Item = Field> {
    static COMMENT: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?:^|\s)#([^\r\n]*)").unwrap());
    let inside = COMMENT.captures_iter(syntax).filter_map(|found| found.get(1));
    inside.map(move |text| Field::new(offset + text.start(), offset + text.end(), Role::Value(Escaping::None)))
}
