//! One sequence being generated.

use candle_core::Tensor;
use candle_transformers::generation::LogitsProcessor;
use edic_model::{Decoder, KvCache, Sequence};

use crate::{Error, Result};

pub struct Prompt {
    pub tokens: Vec<u32>,
    pub max_tokens: usize,
    /// 0 always takes the likeliest token.
    pub temperature: f64,
    pub seed: u64,
    pub stop: u32,
}

impl Prompt {
    pub(crate) fn cached_tokens(&self) -> usize {
        self.tokens.len().saturating_add(self.max_tokens)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Completion {
    /// Without the stop token.
    pub tokens: Vec<u32>,
    pub finish: Finish,
}

pub(crate) struct Generation {
    tokens: Vec<u32>,
    /// How many of `tokens` are in the cache.
    read: usize,
    cache: KvCache,
    sampler: LogitsProcessor,
}

impl Generation {
    pub fn new(prompt: &Prompt, decoder: &Decoder) -> Result<Self> {
        let cache = decoder.cache(prompt.cached_tokens()).map_err(Error::model)?;
        let sampler = LogitsProcessor::new(prompt.seed, Some(prompt.temperature), None);
        Ok(Self { tokens: prompt.tokens.clone(), read: 0, cache, sampler })
    }

    pub fn unread(&self) -> usize {
        self.tokens.len() - self.read
    }

    /// The next `count` unread tokens, which the caller must run.
    pub fn advance(&mut self, count: usize) -> Sequence<'_> {
        self.read += count;
        Sequence { tokens: &self.tokens[self.read - count..self.read], cache: Some(&mut self.cache) }
    }

    /// Draws the next token, and returns the completion if that ends it.
    pub fn draw(&mut self, prompt: &Prompt, logits: &Tensor) -> Result<Option<Completion>> {
        if !logits.sum_all().and_then(|sum| sum.to_scalar::<f32>()).map_err(Error::model)?.is_finite() {
            return Err(Error::model("its logits are not finite"));
        }
        let token = self.sampler.sample(logits).map_err(Error::model)?;
        let finish = if token == prompt.stop {
            Some(Finish::Stop)
        } else {
            self.tokens.push(token);
            (self.tokens.len() == prompt.cached_tokens()).then_some(Finish::Length)
        };
        Ok(finish.map(|finish| Completion { tokens: self.tokens.split_off(prompt.tokens.len()), finish }))
    }
}
