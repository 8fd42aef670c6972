//! Who writes `act`'s response, and the two writers that have no trace.

use std::sync::Arc;

use edic_engine::{Finish, FreeText, Sampling};

use crate::api::{FinishReason, Usage};
use crate::blocking::{process, text_bytes};
use crate::chat::{self, Endpoint};
use crate::speaker::Speaker;
use crate::{Result, prompt};

#[derive(Clone)]
pub struct Written {
    pub response: String,
    pub finish: FinishReason,
}

impl From<Finish> for FinishReason {
    fn from(finish: Finish) -> Self {
        if finish == Finish::Stop { Self::Stop } else { Self::Length }
    }
}

/// A model that only answers, from the documents that it is given.
#[derive(Clone, Copy)]
pub enum Plain<'a> {
    /// An untrained backbone, under these rules.
    Backbone(&'a Speaker, &'static str),
    Responder(&'a Endpoint),
}

impl Plain<'_> {
    pub async fn write(
        self,
        query: Option<String>,
        documents: Vec<String>,
        max_tokens: usize,
        sampling: Sampling,
        usage: &mut Usage,
    ) -> Result<Written> {
        match self {
            Self::Backbone(speaker, rules) => {
                let (shared, bytes) = (speaker.tokenizer.clone(), text_bytes(&query, &documents));
                let tokens =
                    process(bytes, move || Ok(prompt::answer(&shared, rules, query.as_deref(), &documents)?)).await?;
                let stop = speaker.tokenizer.end_of_turn();
                let grammar = Arc::new(FreeText { stop, max_tokens });
                let picks = speaker.write(&tokens, grammar, &[], vec![sampling]).await?.remove(0).picks;
                *usage += Usage { input_tokens: tokens.len(), output_tokens: picks.len() };
                let finish = if picks.ends_with(&[stop]) { FinishReason::Stop } else { FinishReason::Length };
                Ok(Written { response: speaker.tokenizer.decode(&picks)?.trim().to_owned(), finish })
            }
            Self::Responder(endpoint) => {
                let (messages, temperature) = (prompt::responder(query.as_deref(), &documents), sampling.temperature);
                // Some endpoints take only 32 bits.
                let seed = (temperature > 0.0).then_some(sampling.seed % (1 << 31));
                let request = chat::Request { messages, max_tokens, temperature, seed, response_format: None };
                let answer = endpoint.complete(&request).await?;
                *usage += answer.usage;
                Ok(Written { response: answer.text, finish: answer.finish })
            }
        }
    }
}
