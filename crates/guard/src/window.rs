//! Lays the parts of a document over overlapping windows of tokens. Each part is labelled in exactly one window.

use std::ops::Range;

use edic_model::Tokenizer;

use crate::Result;
use crate::segment::Reading;
use crate::span::{Span, Tokens};

/// Document tokens in a window.
const WINDOW: usize = 512;
/// Tokens that a window shows before the first part it labels, and after the last.
const BEFORE: usize = 64;
const AFTER: usize = 32;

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

pub fn windows(tokenizer: &Tokenizer, reading: &Reading) -> Result<Vec<Window>> {
    let tokenized = tokenizer.encode_with_offsets(&reading.text)?;
    let mut ids = tokenized.ids;
    if ids.is_empty() {
        // A tokenizer drops the control bytes that its vocabulary lacks, and the text may have nothing else.
        ids = tokenizer.encode("\u{fffd}")?;
    }
    let mut first = 0;
    let spans = reading.parts.iter().map(|span| {
        first += tokenized.bytes[first..].iter().take_while(|token| token.end <= span.start).count();
        let count = tokenized.bytes[first..].iter().take_while(|token| token.start < span.end).count();
        let start = first.min(ids.len() - 1);
        Span::new(start, start + count.max(1))
    });
    Ok(lay_out(&ids, &spans.collect::<Vec<_>>()))
}

fn lay_out(ids: &[u32], spans: &[Span<Tokens>]) -> Vec<Window> {
    let (mut windows, mut next) = (Vec::new(), 0);
    while let Some(span) = spans.get(next) {
        let start = span.start.saturating_sub(BEFORE);
        let end = (start + WINDOW).max(span.end).min(ids.len());
        let owned_until = if end == ids.len() { end } else { end - AFTER };
        let ending_by = |limit: usize| next + 1 + spans[next + 1..].iter().take_while(|span| span.end <= limit).count();
        let first = next - spans[..next].iter().rev().take_while(|span| span.start >= start).count();
        let (owned_end, visible_end) = (ending_by(owned_until), ending_by(end));
        windows.push(Window {
            tokens: ids[start..end].to_vec(),
            spans: spans[first..visible_end]
                .iter()
                .map(|span| Span::new(span.start - start, span.end - start))
                .collect(),
            first_part: first,
            owned: next - first..owned_end - first,
        });
        next = owned_end;
    }
    windows
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn every_part_is_labelled_once_whole_and_in_context() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for _ in 0..300 {
            let (mut spans, mut len) = (Vec::new(), 0);
            for _ in 0..rng.random_range(1..200) {
                let longest = if rng.random_bool(0.05) { 320 } else { 20 };
                let start = len + rng.random_range(0..longest * 2) / 4;
                len = start + rng.random_range(1..=longest);
                spans.push(Span::new(start, len));
            }
            let ids: Vec<u32> = (0..len as u32).collect();
            let mut labelled = Vec::new();
            for window in lay_out(&ids, &spans) {
                let (start, end) = (window.tokens[0] as usize, window.tokens[0] as usize + window.tokens.len());
                assert!(window.tokens.len() <= WINDOW);
                for index in window.owned {
                    let span = spans[window.first_part + index];
                    assert_eq!(window.tokens[window.spans[index].range()], ids[span.range()]);
                    assert!(
                        span.start - start >= BEFORE.min(span.start) && end - span.end >= AFTER.min(len - span.end)
                    );
                    labelled.push(span);
                }
            }
            assert_eq!(labelled, spans);
        }
    }
}
