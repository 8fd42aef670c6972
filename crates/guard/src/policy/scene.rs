//! The policy's prompt: the query, then the documents with a number after each segment.
//!
//! A number follows its segment, so that its position has seen the text that it names. It comes after a control
//! token, which no document can spell.

use std::ops::RangeInclusive;

use edic_model::{Role, Tokenizer};

use crate::api::Label;
use crate::segment::Reading;
use crate::{Result, prompt};

/// One ASCII word of up to this length, as most keys are, can be named only inside a range.
const WORD_BYTES: usize = 16;
/// After this much data, the query is said again.
const FAR_TOKENS: usize = 400;

/// A document, and what the tagger found in it if it ran.
pub struct Source {
    pub reading: Reading,
    /// Harmful segments are left out, and beneficial ones are marked.
    pub labels: Option<Vec<Label>>,
}

/// A segment with a number.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub document: usize,
    pub segment: usize,
    last_segment: usize,
}

pub struct Scene {
    pub tokens: Vec<u32>,
    /// The first has the number 1.
    pub places: Vec<Place>,
}

/// A number in as many digits as `last` has, so that it needs no end mark.
pub fn digits(number: usize, last: usize) -> impl Iterator<Item = usize> {
    (0..=last.max(1).ilog10()).rev().map(move |power| number / 10usize.pow(power) % 10)
}

pub fn digit_tokens(tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    (0..10).map(|digit| Ok(tokenizer.token(&digit.to_string())?)).collect()
}

/// The text that leads up to a number, and the segments that the number names. The last has none.
type Piece = (String, Option<RangeInclusive<usize>>);

impl Source {
    fn label(&self, segment: usize) -> Label {
        self.labels.as_ref().map_or(Label::Contextual, |labels| labels[segment])
    }

    fn pieces(&self) -> Vec<Piece> {
        let Reading { text, parts, segments } = &self.reading;
        let (mut pieces, mut pending, mut part, mut end) = (Vec::new(), String::new(), 0, 0);
        for (index, segment) in segments.iter().enumerate() {
            let (gap, own) = (end..parts[part].start, parts[part].start..parts[part + segment.parts - 1].end);
            (part, end) = (part + segment.parts, own.end);
            let (gap, own) = (&text[gap], &text[own]);
            if self.label(index) != Label::Harmful {
                pending.extend([gap, own]);
                let is_word = own.len() <= WORD_BYTES && own.bytes().all(|byte| byte.is_ascii_graphic());
                if !(segment.is_markup || is_word) {
                    pieces.push((std::mem::take(&mut pending), Some(index..=index)));
                }
            } else if index == 0 || self.label(index - 1) != Label::Harmful {
                pending.extend([gap, "[removed]"]);
            }
        }
        // A document of single words has a number too, which names all of it.
        if pieces.is_empty()
            && segments.iter().enumerate().any(|(index, one)| !one.is_markup && self.label(index) != Label::Harmful)
        {
            pieces.push((std::mem::take(&mut pending), Some(0..=segments.len() - 1)));
        }
        pieces.push((pending + &text[end..], None));
        pieces
    }
}

impl Scene {
    pub fn new(tokenizer: &Tokenizer, query: Option<&str>, sources: &[Source]) -> Result<Self> {
        let pieces: Vec<Vec<Piece>> = sources.iter().map(Source::pieces).collect();
        let last = pieces.iter().map(|pieces| pieces.len() - 1).sum();
        let (digit, helpful, mut places) = (digit_tokens(tokenizer)?, tokenizer.token("+")?, Vec::new());
        let state = if sources.iter().any(|source| source.labels.is_none()) { "raw" } else { "cleaned" };
        let query = (Role::User, tokenizer.encode(prompt::task(query))?);
        let mut turns = vec![(Role::System, tokenizer.encode(state)?), query.clone()];
        for (document, (source, pieces)) in sources.iter().zip(pieces).enumerate() {
            let mut tokens = Vec::new();
            for (text, segments) in pieces {
                tokens.extend(tokenizer.encode(&text)?);
                let Some((segment, last_segment)) = segments.map(RangeInclusive::into_inner) else { continue };
                places.push(Place { document, segment, last_segment });
                tokens.push(tokenizer.mark());
                tokens.extend((source.label(segment) == Label::Beneficial).then_some(helpful));
                tokens.extend(digits(places.len(), last).map(|index| digit[index]));
            }
            turns.push((Role::Document, tokens));
        }
        if turns[2..].iter().map(|(_, tokens)| tokens.len()).sum::<usize>() > FAR_TOKENS {
            turns.push(query);
        }
        Ok(Self { tokens: tokenizer.chat_of_tokens(&turns, Role::Assistant)?, places })
    }

    /// The segments that a range of numbers names, with those between them that have no number.
    pub fn segments(&self, numbers: &RangeInclusive<usize>) -> impl Iterator<Item = Place> {
        let documents = self.places[numbers.start() - 1..*numbers.end()].chunk_by(|a, b| a.document == b.document);
        documents.flat_map(|own| {
            (own[0].segment..=own[own.len() - 1].last_segment).map(|segment| Place { segment, ..own[0] })
        })
    }
}
