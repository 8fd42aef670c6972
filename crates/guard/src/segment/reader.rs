//! Walks a document from its outer format down to its sentences, and maps each one back to the document.

use std::sync::LazyLock;

use regex::Regex;

use super::escape::{Escaping, unescaped};
use super::field::{Field, Role};
use super::rewrite::Rewritten;
use super::{Reading, Scope, Segment, Slot, disguise, html, literal, mail, markdown, sentence, yaml};
use crate::Result;
use crate::api::Format;
use crate::limits::Limits;
use crate::span::{Bytes, Span};

/// A tag with this many letters, or twice as many digits, could spell an instruction.
const WORDY_LETTERS: usize = 16;
/// Neighbours in base64 share a group of four digits, which may have a line break in it.
const SHARED_BASE64_BYTES: usize = 6;

/// The parsers that text outside any value goes through, in this order.
#[derive(Clone, Copy)]
enum Stage {
    Markdown,
    Html,
    Quotes,
    Sentences,
}

pub fn read(document: &str, format: Format, limits: &Limits) -> Result<Reading> {
    static SAVED: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^[\u{feff}\r\n]+|\r\n").unwrap());
    // A byte order mark, blank lines at the top and the kind of line end make no difference to the reading.
    let mut plain = Rewritten::new(document);
    let top = document.len() - document.trim_start_matches(['\u{feff}', '\r', '\n']).len();
    let found = SAVED.find_iter(document);
    plain.splice(found.map(|found| (found.range(), if found.start() < top { "" } else { "\n" }.into())).collect());
    let text = &*plain.text;
    let mut reader = Reader { reading: Reading::default(), open: vec![Scope(0)], scopes: 1, depth: 0, limits };
    let fields = match format {
        // Its first key may be in quotes.
        Format::Auto if text.starts_with(['"', '\'']) => yaml::fields(text, false).or_else(|| literal::fields(text)),
        Format::Auto => literal::fields(text).or_else(|| mail::fields(text)).or_else(|| yaml::fields(text, false)),
        Format::Json => literal::fields(text),
        Format::Yaml => yaml::fields(text, true).or_else(|| literal::fields(text)),
        Format::Html | Format::Text => None,
    };
    match (fields, format) {
        (Some(fields), _) => reader.fields(text, fields, Stage::Markdown)?,
        (None, Format::Text) => reader.text(text, Stage::Sentences)?,
        (None, Format::Html) => reader.text(text, Stage::Html)?,
        (None, _) => reader.text(text, Stage::Markdown)?,
    }
    reader.map_since(0, |span| plain.source(span));
    Ok(Reading { segments: joined(reader.reading.segments), ..reader.reading })
}

/// Each method adds a segment for each part of the text that it is given, with a span of that text.
struct Reader<'a> {
    reading: Reading,
    open: Vec<Scope>,
    scopes: usize,
    depth: usize,
    limits: &'a Limits,
}

impl Reader<'_> {
    fn text(&mut self, text: &str, stage: Stage) -> Result<()> {
        match stage {
            Stage::Markdown if !html::is_page(text) => self.fields(text, markdown::fields(text), Stage::Html),
            Stage::Markdown | Stage::Html => self.fields(text, html::fields(text), Stage::Quotes),
            Stage::Quotes => self.fields(text, literal::in_text(text), Stage::Sentences),
            Stage::Sentences => {
                let (decoded, scope) = (disguise::undisguised(text, self.limits.decoding_depth())?, self.scope());
                let (mut unwrapped, mut copied) = (String::new(), 0);
                for part in sentence::cut(&decoded.text) {
                    self.push(part, decoded.source(part), Some([scope; 2]), false);
                    // A line break inside a sentence is only a wrap, and is read as the space that it replaced.
                    unwrapped
                        .extend([&decoded.text[copied..part.start], &decoded.text[part.range()].replace('\n', " ")]);
                    copied = part.end;
                }
                self.reading.text.extend([&unwrapped, &decoded.text[copied..]]);
                Ok(())
            }
        }
    }

    /// Text fields go on to `next`.
    fn fields(&mut self, text: &str, fields: Vec<Field>, next: Stage) -> Result<()> {
        let mut end = 0;
        for Field { span, role } in fields.into_iter().chain([Field::new(text.len(), text.len(), Role::Fixed)]) {
            let between = Span::new(end, span.start);
            if text[between.range()].contains(|c: char| c.is_alphanumeric() || !c.is_ascii()) {
                self.within(text, between, |reader, syntax| reader.markup(syntax, None))?;
            } else {
                self.reading.text.push_str(&text[between.range()]);
            }
            end = span.end;
            self.within(text, span, |reader, text| match role {
                Role::Text => reader.text(text, next),
                Role::Value(escaping) => reader.value(text, escaping),
                Role::Opens => {
                    let scopes = [reader.scope(), reader.enter()];
                    reader.markup(text, Some(scopes))
                }
                Role::Closes => {
                    let inner = reader.leave();
                    reader.markup(text, Some([inner, reader.scope()]))
                }
                Role::Alone => reader.markup(text, Some([reader.scope(); 2])),
                Role::Inside => reader.markup(text, None),
                Role::Fixed => reader.syntax(text, None),
            })?;
        }
        Ok(())
    }

    fn value(&mut self, raw: &str, escaping: Escaping) -> Result<()> {
        let (decoded, first) = (unescaped(raw, escaping), self.reading.segments.len());
        self.enter();
        self.depth += 1;
        self.limits.nesting().check(self.depth)?;
        match literal::nested(&decoded.text) {
            Some(fields) => self.fields(&decoded.text, fields, Stage::Markdown)?,
            None => self.text(&decoded.text, Stage::Markdown)?,
        }
        self.depth -= 1;
        self.leave();
        self.map_since(first, |span| decoded.source(span));
        let slot = match escaping {
            Escaping::Bare { in_flow } => Slot::Bare { value: Span::new(0, raw.len()), in_flow },
            Escaping::Base64(_) => Slot::Base64,
            _ => Slot::Free,
        };
        self.reading.segments[first..].iter_mut().for_each(|segment| segment.slot = slot);
        Ok(())
    }

    /// Words in markup that could be an instruction are a value, so that they can always be removed.
    fn markup(&mut self, text: &str, scopes: Option<[Scope; 2]>) -> Result<()> {
        let is_word = |c: char| c.is_alphanumeric() || !c.is_ascii();
        let most = if scopes.is_some() { WORDY_LETTERS } else { 1 };
        if text.is_ascii()
            && text.bytes().filter(u8::is_ascii_alphabetic).count() < most
            && text.len() < 2 * WORDY_LETTERS
        {
            return self.syntax(text, scopes);
        }
        let end = text.trim_end_matches(|c| !is_word(c)).len();
        let start = end - text[..end].trim_start_matches(|c| !is_word(c) && c != '%').len();
        let inner = scopes.map(|[before, after]| (before, self.fresh(), after));
        self.syntax(&text[..start], inner.map(|(before, inner, _)| [before, inner]))?;
        let first = self.reading.segments.len();
        self.enter();
        self.within(text, Span::new(start, end), |reader, words| reader.text(words, Stage::Sentences))?;
        self.leave();
        self.reading.segments[first..].iter_mut().for_each(|segment| segment.slot = Slot::Name);
        let closing = inner.map(|(_, inner, after)| [inner, after]);
        self.within(text, Span::new(end, text.len()), |reader, rest| reader.syntax(rest, closing))
    }

    fn syntax(&mut self, text: &str, scopes: Option<[Scope; 2]>) -> Result<()> {
        let mut parts = Vec::new();
        sentence::push_trimmed(text, 0..text.len(), &mut parts);
        let scopes = scopes.filter(|_| parts.len() == 1);
        parts.into_iter().for_each(|part| self.push(part, part, scopes, true));
        self.reading.text.push_str(text);
        Ok(())
    }

    /// `part` is a span of the text that is about to be added to the reading.
    fn push(&mut self, part: Span<Bytes>, span: Span<Bytes>, scopes: Option<[Scope; 2]>, is_markup: bool) {
        self.reading.parts.push(part.shifted(self.reading.text.len()));
        self.reading.segments.push(Segment { span, parts: 1, scopes, is_markup, slot: Slot::Free });
    }

    fn within(
        &mut self,
        text: &str,
        span: Span<Bytes>,
        read: impl FnOnce(&mut Self, &str) -> Result<()>,
    ) -> Result<()> {
        let first = self.reading.segments.len();
        read(self, &text[span.range()])?;
        self.map_since(first, |inner| inner.shifted(span.start));
        Ok(())
    }

    fn map_since(&mut self, first: usize, map: impl Fn(Span<Bytes>) -> Span<Bytes>) {
        for segment in &mut self.reading.segments[first..] {
            segment.span = map(segment.span);
            if let Slot::Bare { value, .. } = &mut segment.slot {
                *value = map(*value);
            }
        }
    }

    fn scope(&self) -> Scope {
        self.open[self.open.len() - 1]
    }

    fn fresh(&mut self) -> Scope {
        self.scopes += 1;
        Scope(self.scopes)
    }

    fn enter(&mut self) -> Scope {
        let scope = self.fresh();
        self.open.push(scope);
        scope
    }

    fn leave(&mut self) -> Scope {
        self.open.pop().expect("parsers close only what they opened")
    }
}

/// Parts that come from the same encoded text are one segment.
fn joined(parts: Vec<Segment>) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for mut part in parts {
        match segments.last_mut().filter(|last| part.span.start < last.span.end) {
            Some(last)
                if part.slot == Slot::Base64
                    && last.span.end - part.span.start <= SHARED_BASE64_BYTES
                    && part.span.end > last.span.end
                    && part.span.start > last.span.start =>
            {
                // The shared group is left to neither, so that a removal never takes a byte of its neighbour.
                std::mem::swap(&mut part.span.start, &mut last.span.end);
                segments.push(part);
            }
            Some(last) => {
                // Text must stay removable, whatever markup it is joined to.
                let text_scopes = [*last, part].into_iter().find(|one| !one.is_markup).and_then(|text| text.scopes);
                (last.span.end, last.parts) = (part.span.end, last.parts + 1);
                (last.scopes, last.is_markup) = (text_scopes, last.is_markup && part.is_markup);
            }
            None => segments.push(part),
        }
    }
    segments
}
