//! The tagger's loss and gradients on one batch.

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor, Var};
use edic_guard::bundle::Bundle;
use edic_guard::head::Head;
use edic_model::{Decoder, Lora, LoraConfig, Recording, Tensors};
use rand::Rng;

use super::example::Example;
use crate::losses::selection;

/// The tagger in training. Its weights are one map, which holds the adapter's tensors and the head's.
pub struct Trainee<'a> {
    pub decoder: &'a Decoder,
    pub config: LoraConfig,
    pub recording: Recording,
    pub easy_loss: f32,
}

impl Trainee<'_> {
    pub fn first_weights(&self, rng: &mut impl Rng) -> Result<Tensors> {
        let backbone = self.decoder.config();
        let mut weights = Lora::new(self.config.clone(), backbone, self.decoder.ops().device(), rng)?.tensors;
        weights.extend(Head::new(backbone.hidden_size, rng)?.0);
        Ok(weights)
    }

    pub fn weights_of(&self, Bundle { manifest, tagger, head, .. }: &Bundle) -> Result<Tensors> {
        let shape = |config: &LoraConfig| {
            (config.r, config.lora_alpha, config.target_modules.clone(), config.layers_to_transform.clone())
        };
        ensure!(
            shape(&tagger.config) == shape(&self.config)
                && manifest.tagger.backbone_crc32 == self.decoder.checksum(self.decoder.depth())?,
            "the recipe must have the backbone, layers, rank, alpha and targets of the bundle {}",
            manifest.name
        );
        let mut weights = head.0.clone();
        for (name, tensor) in &tagger.tensors {
            weights.insert(name.clone(), tensor.to_device(self.decoder.ops().device())?);
        }
        Ok(weights)
    }

    pub fn parts(&self, weights: &Tensors) -> (Lora, Head) {
        let (tensors, head) = weights.clone().into_iter().partition(|(name, _)| name.contains(".lora_"));
        (Lora { config: self.config.clone(), tensors }, Head(head))
    }

    /// Each window's loss, which is summed over its segments, and an unbiased estimate of their mean's gradient.
    pub fn losses_and_gradients(
        &self,
        weights: &Tensors,
        batch: &[&Example],
        rng: &mut impl Rng,
    ) -> Result<(Vec<f32>, Tensors)> {
        let (lora, mut head) = self.parts(weights);
        let adapter = self.decoder.adapter(&lora)?;
        let sequences: Vec<&[u32]> = batch.iter().map(|example| &example.tokens[..]).collect();
        let (hidden, mut tape) = self.decoder.record(&sequences, &adapter, self.decoder.depth(), self.recording)?;

        // The head is small, so candle differentiates it. The decoder's own backward takes over at `hidden`.
        for weight in head.0.values_mut() {
            *weight = Var::from_tensor(weight)?.into_inner();
        }
        let (hidden, mut windows, mut losses, mut end) = (hidden.to_device(&Device::Cpu)?, Vec::new(), Vec::new(), 0);
        for Example { tokens, window, labels, .. } in batch {
            let input = Var::from_tensor(&hidden.narrow(0, end, tokens.len())?)?;
            end += tokens.len();
            let logits = head.logits(&input, window)?.narrow(0, window.owned.start, labels.len())?;
            let mean = candle_nn::loss::cross_entropy(&logits, &Tensor::new(&labels[..], &Device::Cpu)?)?;
            let loss = (mean * labels.len() as f64)?;
            losses.push(loss.to_scalar::<f32>()?);
            windows.push((input, loss));
        }

        let shares = selection(&losses, self.easy_loss, rng);
        tape.retain(&Vec::from_iter(shares.iter().map(|&share| share > 0.0)))?;
        let kept = || windows.iter().zip(&shares).filter(|&(_, &share)| share > 0.0);
        let weighted = kept().map(|((_, loss), &share)| Ok((loss * (f64::from(share) / batch.len() as f64))?));
        let found = Tensor::stack(&weighted.collect::<Result<Vec<_>>>()?, 0)?.sum_all()?.backward()?;
        let gradient = |of: &Tensor| found.get(of).map(Tensor::detach).context("the head cut a gradient");

        let d_hidden = Tensor::cat(&kept().map(|((input, _), _)| gradient(input)).collect::<Result<Vec<_>>>()?, 0)?;
        let mut gradients = self.decoder.backward(tape, &d_hidden.to_device(self.decoder.ops().device())?)?;
        for (name, weight) in &head.0 {
            gradients.insert(name.clone(), gradient(weight)?);
        }
        Ok((losses, gradients))
    }
}
