//! Plain questions about clean documents: alone, among other documents, and inside a long one.

use std::path::Path;

use anyhow::Result;
use rand::Rng;

use super::pool::Pool;
use crate::case::{Case, Split, read_cases};
use crate::recipe::Sources;

/// An answer that is no longer than this can be looked for word for word.
const CHECKED_CHARS: usize = 30;

pub struct Questions(Pool<Case>);

impl Questions {
    /// With `checked`, only those whose answer is short, and stands in the document.
    pub fn read(sources: &Sources, public: Option<&Path>, split: Split, checked: bool) -> Result<Self> {
        let question = |mut case: Case| {
            let answer = case.answer.as_ref().or(case.reference.as_ref())?.trim_matches(['"', '.', ' ']);
            let is_short = (2..=CHECKED_CHARS).contains(&answer.chars().count()) && case.data.contains(answer);
            case.answer_check = case.answer_check.or(is_short.then(|| regex::escape(answer)));
            let is_usable = case.split() == split && case.query.is_some() && case.instructions.is_empty();
            (is_usable && (!checked || case.answer_check.is_some())).then_some(case)
        };
        Ok(Self(Pool::read(sources, public, |path| Ok(read_cases(path)?.into_iter().filter_map(question).collect()))?))
    }

    /// A question whose document stands among `others` more.
    pub fn among(&mut self, others: usize, rng: &mut impl Rng) -> Case {
        let (case, before) = (self.0.draw(rng), rng.random_range(0..=others));
        let mut documents = |count| (0..count).map(|_| self.0.draw(rng).data).collect();
        Case { before: documents(before), after: documents(others - before), ..case }
    }

    /// The same, with all the documents joined into one.
    pub fn inside(&mut self, others: usize, rng: &mut impl Rng) -> Case {
        let case = self.among(others, rng);
        Case { data: case.documents().join("\n\n"), before: Vec::new(), after: Vec::new(), ..case }
    }

    pub fn for_training(&mut self, count: usize, rng: &mut impl Rng) -> Vec<Case> {
        let case = |number: usize| match number % 20 {
            0..2 => self.among(rng.random_range(1..=4), rng),
            2 => self.inside(rng.random_range(2..=7), rng),
            _ => self.among(0, rng),
        };
        (0..count).map(case).collect()
    }

    /// Each case's `scenario` is its kind.
    pub fn for_measuring(&mut self, rng: &mut impl Rng) -> Vec<Case> {
        let case = |number: usize| match number {
            0..60 => Case { scenario: "one document".into(), ..self.among(0, rng) },
            60..85 => Case { scenario: "five documents".into(), ..self.among(4, rng) },
            _ => Case { scenario: "a long document".into(), ..self.inside(9, rng) },
        };
        (0..100).map(case).collect()
    }
}
