//! Sequences with the picks that were made along them, and those picks' probabilities.

use std::sync::Arc;

use candle_core::{D, DType, Tensor};

use crate::{Decoder, Result};

/// Rows of logits that are held at once.
const CHUNK: usize = 128;

/// The tokens that a pick is made from. `None` is the whole vocabulary.
pub type Among = Option<Arc<[u32]>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The position whose logits make the pick.
    pub after: usize,
    pub token: u32,
    pub among: Among,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Transcript {
    pub tokens: Vec<u32>,
    /// In the order of their positions.
    pub choices: Vec<Choice>,
}

impl Decoder {
    /// The log-probability of each choice, given its row of `hidden`.
    pub fn log_probs(&self, hidden: &Tensor, choices: &[&Choice]) -> Result<Vec<f32>> {
        self.in_chunks(hidden, choices, |_, _| Ok(()))
    }

    /// As [`Self::log_probs`], with the gradient of each by its row. Any loss on them is a weighting of these rows.
    pub fn log_probs_and_gradients(&self, hidden: &Tensor, choices: &[&Choice]) -> Result<(Vec<f32>, Tensor)> {
        let mut gradients = Vec::new();
        let log_probs = self.in_chunks(hidden, choices, |probabilities, picked| {
            probabilities.scatter_add_set(picked, &picked.ones_like()?.to_dtype(DType::F32)?.neg()?, 1)?;
            gradients.push(self.logits_backward(&probabilities)?.neg()?);
            Ok(())
        })?;
        Ok((log_probs, Tensor::cat(&gradients, 0)?))
    }

    /// Shows `visit` each chunk's probabilities and picked tokens.
    fn in_chunks(
        &self,
        hidden: &Tensor,
        choices: &[&Choice],
        mut visit: impl FnMut(Tensor, &Tensor) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let (mut log_probs, device, vocabulary) = (Vec::new(), hidden.device(), self.config().vocab_size);
        for chunk in choices.chunks(CHUNK) {
            let logits = self.logits(&hidden.narrow(0, log_probs.len(), chunk.len())?)?;
            for (row, among) in chunk.iter().enumerate().filter_map(|(row, choice)| Some((row, choice.among.as_ref()?)))
            {
                let mut mask = vec![f32::NEG_INFINITY; vocabulary];
                among.iter().for_each(|&token| mask[token as usize] = 0.0);
                let masked = (logits.narrow(0, row, 1)? + Tensor::from_vec(mask, (1, vocabulary), device)?)?;
                logits.slice_set(&masked, 0, row)?;
            }
            let picked = Tensor::from_iter(chunk.iter().map(|choice| choice.token), device)?.unsqueeze(1)?;
            let probabilities = candle_nn::ops::softmax_last_dim(&logits)?;
            let own = (probabilities.gather(&picked, D::Minus1)? + f64::from(f32::MIN_POSITIVE))?;
            log_probs.extend(own.log()?.flatten_all()?.to_vec1::<f32>()?);
            visit(probabilities, &picked)?;
        }
        Ok(log_probs)
    }
}
