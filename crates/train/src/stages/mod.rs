//! The stages that train the policy, the judge and the ranker, and the backbone that they share.

pub mod grpo;
pub mod judge;
pub mod lesson;
pub mod policy;
pub mod ranker;
pub mod sft;

use std::sync::Arc;

use anyhow::Result;
use candle_core::Tensor;
use edic_engine::Engine;
use edic_guard::speaker::Speaker;
use edic_model::{Adapter, Decoder, Lora, Recording, Sequence, Tensors, Tokenizer, Transcript};

use crate::stage::Stage;

/// A figure for each choice of each transcript.
pub type PerChoice = Vec<Vec<f32>>;

/// One backbone, loaded once for training and for the rollouts that the serving engine draws.
pub struct Workshop<'a> {
    pub decoder: Arc<Decoder>,
    pub tokenizer: Arc<Tokenizer>,
    pub engine: Engine,
    pub runtime: tokio::runtime::Runtime,
    pub recording: Recording,
    /// A step's transcripts go through the model about this many tokens at a time.
    pub pass_tokens: usize,
    pub stage: Stage<'a>,
}

pub fn with_weights(lora: &Lora, weights: &Tensors) -> Lora {
    Lora { config: lora.config.clone(), tensors: weights.clone() }
}

pub fn count_tokens<'a>(transcripts: impl IntoIterator<Item = &'a Transcript>) -> usize {
    transcripts.into_iter().map(|transcript| transcript.tokens.len()).sum()
}

/// The sum of two passes' gradients.
pub fn add(total: &mut Option<Tensors>, more: Option<Tensors>) -> Result<()> {
    for (name, gradient) in more.into_iter().flatten() {
        let total = total.get_or_insert_default();
        let sum = total.get(&name).map_or(Ok(gradient.clone()), |sum| sum + &gradient)?;
        total.insert(name, sum);
    }
    Ok(())
}

/// The rows that make the choices, in a pass over `batch`.
fn choosing_rows(batch: &[&Transcript]) -> Vec<u32> {
    let starts = batch.iter().scan(0, |end, one| Some((std::mem::replace(end, *end + one.tokens.len()), one)));
    starts.flat_map(|(start, one)| one.choices.iter().map(move |choice| (start + choice.after) as u32)).collect()
}

fn by_transcript(batch: &[&Transcript], figures: Vec<f32>) -> PerChoice {
    let mut figures = figures.into_iter();
    batch.iter().map(|one| figures.by_ref().take(one.choices.len()).collect()).collect()
}

impl Workshop<'_> {
    pub fn speaker(&self, lora: &Lora) -> Result<Speaker> {
        let adapter = Some(Arc::new(self.decoder.adapter(lora)?));
        Ok(Speaker { engine: self.engine.clone(), tokenizer: self.tokenizer.clone(), adapter })
    }

    pub fn log_probs(&self, adapter: &Adapter, batch: &[&Transcript]) -> Result<PerChoice> {
        let mut sequences: Vec<Sequence> = batch.iter().map(|one| one.tokens[..].into()).collect();
        let hidden = self.decoder.forward(&mut sequences, Some(adapter), self.decoder.depth())?;
        let hidden = hidden.index_select(&Tensor::new(choosing_rows(batch), hidden.device())?, 0)?;
        let choices: Vec<_> = batch.iter().flat_map(|one| &one.choices).collect();
        Ok(by_transcript(batch, self.decoder.log_probs(&hidden, &choices)?))
    }

    /// The adapter's gradients under a loss, where `derive` gives the loss's derivative by each log-probability.
    /// The backward spends nothing on a transcript whose derivatives are all 0.
    pub fn gradients(
        &self,
        adapter: &Adapter,
        batch: &[&Transcript],
        derive: impl FnOnce(PerChoice) -> PerChoice,
    ) -> Result<Option<Tensors>> {
        let (decoder, device) = (&self.decoder, self.decoder.ops().device());
        let sequences: Vec<&[u32]> = batch.iter().map(|one| &one.tokens[..]).collect();
        let (hidden, mut tape) = decoder.record(&sequences, adapter, decoder.depth(), self.recording)?;
        let (rows, choices) = (Tensor::new(choosing_rows(batch), device)?, batch.iter().flat_map(|one| &one.choices));
        let (log_probs, directions) =
            decoder.log_probs_and_gradients(&hidden.index_select(&rows, 0)?, &Vec::from_iter(choices))?;

        let derivatives = derive(by_transcript(batch, log_probs));
        let keep: Vec<bool> = derivatives.iter().map(|own| own.iter().any(|&one| one != 0.0)).collect();
        if !keep.contains(&true) {
            return Ok(None);
        }
        let d_rows = directions.broadcast_mul(&Tensor::new(derivatives.concat(), device)?.unsqueeze(1)?)?;
        let kept = sequences.iter().zip(&keep).flat_map(|(tokens, &keep)| std::iter::repeat_n(keep, tokens.len()));
        let kept = Tensor::from_iter((0u32..).zip(kept).filter_map(|(row, keep)| keep.then_some(row)), device)?;
        tape.retain(&keep)?;
        Ok(Some(decoder.backward(tape, &hidden.zeros_like()?.index_add(&rows, &d_rows, 0)?.index_select(&kept, 0)?)?))
    }
}
