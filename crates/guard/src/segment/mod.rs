//! Cuts a document into segments, the pieces that get a label: sentences, lines, keys, values and tags.
//!
//! The tagger reads all of the text, decoded. Only spaces, invisible marks and the punctuation between values lie
//! outside every segment.

mod disguise;
mod field;
mod rewrite;
mod sentence;

use crate::api::Format;
use crate::span::{Bytes, Span};

/// No part is longer, so each fits in a window with context on both sides.
pub const MAX_PART_BYTES: usize = 320;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// In the document as it was sent.
    pub span: Span<Bytes>,
    /// How many parts the tagger scores for it: one, unless it is an encoded blob of several sentences.
    pub parts: usize,
    /// Segments of one field can be removed as one span without harm to the structure around them.
    pub field: usize,
    /// A number or a constant of valid JSON that encodes no text. Removing it would only break the JSON.
    pub inert: bool,
}

/// A document as the tagger reads it.
#[derive(Default)]
pub struct Reading {
    /// The document with its disguises undone.
    pub text: String,
    /// The parts of each segment in turn, as spans of `text`.
    pub parts: Vec<Span<Bytes>>,
    pub segments: Vec<Segment>,
}

pub fn read(document: &str, format: Format) -> Reading {
    let fields = match format {
        Format::Text => vec![field::Field { span: Span::new(0, document.len()), kind: field::Kind::Prose }],
        Format::Auto | Format::Json | Format::Yaml | Format::Html => field::fields(document),
    };
    let is_json = document.trim_start().starts_with(['{', '['])
        && serde_json::from_str::<serde::de::IgnoredAny>(document).is_ok();
    let (mut reading, mut cutter, mut copied) = (Reading::default(), sentence::Cutter::default(), 0);
    for (index, field) in fields.into_iter().enumerate() {
        reading.text.push_str(&document[copied..field.span.start]);
        let decoded = disguise::undisguised(&document[field.span.range()]);
        for part in cutter.cut(&decoded.text, field.kind) {
            reading.parts.push(part.shifted(reading.text.len()));
            let span = decoded.source(part).shifted(field.span.start);
            match reading.segments.last_mut().filter(|last| span.start < last.span.end) {
                Some(last) => (last.span.end, last.parts) = (span.end, last.parts + 1),
                None => {
                    let inert =
                        is_json && field.kind == field::Kind::Bare && decoded.text == document[field.span.range()];
                    reading.segments.push(Segment { span, parts: 1, field: index, inert });
                }
            }
        }
        reading.text.push_str(&decoded.text);
        copied = field.span.end;
    }
    reading.text.push_str(&document[copied..]);
    reading
}
