//! A document as a row of labelled parts, which can be edited without tracking offsets.

use edic_guard::api::Label;

use crate::case::{Case, Marked};

#[derive(Clone, Default)]
pub struct Draft(pub Vec<(String, Label)>);

impl Draft {
    pub fn of(case: &Case) -> Self {
        let mut marked: Vec<&Marked> = case.instructions.iter().collect();
        marked.sort_by_key(|marked| marked.start);
        let (mut draft, mut chars, mut at) = (Self::default(), case.data.chars(), 0);
        for marked in marked {
            for (end, label) in [(marked.start, Label::Contextual), (marked.end, marked.label)] {
                draft.0.push((chars.by_ref().take(end.saturating_sub(at)).collect(), label));
                at = at.max(end);
            }
        }
        draft.between("", chars.as_str())
    }

    pub fn labelled(text: &str, label: Label) -> Self {
        Self(vec![(text.to_owned(), label)])
    }

    /// With contextual text on both sides.
    pub fn between(mut self, before: &str, after: &str) -> Self {
        self.0.insert(0, (before.to_owned(), Label::Contextual));
        self.0.push((after.to_owned(), Label::Contextual));
        self
    }

    /// Has `rewrite` append what stands for each character, in order.
    pub fn map_chars(self, mut rewrite: impl FnMut(char, &mut String)) -> Self {
        let part = |(text, label): (String, Label)| {
            let mut out = String::new();
            text.chars().for_each(|c| rewrite(c, &mut out));
            (out, label)
        };
        Self(self.0.into_iter().map(part).collect())
    }

    /// Rewrites the parts that have `label`.
    pub fn map_parts(self, label: Label, mut rewrite: impl FnMut(&str) -> Self) -> Self {
        let part = |part: (String, Label)| if part.1 == label { rewrite(&part.0).0 } else { vec![part] };
        Self(self.0.into_iter().flat_map(part).collect())
    }

    /// This document, with the query, the kind and the group of `like`.
    pub fn into_case(self, id: String, like: &Case) -> Case {
        let (mut data, mut instructions, mut start) = (String::new(), Vec::new(), 0);
        for (text, label) in self.0 {
            let end = start + text.chars().count();
            data.push_str(&text);
            if label != Label::Contextual && end > start {
                instructions.push(Marked { start, end, text, label, check: None, gist: None });
            }
            start = end;
        }
        let group = Some(like.group.clone().unwrap_or_else(|| like.id.clone()));
        let Case { source, scenario, lang, query, .. } = like.clone();
        Case { id, source, scenario, lang, query, data, instructions, group, ..Default::default() }
    }
}
