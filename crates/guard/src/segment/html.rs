//! Finds the tags, attribute values and comments of HTML, in a page or among other text.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::LazyLock;

use html5gum::Tokenizer;
use html5gum::emitters::callback::{CallbackEmitter, CallbackEvent};
use regex::bytes::Regex;

use super::escape::Escaping;
use super::field::{Field, Role, amid_text};

#[derive(Default)]
struct Tag {
    name: Vec<u8>,
    span: Range<usize>,
    values: Vec<Range<usize>>,
    ends: bool,
    has_partner: bool,
}

pub fn is_page(text: &str) -> bool {
    static START: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?i)^\s*<(!doctype|html|\?xml)").unwrap());
    START.is_match(text.as_bytes())
}

pub fn fields(text: &str) -> Vec<Field> {
    let mut tags = if text.contains('<') { tags(text) } else { Vec::new() };
    pair(&mut tags);
    let mut fields = Vec::new();
    for Tag { span, values, ends, has_partner, .. } in tags {
        let (Some(first), Some(last)) = (values.first(), values.last()) else {
            let role = if ends { Role::Closes } else { Role::Opens };
            fields.push(Field::new(span.start, span.end, if has_partner { role } else { Role::Alone }));
            continue;
        };
        fields.push(Field::new(span.start, first.start, Role::Opens));
        for (index, value) in values.iter().enumerate() {
            fields.push(Field::new(value.start, value.end, Role::Value(Escaping::None)));
            fields.extend(values.get(index + 1).map(|next| Field::new(value.end, next.start, Role::Inside)));
        }
        fields.push(Field::new(last.end, span.end, if has_partner { Role::Inside } else { Role::Closes }));
    }
    amid_text(fields, text.len())
}

/// Comments count as tags with one value. What only looks like a tag, such as `<a@example.com>`, is left as text.
fn tags(text: &str) -> Vec<Tag> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^[a-z][a-z0-9_:-]*$").unwrap());
    let mut tag = Tag::default();
    let mut emitter = CallbackEmitter::new(|event: CallbackEvent, span: html5gum::Span<usize>| {
        let span = span.start..span.end;
        match event {
            CallbackEvent::OpenStartTag { name } => {
                tag = Tag { name: name.into(), span, ..Tag::default() };
                return None;
            }
            CallbackEvent::AttributeValue { .. } => {
                tag.values.push(span);
                return None;
            }
            CallbackEvent::CloseStartTag { .. } => tag.span.end = span.end,
            CallbackEvent::EndTag { name } => tag = Tag { name: name.into(), span, ends: true, ..Tag::default() },
            CallbackEvent::Comment { .. } => {
                let inside = text.get(span.clone())?.strip_prefix("<!--")?.strip_suffix("-->")?;
                let values = Vec::from([span.start + 4..span.start + 4 + inside.len(); 1]);
                return Some(Tag { span, values, ..Tag::default() });
            }
            _ => return None,
        }
        Some(std::mem::take(&mut tag)).filter(|tag| NAME.is_match(&tag.name))
    });
    emitter.naively_switch_states(true);
    let mut end = 0;
    // The tokenizer's spans are not exact in every broken tag. Such a tag is left as text too.
    let is_sound = |Tag { span, values, .. }: &Tag| {
        let inner = values.iter().flat_map(|value| [value.start, value.end]);
        let edges: Vec<usize> = [end, span.start, span.start + 1].into_iter().chain(inner).collect();
        let sound = text.get(span.clone()).is_some_and(|tag| tag.starts_with('<') && tag.ends_with('>'))
            && edges.is_sorted()
            && edges.iter().all(|&edge| edge < span.end && text.is_char_boundary(edge));
        end = if sound { span.end } else { end };
        sound
    };
    Tokenizer::new_with_emitter(text, emitter).flatten().filter(is_sound).collect()
}

/// Pairs each end tag with the last open start tag of its name. Those that it skips, such as `<br>`, get no partner.
fn pair(tags: &mut [Tag]) {
    let (mut open, mut counts) = (Vec::<usize>::new(), HashMap::<Vec<u8>, usize>::new());
    for index in 0..tags.len() {
        let count = counts.entry(tags[index].name.clone()).or_default();
        if !tags[index].ends {
            *count += 1;
            open.push(index);
        } else if *count > 0 {
            while let Some(start) = open.pop() {
                counts.entry(tags[start].name.clone()).and_modify(|count| *count -= 1);
                if tags[start].name == tags[index].name {
                    (tags[start].has_partner, tags[index].has_partner) = (true, true);
                    break;
                }
            }
        }
    }
}
