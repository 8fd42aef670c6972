//! One thread owns the decoder. Callers queue work through an [`Engine`], and what arrives together shares a pass.

mod generation;
mod grammar;
mod scheduler;
mod worker;

use std::sync::{Arc, mpsc};

use candle_core::Tensor;
use edic_model::{Adapter, Decoder, Transcript};
use tokio::sync::oneshot;

use generation::Task;
pub use generation::{Completion, Prompt, Sampling};
pub use grammar::{Finish, FreeText, Grammar, Walk, Wanted};
use scheduler::{Budget, Job};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the model failed: {0}")]
    Model(String),
    #[error("the engine stopped before it finished the work")]
    Stopped,
}

impl Error {
    fn model(cause: impl std::fmt::Display) -> Self {
        Self::Model(cause.to_string())
    }
}

/// Sequences to run through the first `depth` layers, with no decoding.
pub struct Encoding {
    pub sequences: Vec<Vec<u32>>,
    pub adapter: Option<Arc<Adapter>>,
    pub depth: usize,
}

enum Work {
    Encode(Job<Encoding, Vec<Tensor>>),
    Generate(Job<Task, Vec<Completion>>),
}

/// A handle on the engine's thread, which ends with the last handle. Dropping a call's future drops its work.
#[derive(Clone)]
pub struct Engine {
    queue: mpsc::Sender<Work>,
    budget: Budget,
    context: usize,
}

impl Engine {
    pub fn start(decoder: impl Into<Arc<Decoder>>) -> Result<Self> {
        let decoder = decoder.into();
        // A GPU orders work within a thread only, and the engine's thread must find the weights in place.
        decoder.ops().device().synchronize().map_err(Error::model)?;
        let budget = if decoder.ops().device().is_cpu() { Budget::CPU } else { Budget::GPU };
        let context = decoder.config().max_position_embeddings.min(budget.cached_tokens);
        let (queue, arrivals) = mpsc::channel();
        std::thread::spawn(move || worker::run(&decoder, budget, &arrivals));
        Ok(Self { queue, budget, context })
    }

    /// About how many tokens one pass takes. Larger jobs make other callers wait longer.
    pub fn batch_tokens(&self) -> usize {
        self.budget.encode_tokens
    }

    /// The most tokens in a prompt and its completion together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The hidden states of each sequence, on the CPU.
    pub async fn encode(&self, encoding: Encoding) -> Result<Vec<Tensor>> {
        self.submit(encoding, Work::Encode).await
    }

    /// A completion for each of the prompt's samplings.
    pub async fn generate(&self, prompt: Prompt) -> Result<Vec<Completion>> {
        let longest = self.fitting(prompt.tokens.len(), prompt.grammar.longest())?;
        let mut completions = Vec::new();
        for samplings in prompt.samplings.chunks(self.budget.cached_tokens / longest) {
            let task = Task::Write(Prompt { samplings: samplings.to_vec(), ..prompt.clone() });
            completions.extend(self.submit(task, Work::Generate).await?);
        }
        Ok(completions)
    }

    /// The log-probability of each of the transcript's choices.
    pub async fn score(&self, transcript: Transcript, adapter: Option<Arc<Adapter>>) -> Result<Vec<f32>> {
        self.fitting(transcript.tokens.len(), 0)?;
        Ok(self.submit(Task::Score(transcript, adapter), Work::Generate).await?.remove(0).log_probs)
    }

    fn fitting(&self, prompt: usize, completion: usize) -> Result<usize> {
        let tokens = prompt.checked_add(completion).filter(|&tokens| prompt > 0 && tokens <= self.context);
        tokens.ok_or_else(|| Error::model(format!("a prompt and its completion take 1 to {} tokens", self.context)))
    }

    async fn submit<I, O>(&self, input: I, kind: impl FnOnce(Job<I, O>) -> Work) -> Result<O> {
        let (reply, result) = oneshot::channel();
        self.queue.send(kind(Job::new(input, reply))).map_err(|_| Error::Stopped)?;
        result.await.map_err(|_| Error::Stopped)?
    }
}
