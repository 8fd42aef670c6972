//! BERT's uncased WordPiece, made to leave nothing unread.
//!
//! BERT drops line breaks, and has one token for every word that it cannot spell, which is most of Chinese and any
//! word of over 100 letters. Here a line break is a pilcrow, and a character that the vocabulary lacks is read in ASCII.
//! One that has no spelling at all is the unknown token, unless it is an accent. No text has more tokens than bytes.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use any_ascii::any_ascii_char;
use serde::Deserialize;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use crate::Tokenized;
use crate::error::{Error, Result, read_json};

/// How many marks on one character pass for its accents. More could spell something.
const ACCENTS: usize = 2;

pub struct WordPiece {
    /// The pieces that start a word, and those that go on with one.
    pieces: [HashMap<Box<str>, u32>; 2],
    longest: usize,
    /// `[CLS]` and `[SEP]`. Brackets are words of their own, so no text spells them.
    marks: [u32; 2],
    /// The token of a character that has no spelling.
    pub unknown: u32,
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
        let (Some(&start), Some(&separator), Some(&unknown), true) =
            (vocabulary.get("[CLS]"), vocabulary.get("[SEP]"), vocabulary.get("[UNK]"), normalizer.lowercase)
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
        Ok(Self { pieces, longest, marks: [start, separator], unknown })
    }

    /// What goes before the second text of a pair, given the tokens of the first.
    pub fn first_of_pair(&self, tokens: &[u32]) -> Vec<u32> {
        [&self.marks[..1], tokens, &self.marks[1..]].concat()
    }

    pub fn encode(&self, text: &str) -> Tokenized {
        let (mut out, mut word) = (Tokenized::default(), Word::default());
        let (mut on_new_line, mut accents_left) = (true, 0usize);
        for (at, c) in text.char_indices() {
            let (source, is_mark) = (at..at + c.len_utf8(), is_combining_mark(c));
            let is_ideograph = matches!(c, '\u{3400}'..='\u{9fff}');
            if c.is_ascii_alphanumeric() {
                word.push(c.to_ascii_lowercase(), &source);
            } else if c.is_alphanumeric() && !is_ideograph || is_mark {
                let before = word.spelling.len();
                self.spelled(c).take(source.len()).for_each(|letter| word.push(letter, &source));
                if word.spelling.len() == before && !(is_mark && accents_left > 0) {
                    self.cut(&mut word, &mut out);
                    out.push(self.unknown, source);
                }
            } else {
                self.cut(&mut word, &mut out);
                let sign = if c == '\n' && !on_new_line { '¶' } else { c };
                if !sign.is_whitespace() {
                    self.sign(sign, source, &mut word, &mut out);
                }
            }
            accents_left = match c {
                _ if is_mark => accents_left.saturating_sub(1),
                _ if c.is_whitespace() => 0,
                _ => ACCENTS,
            };
            on_new_line = c == '\n' || on_new_line && c.is_whitespace();
        }
        self.cut(&mut word, &mut out);
        out
    }

    /// A sign is a word of its own: its name, or the punctuation that it looks like.
    fn sign(&self, sign: char, source: Range<usize>, word: &mut Word, out: &mut Tokenized) {
        self.spelled(sign).for_each(|letter| word.push(letter, &source));
        if word.spelling.is_empty() {
            any_ascii_char(sign).chars().find(char::is_ascii_punctuation).inspect(|&twin| word.push(twin, &source));
        }
        let before = out.ids.len();
        self.cut(word, out);
        out.ids.truncate(before + source.len());
        out.bytes.truncate(before + source.len());
        if out.ids.len() == before {
            out.push(self.unknown, source);
        }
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
            out.push(id, sources[start].start..sources[end - 1].end);
            start = end;
        }
        spelling.clear();
        sources.clear();
    }
}
