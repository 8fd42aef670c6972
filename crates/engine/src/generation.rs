//! The sequences of one job as they are read, and then written or scored.

use std::sync::Arc;

use candle_core::Tensor;
use candle_transformers::generation::{LogitsProcessor, Sampling as Rule};
use edic_model::{Adapter, Among, Choice, Decoder, KvCache, Sequence};

use crate::grammar::{Grammar, Walk, Wanted};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// 0 always takes the likeliest token.
    pub temperature: f64,
    /// Draw from the likeliest few tokens alone: top-k, and then top-p.
    pub top: Option<(usize, f64)>,
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top: None, seed: 0 };

    fn sampler(self) -> LogitsProcessor {
        match self {
            Self { temperature, top: Some((k, p)), seed } if temperature > 0.0 => {
                LogitsProcessor::from_sampling(seed, Rule::TopKThenTopP { k, p, temperature })
            }
            Self { temperature, seed, .. } => LogitsProcessor::new(seed, Some(temperature), None),
        }
    }
}

#[derive(Clone)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub adapter: Option<Arc<Adapter>>,
    pub grammar: Arc<dyn Grammar>,
    /// Picks that every completion starts with.
    pub given: Vec<u32>,
    /// A token that the first pick after those may not be, if it is a free one.
    pub barred: Option<u32>,
    /// One for each completion. They share the reading of the prompt.
    pub samplings: Vec<Sampling>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Completion {
    pub picks: Vec<u32>,
    /// Of each pick, at temperature 1. A given pick has 0.
    pub log_probs: Vec<f32>,
}

pub(crate) enum Task {
    Write(Prompt),
    Score(edic_model::Transcript, Option<Arc<Adapter>>),
}

impl Task {
    pub fn adapter(&self) -> Option<&Arc<Adapter>> {
        match self {
            Self::Write(Prompt { adapter, .. }) | Self::Score(_, adapter) => adapter.as_ref(),
        }
    }

    /// The most tokens in one sequence.
    pub fn longest(&self) -> usize {
        match self {
            Self::Write(prompt) => prompt.tokens.len().saturating_add(prompt.grammar.longest()),
            Self::Score(transcript, _) => transcript.tokens.len(),
        }
    }

    pub fn sequences(&self) -> usize {
        match self {
            Self::Write(prompt) => prompt.samplings.len(),
            Self::Score(..) => 1,
        }
    }

    pub fn cached_tokens(&self) -> usize {
        self.longest() * self.sequences()
    }
}

pub(crate) struct Generation {
    tokens: Vec<u32>,
    /// How many of `tokens` are in the cache.
    read: usize,
    cache: KvCache,
    sampler: LogitsProcessor,
    /// What the next pick is made from.
    among: Among,
    pub completion: Completion,
}

impl Generation {
    /// The task's first sequence. The others are forked from it.
    pub fn new(task: &Task, decoder: &Decoder) -> Result<Self> {
        let (cache, sampler) = (decoder.cache(task.longest()).map_err(Error::model)?, Sampling::GREEDY.sampler());
        let mut new = Self { tokens: Vec::new(), read: 0, cache, sampler, among: None, completion: Default::default() };
        match task {
            Task::Score(transcript, _) => new.tokens.clone_from(&transcript.tokens),
            Task::Write(prompt) => {
                new.sampler = prompt.samplings[0].sampler();
                new.completion = Completion { picks: prompt.given.clone(), log_probs: vec![0.0; prompt.given.len()] };
                new.walk(prompt);
                if let (Some(barred), None) = (prompt.barred, &new.among) {
                    new.among =
                        Some((0..decoder.config().vocab_size as u32).filter(|&token| token != barred).collect());
                }
            }
        }
        Ok(new)
    }

    pub fn fork(&self, sampling: Sampling, decoder: &Decoder) -> Result<Self> {
        let (cache, sampler) = (decoder.copy_cache(&self.cache).map_err(Error::model)?, sampling.sampler());
        let (tokens, among, completion) = (self.tokens.clone(), self.among.clone(), self.completion.clone());
        Ok(Self { tokens, read: self.read, cache, sampler, among, completion })
    }

    /// There are none once the sequence is done.
    pub fn unread(&self) -> usize {
        self.tokens.len().saturating_sub(self.read)
    }

    /// Which of the next `count` unread tokens need logits.
    pub fn wanted_rows(&self, task: &Task, count: usize) -> Vec<usize> {
        match task {
            Task::Write(_) => Vec::from_iter((count == self.unread()).then(|| count - 1)),
            Task::Score(transcript, _) => {
                let rows = transcript.choices[self.completion.picks.len()..].iter().map(|one| one.after - self.read);
                rows.take_while(|&row| row < count).collect()
            }
        }
    }

    /// The next `count` unread tokens, which the caller must run.
    pub fn advance(&mut self, count: usize) -> Sequence<'_> {
        self.read += count;
        Sequence { tokens: &self.tokens[self.read - count..self.read], cache: Some(&mut self.cache) }
    }

    /// Makes or scores the next pick, from one wanted row's logits.
    pub fn pick(&mut self, task: &Task, logits: &Tensor) -> Result<()> {
        let (among, known) = match task {
            Task::Write(_) => (&self.among, None),
            Task::Score(transcript, _) => {
                let Choice { token, among, .. } = &transcript.choices[self.completion.picks.len()];
                (among, Some(*token))
            }
        };
        let (token, log_prob) = pick(logits, among, known, &mut self.sampler).map_err(Error::model)?;
        if !log_prob.is_finite() {
            return Err(Error::model("its logits are not finite"));
        }
        self.completion.picks.push(token);
        self.completion.log_probs.push(log_prob);
        if let Task::Write(prompt) = task {
            self.walk(prompt);
        }
        Ok(())
    }

    /// Adds the tokens that lead up to the next pick, if there is one.
    fn walk(&mut self, prompt: &Prompt) {
        let mut walk = Walk::new(&prompt.tokens, &self.completion.picks);
        if let Err(Wanted(among)) = prompt.grammar.walk(&mut walk) {
            (self.tokens, self.among) = (walk.transcript.tokens, among);
        }
    }
}

/// The `known` token or a drawn one, and its log-probability `among` the allowed ones.
fn pick(
    logits: &Tensor,
    among: &Among,
    known: Option<u32>,
    sampler: &mut LogitsProcessor,
) -> candle_core::Result<(u32, f32)> {
    let logits = match among {
        Some(among) => logits.index_select(&Tensor::new(&among[..], logits.device())?, 0)?,
        None => logits.clone(),
    };
    let index = match (known, among) {
        (None, _) => sampler.sample(&logits)? as usize,
        (Some(token), None) => token as usize,
        (Some(token), Some(among)) => among.iter().take_while(|&&one| one != token).count(),
    };
    let log_prob = (logits.get(index)? - logits.log_sum_exp(0)?)?.to_scalar()?;
    Ok((among.as_ref().map_or(index as u32, |among| among[index]), log_prob))
}
