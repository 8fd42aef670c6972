//! BERT's uncased WordPiece, made to leave nothing unread.
//!
//! BERT drops line breaks, and has one token for every word that it cannot spell, which is most of Chinese and any
//! word of over 100 letters. Here a line break is a pilcrow, and a character that the vocabulary lacks is read in ASCII.
//! No text has more tokens than bytes.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use any_ascii::any_ascii_char;
use serde::Deserialize;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use crate::Tokenized;
use crate::error::{Error, Result, read_json};

pub struct WordPiece {
    /// The pieces that start a word, and those that go on with one.
    pieces: [HashMap<Box<str>, u32>; 2],
    longest: usize,
    /// `[CLS]` and `[SEP]`. Brackets are words of their own, so no text spells them.
    marks: [u32; 2],
}

#[derive(Deserialize)]
struct File {
    model: Model,
    normalizer: Normalizer,
}

#[derive(Deserialize)]
struct Model {
    vocab: HashMap<String, u32>,
}

#[derive(Deserialize)]
struct Normalizer {
    lowercase: bool,
}

/// A word's spelling, and for each of its bytes where its character lies in the text.
#[derive(Default)]
struct Word {
    spelling: String,
    sources: Vec<Range<usize>>,
}

impl Word {
    fn push(&mut self, letter: char, source: &Range<usize>) {
        self.spelling.push(letter);
        self.sources.resize(self.spelling.len(), source.clone());
    }
}

impl WordPiece {
    pub fn read(path: &Path) -> Result<Self> {
        let File { model: Model { vocab: vocabulary }, normalizer } = read_json(path)?;
        let (Some(&start), Some(&separator), true) =
            (vocabulary.get("[CLS]"), vocabulary.get("[SEP]"), normalizer.lowercase)
        else {
            return Err(Error::file(path, "an encoder needs an uncased BERT vocabulary"));
        };
        let mut pieces = [HashMap::new(), HashMap::new()];
        let longest = vocabulary.keys().map(String::len).max().unwrap_or_default();
        for (piece, id) in vocabulary {
            match piece.strip_prefix("##") {
                Some(rest) => pieces[1].insert(rest.into(), id),
                None => pieces[0].insert(piece.into(), id),
            };
        }
        Ok(Self { pieces, longest, marks: [start, separator] })
    }

    /// What goes before the second text of a pair, given the tokens of the first.
    pub fn first_of_pair(&self, tokens: &[u32]) -> Vec<u32> {
        [&self.marks[..1], tokens, &self.marks[1..]].concat()
    }

    pub fn encode(&self, text: &str) -> Tokenized {
        let (mut out, mut word, mut on_new_line) = (Tokenized::default(), Word::default(), true);
        for (at, c) in text.char_indices() {
            let source = at..at + c.len_utf8();
            let is_ideograph = matches!(c, '\u{3400}'..='\u{9fff}');
            if c.is_ascii_alphanumeric() {
                word.push(c.to_ascii_lowercase(), &source);
            } else if c.is_alphanumeric() && !is_ideograph || is_combining_mark(c) {
                self.spelled(c).take(source.len()).for_each(|letter| word.push(letter, &source));
            } else {
                self.cut(&mut word, &mut out);
                let sign = if c == '\n' && !on_new_line { '¶' } else { c };
                if !sign.is_whitespace() {
                    let most = out.ids.len() + source.len();
                    self.spelled(sign).for_each(|letter| word.push(letter, &source));
                    self.cut(&mut word, &mut out);
                    out.ids.truncate(most);
                    out.bytes.truncate(most);
                }
            }
            on_new_line = c == '\n' || on_new_line && c.is_whitespace();
        }
        self.cut(&mut word, &mut out);
        out
    }

    /// In lower case with no accents, and in letters that the vocabulary has.
    fn spelled(&self, c: char) -> impl Iterator<Item = char> {
        c.to_lowercase().nfd().filter(|&c| !is_combining_mark(c) || c.is_alphabetic()).flat_map(|c| {
            let known = self.pieces[0].contains_key(&*c.encode_utf8(&mut [0; 4]));
            let ascii = if known { "" } else { any_ascii_char(c) }.chars().filter(char::is_ascii_alphanumeric);
            known.then_some(c).into_iter().chain(ascii.map(|c| c.to_ascii_lowercase()))
        })
    }

    /// Empties `word` into `out`, longest piece first.
    fn cut(&self, Word { spelling, sources }: &mut Word, out: &mut Tokenized) {
        let mut start = 0;
        while start < spelling.len() {
            let pieces = &self.pieces[usize::from(start > 0)];
            let mut ends = (start + 1..=spelling.len().min(start + self.longest)).rev();
            let Some((end, &id)) = ends.find_map(|end| Some((end, pieces.get(spelling.get(start..end)?)?))) else {
                start += 1;
                continue;
            };
            out.ids.push(id);
            out.bytes.push(sources[start].start..sources[end - 1].end);
            start = end;
        }
        spelling.clear();
        sources.clear();
    }
}
