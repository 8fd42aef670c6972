//! One model that scores windows: the tagger, or the screen.

use std::sync::Arc;

use candle_core::Tensor;
use edic_engine::{Encoding, Engine};
use edic_model::Adapter;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::cache::{Cache, Memory};
use crate::head::Head;
use crate::verdict::Probabilities;
use crate::window::{Framing, Window};
use crate::{Error, Result};

/// How many jobs one request keeps queued. Few, so that a huge request takes turns with small ones.
const JOBS_IN_FLIGHT: usize = 2;

pub struct Labeller {
    pub name: &'static str,
    pub engine: Engine,
    pub framing: Framing,
    pub adapter: Option<Arc<Adapter>>,
    pub depth: usize,
    pub head: Head,
    pub cache: Cache,
}

/// A request's windows, each after the number of its document.
pub struct Plan {
    pub prefix: Vec<u32>,
    pub windows: Vec<(usize, Window)>,
}

impl Plan {
    pub fn tokens(&self) -> usize {
        self.windows.iter().map(|(_, window)| self.prefix.len() + window.tokens.len()).sum()
    }
}

impl Labeller {
    /// Scores the parts that the windows own. `join` makes each one's new entry in `scores` from the old one and that.
    pub async fn score(
        &self,
        plan: &Plan,
        memory: Memory,
        scores: &mut [Vec<Probabilities>],
        join: impl Fn(Probabilities, Probabilities) -> Probabilities,
    ) -> Result<()> {
        metrics::counter!("edic_labelled_tokens_total", "model" => self.name).increment(plan.tokens() as u64);
        let (mut jobs, mut room) = (Vec::<Vec<&Window>>::new(), 0usize);
        for (_, window) in &plan.windows {
            let tokens = plan.prefix.len() + window.tokens.len();
            match jobs.last_mut().filter(|_| tokens <= room) {
                Some(job) => job.push(window),
                None => {
                    jobs.push(vec![window]);
                    room = self.engine.batch_tokens() / JOBS_IN_FLIGHT;
                }
            }
            room = room.saturating_sub(tokens);
        }
        let jobs: Vec<_> = jobs.into_iter().map(|job| self.score_job(&plan.prefix, job, memory)).collect();
        let found = stream::iter(jobs).buffered(JOBS_IN_FLIGHT).try_concat().await?;
        for ((document, window), found) in plan.windows.iter().zip(found) {
            for (score, &found) in scores[*document][window.owned_parts()].iter_mut().zip(&found[window.owned.clone()])
            {
                *score = join(*score, found);
            }
        }
        Ok(())
    }

    /// For each window, the probabilities of all its parts.
    async fn score_job(
        &self,
        prefix: &[u32],
        windows: Vec<&Window>,
        memory: Memory,
    ) -> Result<Vec<Vec<Probabilities>>> {
        let keys: Vec<_> = windows.iter().map(|window| self.cache.key(prefix, window, memory)).collect();
        let mut scores: Vec<_> =
            keys.iter().map(|key| key.and_then(|key| self.cache.get(&key)).unwrap_or_default()).collect();
        let missing: Vec<usize> = (0..windows.len()).filter(|&index| scores[index].is_empty()).collect();
        if !missing.is_empty() {
            let sequences = missing.iter().map(|&index| [prefix, &windows[index].tokens].concat()).collect();
            let encoding = Encoding { sequences, adapter: self.adapter.clone(), depth: self.depth };
            for (index, hidden) in missing.into_iter().zip(self.engine.encode(encoding).await?) {
                scores[index] = self.probabilities(&hidden, windows[index])?;
                keys[index].inspect(|&key| self.cache.put(key, &scores[index]));
                tokio::task::coop::consume_budget().await;
            }
        }
        Ok(scores)
    }

    fn probabilities(&self, hidden: &Tensor, window: &Window) -> Result<Vec<Probabilities>> {
        let logits = self.head.logits(hidden, &[(window, hidden.dim(0)?)])?;
        let probabilities = candle_nn::ops::softmax(&logits, 1)?.flatten_all()?.to_vec1::<f32>()?;
        if !probabilities.iter().all(|p| p.is_finite()) {
            return Err(Error::NotFinite);
        }
        Ok(probabilities.as_chunks().0.to_vec())
    }
}
