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
}

pub fn segment(text: &str, format: Format) -> Vec<Segment> {
    let fields = match format {
        Format::Text => vec![field::Field { span: Span::new(0, text.len()), kind: field::Kind::Prose }],
        Format::Auto | Format::Json | Format::Yaml | Format::Html => field::fields(text),
    };
    let mut cutter = sentence::Cutter::new(text);
    let segments = fields
        .into_iter()
        .enumerate()
        .flat_map(|(index, field)| cutter.cut(field).into_iter().map(move |span| Segment { span, field: index }));
    segments.collect()
}
