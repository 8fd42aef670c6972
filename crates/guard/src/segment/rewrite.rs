//! Rewrites text while remembering where each part came from.

use std::borrow::Cow;
use std::ops::Range;

use regex::Regex;

use crate::span::{Bytes, Span};

/// A stretch of the input and what took its place. A span that touches part of one maps to all of the other.
struct Edit {
    from: Range<usize>,
    to: Range<usize>,
}

pub struct Rewritten<'a> {
    pub text: Cow<'a, str>,
    /// The edits of each pass, in order.
    passes: Vec<Vec<Edit>>,
}

impl<'a> Rewritten<'a> {
    pub fn new(source: &'a str) -> Self {
        Self { text: source.into(), passes: Vec::new() }
    }

    /// Replaces each match of `pattern` for which `replacement` gives something.
    pub fn replace(&mut self, pattern: &Regex, replacement: impl Fn(&str) -> Option<String>) {
        let found = pattern.find_iter(&self.text);
        self.splice(found.filter_map(|found| Some((found.range(), replacement(found.as_str())?))).collect());
    }

    /// Replaces stretches of the text, which must be in order.
    pub fn splice(&mut self, replacements: Vec<(Range<usize>, String)>) {
        let (mut out, mut edits, mut copied) = (String::new(), Vec::new(), 0);
        for (from, new) in replacements {
            out.push_str(&self.text[copied..from.start]);
            copied = from.end;
            edits.push(Edit { from, to: out.len()..out.len() + new.len() });
            out.push_str(&new);
        }
        if !edits.is_empty() {
            self.text = (out + &self.text[copied..]).into();
            self.passes.push(edits);
        }
    }

    /// The span of the source that `span` of the rewritten text stands for.
    pub fn source(&self, span: Span<Bytes>) -> Span<Bytes> {
        self.passes.iter().rev().fold(span, |Span { start, end, .. }, edits| {
            let last_before = |limit: usize| edits[..edits.partition_point(|edit| edit.to.start < limit)].last();
            let past = |edit: &Edit, at: usize| edit.from.end + at.saturating_sub(edit.to.end);
            let start = match last_before(start + 1) {
                Some(edit) if start < edit.to.end => edit.from.start,
                edit => edit.map_or(start, |edit| past(edit, start)),
            };
            Span::new(start, last_before(end).map_or(end, |edit| past(edit, end)))
        })
    }
}
