//! What every parser gives: the fields of a text, in order. What lies between them is syntax.

use super::escape::Escaping;
use crate::span::{Bytes, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Text that runs on from the text around it.
    Text,
    /// A value, comment or cell. A removal that starts in it ends in it.
    Value(Escaping),
    /// Markup that can only be removed together with its partner and all that lies between them.
    Opens,
    Closes,
    /// Markup in the middle of a tag, which goes only when the whole tag does.
    Inside,
    /// Markup with no partner.
    Alone,
    /// Syntax that can hold no text, such as numbers and constants.
    Fixed,
}

#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub span: Span<Bytes>,
    pub role: Role,
}

impl Field {
    pub fn new(start: usize, end: usize, role: Role) -> Self {
        Self { span: Span::new(start, end), role }
    }
}

/// `fields`, with the rest of a text of `len` bytes between them as text.
pub fn amid_text(fields: Vec<Field>, len: usize) -> Vec<Field> {
    let (mut all, mut from) = (Vec::new(), 0);
    for field in fields {
        all.extend([Field::new(from, field.span.start, Role::Text), field]);
        from = field.span.end;
    }
    all.push(Field::new(from, len, Role::Text));
    all
}
