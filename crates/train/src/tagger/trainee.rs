//! The tagger's loss and gradients on one batch.

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor, Var};
use edic_guard::bundle::TaggerRole;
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

    /// The weights to tune, which were trained in `role`.
    pub fn weights_of(&self, role: &TaggerRole, lora: &Lora, head: &Head) -> Result<Tensors> {
        let shape = |config: &LoraConfig| {
            (config.r, config.lora_alpha, config.target_modules.clone(), config.layers_to_transform.clone())
        };
        ensure!(
            shape(&lora.config) == shape(&self.config)
                && role.backbone_crc32 == self.decoder.checksum(self.decoder.depth())?,
            "the recipe must have the backbone, layers, rank, alpha and targets of the bundle that it starts from"
        );
        let mut weights = head.0.clone();
        for (name, tensor) in &lora.tensors {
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
        let (hidden, cpu) = (Var::from_tensor(&hidden.to_device(&Device::Cpu)?)?, &Device::Cpu);
        // The logits that each label picks, as indices into all of them.
        let (mut windows, mut picks, mut end, mut spans) = (Vec::new(), Vec::new(), 0, 0);
        for Example { tokens, window, labels, .. } in batch {
            end += tokens.len();
            windows.push((window, end));
            picks.extend(window.owned.clone().zip(labels).map(|(span, label)| 3 * (spans + span) as u32 + label));
            spans += window.spans.len();
        }
        let log_probs = candle_nn::ops::log_softmax(&head.logits(&hidden, &windows)?, 1)?;
        let each = log_probs.flatten_all()?.index_select(&Tensor::new(picks, cpu)?, 0)?.neg()?;
        let mut values = each.to_vec1::<f32>()?.into_iter();
        let losses: Vec<f32> = batch.iter().map(|example| values.by_ref().take(example.labels.len()).sum()).collect();

        let shares = selection(&losses, self.easy_loss, rng);
        tape.retain(&Vec::from_iter(shares.iter().map(|&share| share > 0.0)))?;
        let weights = batch
            .iter()
            .zip(&shares)
            .flat_map(|(one, share)| one.labels.iter().map(move |_| share / batch.len() as f32));
        let found = (each * Tensor::from_iter(weights, cpu)?)?.sum_all()?.backward()?;
        let gradient = |of: &Tensor| found.get(of).map(Tensor::detach).context("the head cut a gradient");

        let (d_hidden, kept) = (gradient(&hidden)?, (0..batch.len()).filter(|&index| shares[index] > 0.0));
        let kept =
            kept.map(|index| d_hidden.narrow(0, windows[index].1 - sequences[index].len(), sequences[index].len()));
        let d_hidden = Tensor::cat(&kept.collect::<Result<Vec<_>, _>>()?, 0)?;
        let mut gradients = self.decoder.backward(tape, &d_hidden.to_device(self.decoder.ops().device())?)?;
        for (name, weight) in &head.0 {
            gradients.insert(name.clone(), gradient(weight)?);
        }
        Ok((losses, gradients))
    }
}
