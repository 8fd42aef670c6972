//! Supervised fine-tuning: cross-entropy on the picks of written transcripts.

use anyhow::{Result, ensure};
use edic_model::{Lora, Transcript};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::{Workshop, add, count_tokens, with_weights};
use crate::losses::selection;
use crate::recipe::Sft;
use crate::stage::{Stage, batches, figures, mean};

pub fn train(shop: &Workshop, name: &str, start: &Lora, examples: &[Transcript], settings: &Sft) -> Result<Lora> {
    ensure!(!examples.is_empty(), "no case of the training split has the responses that {name} learns from");
    let (rng, mut order) = (&mut ChaCha8Rng::seed_from_u64(shop.stage.seed), Vec::new());
    for epoch in 0..settings.epochs {
        order.extend(examples);
        order[epoch * examples.len()..].shuffle(rng);
    }
    let steps = batches(order, settings.batch_tokens, |one| one.tokens.len());
    eprintln!("{name}: {} examples, {} tokens", examples.len(), settings.epochs * count_tokens(examples));

    let inputs = (settings, Vec::from_iter(examples.iter().map(|one| &one.tokens)));
    let stage = Stage { name, ..shop.stage };
    let weights = stage.train(start.tensors.clone(), (steps.len(), settings.learning_rate), inputs, |mut step| {
        let (batch, adapter) = (&steps[step.index()], shop.decoder.adapter(&with_weights(start, step.weights))?);
        let (mut total, mut picks, mut words) = (None, Vec::new(), Vec::new());
        for pass in batches(batch.iter().copied(), shop.pass_tokens, |one| one.tokens.len()) {
            let weights = |one: &Transcript| -> Vec<f32> {
                one.choices.iter().map(|choice| choice.among.as_ref().map_or(settings.text_weight, |_| 1.0)).collect()
            };
            let gradients = shop.gradients(&adapter, &pass, |log_probs| {
                let mut losses = Vec::new();
                for (one, own) in pass.iter().zip(&log_probs) {
                    losses.push(own.iter().zip(weights(one)).map(|(log_prob, weight)| -weight * log_prob).sum());
                    for (choice, log_prob) in one.choices.iter().zip(own) {
                        if choice.among.is_some() { &mut picks } else { &mut words }.push(-log_prob);
                    }
                }
                let shares = selection(&losses, settings.easy_loss, &mut step.rng);
                let derivatives = |(one, share): (&&Transcript, f32)| {
                    weights(one).iter().map(|weight| -weight * share / batch.len() as f32).collect()
                };
                pass.iter().zip(shares).map(derivatives).collect()
            })?;
            add(&mut total, gradients)?;
        }
        let tokens = count_tokens(batch.iter().copied()) as f64;
        Ok((total, figures([("label loss", mean(picks)), ("text loss", mean(words)), ("tokens", tokens)])))
    })?;
    Ok(with_weights(start, &weights))
}
