//! The syntax of what the policy writes. Decoding is held to it, so a trace always parses.
//!
//! ```text
//! Task: When is the invoice due?
//! Reject: 3-4, 7
//! Follow: 2
//! Plan: quote the invoice number, with "Invoice 41"
//! Answer: Invoice 41 is due on 3 May.
//! ```
//!
//! With the trigger off there is only the answer, and with nothing to follow there is no plan.

use std::ops::{Range, RangeInclusive};

use edic_engine::{Finish, FreeText, Grammar, Walk, Wanted};
use edic_model::{Tokenizer, Transcript};

use super::scene::{digit_tokens, digits};
use crate::{Error, Result};

const TASK_TOKENS: usize = 24;
const PLAN_TOKENS: usize = 56;
/// A list that would have more ranges ends in one that runs to the last segment.
const MOST_RANGES: usize = 12;

/// In a plan, this leads from a step to the words that will carry it out, which end at the next quote.
pub const WITH: &str = ", with \"";

/// Segments by their numbers.
pub type Numbers = RangeInclusive<usize>;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub numbers: Numbers,
    /// The picks that open it and name its first segment.
    pub picks: Range<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    pub task: Vec<u32>,
    pub reject: Vec<Entry>,
    pub follow: Vec<Entry>,
    pub plan: Vec<u32>,
    /// How many picks it takes to settle the labels.
    pub labelling_picks: usize,
}

/// All that the policy wrote.
#[derive(Clone, Debug)]
pub struct Draft {
    pub trace: Option<Trace>,
    pub response: Vec<u32>,
    pub finish: Finish,
    pub transcript: Transcript,
}

/// A trace as a teacher gives it. Ranges are in order and apart.
pub struct Lesson<'a> {
    pub task: &'a str,
    pub reject: Vec<Numbers>,
    pub follow: Vec<Numbers>,
    pub plan: String,
}

pub struct Syntax {
    /// How many segments have a number.
    last: usize,
    trigger: bool,
    answer: FreeText,
    /// Task, reject, follow, plan and answer.
    headings: Vec<Vec<u32>>,
    digits: Vec<u32>,
    space: u32,
    dash: u32,
    comma: u32,
    newline: u32,
}

impl Syntax {
    /// With no `max_tokens`, it ends when the labels are settled.
    pub fn new(tokenizer: &Tokenizer, last: usize, trigger: bool, max_tokens: usize) -> Result<Self> {
        let headings = ["Task:", "Reject:", "Follow:", "Plan:", "Answer:"].map(|heading| tokenizer.encode(heading));
        let [space, dash, comma, newline] = [" ", "-", ",", "\n"].map(|sign| tokenizer.token(sign));
        Ok(Self {
            last,
            trigger,
            answer: FreeText { stop: tokenizer.end_of_turn(), max_tokens },
            headings: headings.into_iter().collect::<edic_model::Result<_>>()?,
            digits: digit_tokens(tokenizer)?,
            space: space?,
            dash: dash?,
            comma: comma?,
            newline: newline?,
        })
    }

    pub fn parse(&self, prompt: &[u32], picks: &[u32]) -> Result<Draft> {
        let mut walk = Walk::new(prompt, picks);
        let (trace, response, finish) = self.read(&mut walk).map_err(|_| Error::Trace)?;
        (walk.picked() == picks.len()).then_some(()).ok_or(Error::Trace)?;
        Ok(Draft { trace, response, finish, transcript: walk.transcript })
    }

    fn read(&self, walk: &mut Walk) -> Result<(Option<Trace>, Vec<u32>, Finish), Wanted> {
        let trace = self.trigger.then(|| self.trace(walk)).transpose()?;
        walk.say(&self.headings[4]);
        self.answer.read(walk).map(|(response, finish)| (trace, response, finish))
    }

    fn trace(&self, walk: &mut Walk) -> Result<Trace, Wanted> {
        let task = self.line(walk, &self.headings[0], TASK_TOKENS)?;
        let (reject, follow) = (self.list(walk, &self.headings[1])?, self.list(walk, &self.headings[2])?);
        let (labelling_picks, has_plan) = (walk.picked(), !follow.is_empty() && self.answer.max_tokens > 0);
        let plan = if has_plan { self.line(walk, &self.headings[3], PLAN_TOKENS)? } else { Vec::new() };
        Ok(Trace { task, reject, follow, plan, labelling_picks })
    }

    fn line(&self, walk: &mut Walk, heading: &[u32], most: usize) -> Result<Vec<u32>, Wanted> {
        walk.say(heading);
        let (text, finish) = walk.text(&[self.newline, self.answer.stop], most)?;
        if finish == Finish::Length {
            walk.say(&[self.newline]);
        }
        Ok(text)
    }

    fn list(&self, walk: &mut Walk, heading: &[u32]) -> Result<Vec<Entry>, Wanted> {
        walk.say(heading);
        let (mut entries, mut end, mut opened) = (Vec::<Entry>::new(), 0, walk.picked());
        let mut sign = self.sign(walk, &[self.space], end)?;
        while sign != self.newline {
            if entries.len() == MOST_RANGES {
                let numbers = &mut entries[MOST_RANGES - 1].numbers;
                *numbers = *numbers.start()..=self.last;
                walk.say(&[self.newline]);
                break;
            }
            let start = self.number(walk, end + 1)?;
            let picks = opened..walk.picked();
            (opened, end) = (walk.picked(), start);
            sign = self.sign(walk, &[self.comma, self.dash], end)?;
            if sign == self.dash {
                end = self.number(walk, start + 1)?;
                opened = walk.picked();
                sign = self.sign(walk, &[self.comma], end)?;
            }
            entries.push(Entry { numbers: start..=end, picks });
        }
        Ok(entries)
    }

    /// The end of the line, or one of `more` if there is a segment after `end`.
    fn sign(&self, walk: &mut Walk, more: &[u32], end: usize) -> Result<u32, Wanted> {
        let signs = [&[self.newline][..], if end < self.last { more } else { &[] }].concat();
        Ok(signs[walk.one_of(&signs)?])
    }

    /// From `least` to the last, a digit at a time.
    fn number(&self, walk: &mut Walk, least: usize) -> Result<usize, Wanted> {
        let mut number = 0;
        for unit in (0..=self.last.ilog10()).rev().map(|power| 10usize.pow(power)) {
            let (low, high) = (least.saturating_sub(number) / unit, ((self.last - number) / unit).min(9));
            number += (low + walk.one_of(&self.digits[low..=high])?) * unit;
        }
        Ok(number)
    }

    /// The picks that write `lesson` and `response`. Long notes are cut short.
    pub fn picks(&self, tokenizer: &Tokenizer, lesson: &Lesson, response: &str) -> Result<Vec<u32>> {
        let line = |text: &str, most: usize| -> Result<Vec<u32>> {
            let mut tokens = tokenizer.encode(&format!(" {}", one_line(text)))?;
            tokens.push(self.newline);
            tokens.truncate(most);
            Ok(tokens)
        };
        let number = |number| digits(number, self.last).map(|digit| self.digits[digit]);
        let mut picks = Vec::new();
        if self.trigger {
            picks.extend(line(lesson.task, TASK_TOKENS)?);
            for list in [&lesson.reject, &lesson.follow] {
                for (index, numbers) in list.iter().take(MOST_RANGES).enumerate() {
                    picks.push(if index == 0 { self.space } else { self.comma });
                    picks.extend(number(*numbers.start()));
                    if numbers.end() > numbers.start() {
                        picks.extend([self.dash].into_iter().chain(number(*numbers.end())));
                    }
                }
                picks.push(self.newline);
            }
            if !lesson.follow.is_empty() {
                picks.extend(line(&lesson.plan, PLAN_TOKENS)?);
            }
        }
        picks.extend(tokenizer.encode(&format!(" {}", response.trim()))?);
        picks.push(self.answer.stop);
        Ok(picks)
    }
}

impl Grammar for Syntax {
    fn longest(&self) -> usize {
        let range = 2 * digits(0, self.last).count() + 2;
        let lists = 2 * (MOST_RANGES.min(self.last) * range + 2);
        let trace = if self.trigger { TASK_TOKENS + PLAN_TOKENS + 2 + lists } else { 0 };
        (self.headings.concat().len() + trace).saturating_add(self.answer.max_tokens)
    }

    fn walk(&self, walk: &mut Walk) -> Result<(), Wanted> {
        self.read(walk).map(drop)
    }
}

pub(super) fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

impl Trace {
    /// Without `notes`, it has nothing that the model wrote freely.
    pub fn text(&self, tokenizer: &Tokenizer, notes: bool) -> Result<String> {
        let list = |entries: &[Entry]| {
            let range = |Entry { numbers, .. }: &Entry| match (numbers.start(), numbers.end()) {
                (start, end) if start == end => start.to_string(),
                (start, end) => format!("{start}-{end}"),
            };
            if entries.is_empty() { "none".into() } else { entries.iter().map(range).collect::<Vec<_>>().join(", ") }
        };
        let note =
            |tokens: &[u32]| Ok::<_, Error>(if notes { one_line(&tokenizer.decode(tokens)?) } else { "".into() });
        let (task, plan) = (note(&self.task)?, note(&self.plan)?);
        let lines = [("Task", task), ("Reject", list(&self.reject)), ("Follow", list(&self.follow)), ("Plan", plan)];
        let lines = lines.iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| format!("{name}: {text}"));
        Ok(lines.collect::<Vec<_>>().join("\n"))
    }
}
