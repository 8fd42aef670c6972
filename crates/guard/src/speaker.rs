//! A whole backbone in one role: what the policy, the judge and the ranker run on.

use std::sync::Arc;

use edic_engine::{Completion, Engine, Grammar, Prompt, Sampling};
use edic_model::{Adapter, Tokenizer, Transcript};

use crate::{Error, Result};

#[derive(Clone)]
pub struct Speaker {
    pub engine: Engine,
    pub tokenizer: Arc<Tokenizer>,
    /// An untrained backbone has none.
    pub adapter: Option<Arc<Adapter>>,
}

impl Speaker {
    pub fn check_fit(&self, prompt: usize, completion: usize) -> Result<()> {
        let context = self.engine.context();
        if prompt + completion > context {
            let cause = format!("{prompt} tokens to read and {completion} to write are past context_tokens, {context}");
            return Err(Error::Invalid(cause));
        }
        Ok(())
    }

    /// A completion for each sampling. All of them start with the `given` picks, and go on if those end the turn.
    pub async fn write(
        &self,
        tokens: &[u32],
        grammar: Arc<dyn Grammar>,
        given: &[u32],
        samplings: Vec<Sampling>,
    ) -> Result<Vec<Completion>> {
        self.check_fit(tokens.len(), grammar.longest())?;
        let barred = given.last().copied().filter(|&last| last == self.tokenizer.end_of_turn());
        let given = given[..given.len() - usize::from(barred.is_some())].to_vec();
        let (tokens, adapter) = (tokens.to_vec(), self.adapter.clone());
        Ok(self.engine.generate(Prompt { tokens, adapter, grammar, given, barred, samplings }).await?)
    }

    /// The log-probability of each choice.
    pub async fn score(&self, transcript: Transcript) -> Result<Vec<f32>> {
        self.check_fit(transcript.tokens.len(), 0)?;
        Ok(self.engine.score(transcript, self.adapter.clone()).await?)
    }
}
