//! What a model may write. A grammar is plain code that says fixed tokens and asks for picks.
//!
//! The same walk constrains decoding, reads a completion, and turns a written example into a transcript.

use edic_model::{Among, Choice, Transcript};

/// The walk stopped at a pick that has not been made, or that was not allowed.
#[derive(Debug)]
pub struct Wanted(pub Among);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
}

pub trait Grammar: Send + Sync {
    /// The most tokens that a walk adds.
    fn longest(&self) -> usize;
    fn walk(&self, walk: &mut Walk) -> Result<(), Wanted>;
}

pub struct Walk<'a> {
    picks: &'a [u32],
    pub transcript: Transcript,
}

impl<'a> Walk<'a> {
    /// `prompt` has at least one token.
    pub fn new(prompt: &[u32], picks: &'a [u32]) -> Self {
        Self { picks, transcript: Transcript { tokens: prompt.to_vec(), choices: Vec::new() } }
    }

    /// How many picks have been used.
    pub fn picked(&self) -> usize {
        self.transcript.choices.len()
    }

    pub fn say(&mut self, tokens: &[u32]) {
        self.transcript.tokens.extend(tokens);
    }

    /// The index of the pick among `tokens`.
    pub fn one_of(&mut self, tokens: &[u32]) -> Result<usize, Wanted> {
        let token = self.pick(Some(tokens.into()))?;
        Ok(tokens.iter().position(|&one| one == token).expect("a pick is among its tokens"))
    }

    /// Free text, without the one of `stops` that ends it.
    pub fn text(&mut self, stops: &[u32], most: usize) -> Result<(Vec<u32>, Finish), Wanted> {
        let mut text = Vec::new();
        while text.len() < most {
            let token = self.pick(None)?;
            if stops.contains(&token) {
                return Ok((text, Finish::Stop));
            }
            text.push(token);
        }
        Ok((text, Finish::Length))
    }

    fn pick(&mut self, among: Among) -> Result<u32, Wanted> {
        let allowed = |token: &&u32| among.as_ref().is_none_or(|among| among.contains(token));
        let Some(&token) = self.picks.get(self.picked()).filter(allowed) else { return Err(Wanted(among)) };
        let Transcript { tokens, choices } = &mut self.transcript;
        choices.push(Choice { after: tokens.len() - 1, token, among });
        tokens.push(token);
        Ok(token)
    }
}

/// Anything, up to `stop`.
pub struct FreeText {
    pub stop: u32,
    pub max_tokens: usize,
}

impl FreeText {
    pub fn read(&self, walk: &mut Walk) -> Result<(Vec<u32>, Finish), Wanted> {
        walk.text(&[self.stop], self.max_tokens)
    }
}

impl Grammar for FreeText {
    fn longest(&self) -> usize {
        self.max_tokens
    }

    fn walk(&self, walk: &mut Walk) -> Result<(), Wanted> {
        self.read(walk).map(drop)
    }
}
