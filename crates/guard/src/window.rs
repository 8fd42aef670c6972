//! Lays the parts of a document over overlapping windows of tokens. Each part that is wanted is labelled in exactly one.

use std::ops::Range;
use std::sync::Arc;

use edic_model::{Tokenized, Tokenizer, WordPiece};

use crate::limits::Limits;
use crate::segment::Reading;
use crate::span::{Span, Tokens};
use crate::{Result, prompt};

/// In a document's tokens.
#[derive(Clone, Copy)]
struct Layout {
    window: usize,
    /// What a window shows before the first part that it labels, and after the last.
    before: usize,
    after: usize,
}

const TAGGER: Layout = Layout { window: 512, before: 64, after: 32 };
/// An encoder has 512 positions for the query and a window, which a long part can stretch to 352.
const SCREEN: Layout = Layout { window: 288, before: 32, after: 16 };

#[derive(Clone, Debug)]
pub struct Window {
    pub tokens: Vec<u32>,
    /// The parts that lie wholly in the window, as spans of `tokens`.
    pub spans: Vec<Span<Tokens>>,
    /// The number, in the document, of the first of those parts.
    pub first_part: usize,
    /// Which of `spans` this window labels. The others are context.
    pub owned: Range<usize>,
}

impl Window {
    /// The numbers, in the document, of the parts that it labels.
    pub fn owned_parts(&self) -> Range<usize> {
        self.first_part + self.owned.start..self.first_part + self.owned.end
    }
}

/// How a model's input is made: the tagger's by a decoder's tokenizer, and the screen's by an encoder's.
#[derive(Clone)]
pub enum Framing {
    Tagger(Arc<Tokenizer>),
    Screen(Arc<WordPiece>),
}

impl Framing {
    /// What goes before each window.
    pub fn prefix(&self, query: Option<&str>) -> Result<Vec<u32>> {
        match self {
            Self::Tagger(tokenizer) => Ok(prompt::tagger(tokenizer, query)?),
            Self::Screen(pieces) => Ok(prompt::screen(pieces, query)),
        }
    }

    /// The same, for a query that is within its limit.
    pub fn checked_prefix(&self, query: Option<&str>, limits: &Limits) -> Result<Vec<u32>> {
        let prefix = self.prefix(query)?;
        limits.query_tokens().check(match self {
            Self::Tagger(_) => prefix.len(),
            Self::Screen(pieces) => pieces.encode(query.unwrap_or_default()).ids.len(),
        })?;
        Ok(prefix)
    }

    /// The numbers of the parts that `window` labels and that have a character which the model cannot tell from others.
    pub fn unspelled(&self, window: &Window) -> impl Iterator<Item = usize> {
        let is_unspelled = move |&index: &usize| match self {
            Self::Tagger(_) => false,
            Self::Screen(pieces) => window.tokens[window.spans[index].range()].contains(&pieces.unknown),
        };
        window.owned.clone().filter(is_unspelled).map(|index| window.first_part + index)
    }

    /// The windows that label the parts whose numbers are `wanted`, and those close between them.
    pub fn windows(&self, reading: &Reading, wanted: impl Fn(usize) -> bool) -> Result<Vec<Window>> {
        if !(0..reading.parts.len()).any(&wanted) {
            return Ok(Vec::new());
        }
        let Tokenized { mut ids, bytes } = self.encode(&reading.text)?;
        if ids.is_empty() {
            // A tokenizer drops the control bytes that its vocabulary lacks, and the text may have nothing else.
            ids = self.encode("?")?.ids;
        }
        let mut first = 0;
        let spans = reading.parts.iter().map(|span| {
            first += bytes[first..].iter().take_while(|token| token.end <= span.start).count();
            let count = bytes[first..].iter().take_while(|token| token.start < span.end).count();
            let start = first.min(ids.len() - 1);
            Span::new(start, start + count.max(1))
        });
        let layout = if matches!(self, Self::Tagger(_)) { TAGGER } else { SCREEN };
        Ok(layout.apply(&ids, &spans.collect::<Vec<_>>(), wanted))
    }

    fn encode(&self, text: &str) -> Result<Tokenized> {
        match self {
            Self::Tagger(tokenizer) => Ok(tokenizer.encode_with_offsets(text)?),
            Self::Screen(pieces) => Ok(pieces.encode(text)),
        }
    }
}

impl Layout {
    fn apply(self, ids: &[u32], spans: &[Span<Tokens>], wanted: impl Fn(usize) -> bool) -> Vec<Window> {
        let (mut windows, mut from) = (Vec::new(), 0);
        while let Some(next) = (from..spans.len()).find(|&part| wanted(part)) {
            let start = spans[next].start.saturating_sub(self.before);
            let limit = (start + self.window).max(spans[next].end).min(ids.len());
            let owned_until = if limit == ids.len() { limit } else { limit - self.after };
            let ending_by = |end: usize| next + 1 + spans[next + 1..].iter().take_while(|span| span.end <= end).count();
            // Past a gap that is longer than two margins, a new window is cheaper.
            let mut last = next;
            for part in (next + 1..ending_by(owned_until)).filter(|&part| wanted(part)) {
                if spans[part].start <= spans[last].end + 2 * (self.before + self.after) {
                    last = part;
                }
            }
            // The head looks at the next part, so that one is shown whole.
            let end = limit.min(spans.get(last + 1).map_or(limit, |after| after.end.max(spans[last].end + self.after)));
            let first = next - spans[..next].iter().rev().take_while(|span| span.start >= start).count();
            let visible = spans[first..ending_by(end)].iter();
            windows.push(Window {
                tokens: ids[start..end].to_vec(),
                spans: visible.map(|span| Span::new(span.start - start, span.end - start)).collect(),
                first_part: first,
                owned: next - first..last + 1 - first,
            });
            from = last + 1;
        }
        windows
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn every_wanted_part_is_labelled_once_whole_and_in_context() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for share in [1.0, 0.3, 0.02].repeat(100) {
            let (mut spans, mut len) = (Vec::new(), 0);
            for _ in 0..rng.random_range(1..200) {
                let longest = if rng.random_bool(0.05) { 320 } else { 20 };
                let start = len + rng.random_range(0..longest * 2) / 4;
                len = start + rng.random_range(1..=longest);
                spans.push(Span::new(start, len));
            }
            let ids: Vec<u32> = (0..len as u32).collect();
            let wanted: Vec<bool> = spans.iter().map(|_| rng.random_bool(share)).collect();
            let (mut labelled, Layout { window: most, before, after }) = (Vec::new(), TAGGER);
            for window in TAGGER.apply(&ids, &spans, |part| wanted[part]) {
                let (start, end) = (window.tokens[0] as usize, window.tokens[0] as usize + window.tokens.len());
                assert!(window.tokens.len() <= most);
                for index in window.owned {
                    let span = spans[window.first_part + index];
                    assert_eq!(window.tokens[window.spans[index].range()], ids[span.range()]);
                    assert!(
                        span.start - start >= before.min(span.start) && end - span.end >= after.min(len - span.end)
                    );
                    labelled.push(window.first_part + index);
                }
            }
            assert!(labelled.is_sorted_by(|a, b| a < b));
            assert!((0..spans.len()).all(|part| !wanted[part] || labelled.contains(&part)));
        }
    }
}
