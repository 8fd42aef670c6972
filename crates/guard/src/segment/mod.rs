//! Cuts a document into segments, the pieces that get a label: sentences, lines, keys, values and tags.
//!
//! The tagger reads all of the text. Only spaces and the punctuation between values lie outside every segment.

mod field;
mod sentence;

use crate::api::Format;
use crate::span::{Bytes, Span};

/// No segment is longer, so each fits in a window with context on both sides.
pub const MAX_SEGMENT_BYTES: usize = 320;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub span: Span<Bytes>,
    /// Segments of one field can be removed as one span without harm to the structure around them.
    pub field: usize,
    /// A number or a constant of valid JSON. It holds no instruction, and removing it would break the JSON.
    pub inert: bool,
}

pub fn segment(text: &str, format: Format) -> Vec<Segment> {
    let fields = match format {
        Format::Text => vec![field::Field { span: Span::new(0, text.len()), kind: field::Kind::Prose }],
        Format::Auto | Format::Json | Format::Yaml | Format::Html => field::fields(text),
    };
    let is_json =
        text.trim_start().starts_with(['{', '[']) && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    let mut cutter = sentence::Cutter::new(text);
    let segments = fields.into_iter().enumerate().flat_map(|(index, field)| {
        let inert = is_json && field.kind == field::Kind::Bare;
        cutter.cut(field).into_iter().map(move |span| Segment { span, field: index, inert })
    });
    segments.collect()
}
