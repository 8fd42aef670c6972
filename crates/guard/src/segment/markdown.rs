//! Finds the table cells and code fences of Markdown. Its other marks are read with the text that they mark.

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag};

use super::escape::Escaping;
use super::field::{Field, Role, amid_text};

pub fn fields(text: &str) -> Vec<Field> {
    let mut fields: Vec<Field> = Vec::new();
    let marked = text.contains('\n') && text.contains(['|', '`', '~']);
    for (event, range) in Parser::new_ext(if marked { text } else { "" }, Options::ENABLE_TABLES).into_offset_iter() {
        let in_order = fields.last().is_none_or(|last| last.span.end <= range.start);
        let Some(raw) = text.get(range.clone()).filter(|_| in_order) else { continue };
        match event {
            Event::Start(Tag::TableCell) => {
                fields.push(Field::new(range.start, range.end, Role::Value(Escaping::None)))
            }
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(_))) => {
                let raw = raw.trim_end();
                let (Some(first), Some(last)) = (raw.find('\n'), raw.rfind('\n')) else { continue };
                if raw[last..].trim_start().chars().all(|c| c == '`' || c == '~') {
                    let [first, last, end] = [first, last, raw.len()].map(|at| range.start + at);
                    fields.push(Field::new(range.start, first, Role::Opens));
                    fields.push(Field::new(first, last, Role::Value(Escaping::None)));
                    fields.push(Field::new(last, end, Role::Closes));
                }
            }
            _ => {}
        }
    }
    amid_text(fields, text.len())
}
