//! Cuts a document into segments, the pieces that get a label: sentences, lines, keys, values and tags.
//!
//! The tagger reads all of the text, decoded. Only spaces, invisible marks and the punctuation between values lie
//! outside every segment.

mod disguise;
mod escape;
mod field;
mod html;
mod literal;
mod mail;
mod markdown;
mod reader;
mod rewrite;
mod sentence;
mod yaml;

pub use reader::read;

use crate::span::{Bytes, Span};

/// No part is longer, so each fits in a window with context on both sides.
pub const MAX_PART_BYTES: usize = 320;

/// A value, an element or the whole document. A removal keeps the format valid if it starts and ends in one scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scope(usize);

/// What a format allows in place of a removed span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Free,
    /// Inside `value`, which has no quotes, so that a square bracket would open a list.
    Bare {
        value: Span<Bytes>,
        in_flow: bool,
    },
    /// The name of a tag or an anchor.
    Name,
    /// Inside a mail body in base64.
    Base64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// In the document as it was sent.
    pub span: Span<Bytes>,
    /// How many parts the tagger scores for it: one, unless it is an encoded blob of several sentences.
    pub parts: usize,
    /// The scopes that it starts and ends in, which differ for a tag with a partner. Syntax such as a JSON number has
    /// none: it goes only with all that is around it.
    pub scopes: Option<[Scope; 2]>,
    /// Whether it is markup or syntax.
    pub is_markup: bool,
    pub slot: Slot,
}

impl Segment {
    /// Whether it can be removed with nothing else.
    pub fn stands_alone(&self) -> bool {
        self.scopes.is_some_and(|[start, end]| start == end)
    }

    /// Whether `next` goes on in the scope where this one ends.
    pub fn runs_into(&self, next: &Self) -> bool {
        self.scopes.zip(next.scopes).is_some_and(|([_, end], [start, _])| end == start)
    }
}

/// A document as the tagger reads it.
#[derive(Default)]
pub struct Reading {
    /// The document with its escapes and disguises undone.
    pub text: String,
    /// The parts of each segment in turn, as spans of `text`.
    pub parts: Vec<Span<Bytes>>,
    pub segments: Vec<Segment>,
}
