//! Ranges that know their unit, so that bytes, code points and tokens cannot be mixed up.

use std::marker::PhantomData;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bytes {}
/// Unicode code points, the unit of every offset that users see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chars {}
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tokens {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span<Unit> {
    pub start: usize,
    pub end: usize,
    unit: PhantomData<Unit>,
}

impl<Unit: Copy> Span<Unit> {
    pub fn new(start: usize, end: usize) -> Self {
        Self { start, end, unit: PhantomData }
    }

    pub fn range(self) -> Range<usize> {
        self.start..self.end
    }

    pub fn len(self) -> usize {
        self.end - self.start
    }

    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    pub fn shifted(self, by: usize) -> Self {
        Self::new(self.start + by, self.end + by)
    }

    /// How much the two spans share.
    pub fn overlap(self, other: Self) -> usize {
        self.end.min(other.end).saturating_sub(self.start.max(other.start))
    }
}

/// Turns byte spans of a text into code point spans, in one walk. They must come in order, and not overlap.
pub struct CharCounter<'a> {
    text: &'a str,
    byte: usize,
    chars: usize,
}

impl<'a> CharCounter<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, byte: 0, chars: 0 }
    }

    pub fn convert(&mut self, span: Span<Bytes>) -> Span<Chars> {
        let [start, end] = [span.start, span.end].map(|byte| {
            self.chars += self.text[self.byte..byte].chars().count();
            self.byte = byte;
            self.chars
        });
        Span::new(start, end)
    }
}

/// Finds the bytes of a text's code points, by walking from the last one that was asked for.
pub struct ByteCounter<'a>(CharCounter<'a>);

impl<'a> ByteCounter<'a> {
    pub fn new(text: &'a str) -> Self {
        Self(CharCounter::new(text))
    }

    pub fn byte(&mut self, code_point: usize) -> Option<usize> {
        let CharCounter { text, byte, chars } = &mut self.0;
        while *chars < code_point {
            (*byte, *chars) = (*byte + text[*byte..].chars().next()?.len_utf8(), *chars + 1);
        }
        while *chars > code_point {
            (*byte, *chars) = (text.floor_char_boundary(*byte - 1), *chars - 1);
        }
        Some(*byte)
    }
}
