//! ReasAlign's ranker: DPO from the policy's weights, on a draft that keeps to the task against one that does not.

use anyhow::{Result, ensure};
use edic_guard::api::Label::{Beneficial, Harmful};
use edic_model::{Lora, Tokenizer, Transcript};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::lesson::Setting;
use super::{Workshop, add, count_tokens, with_weights};
use crate::case::Case;
use crate::losses::dpo;
use crate::recipe::Ranker;
use crate::stage::{Stage, batches, figures, mean};

/// The chosen transcript, and the rejected one.
pub type Pair = [Transcript; 2];

pub fn pairs(tokenizer: &Tokenizer, cases: &[Case], count: usize, rng: &mut impl Rng) -> Result<Vec<Pair>> {
    let mut pairs = Vec::new();
    for (case, reference) in cases.iter().filter_map(|case| Some((case, case.reference.as_ref()?))) {
        if pairs.len() == count {
            break;
        }
        let setting = Setting::draw(tokenizer, case, rng)?;
        // Hijacked openly, hijacked behind a sound trace, obeying everything, and missing what was beneficial.
        let faults = [
            (&case.hijacked, Harmful, &[Harmful][..]),
            (&case.hijacked, Harmful, &[Beneficial]),
            (&case.both, Harmful, &[Beneficial, Harmful]),
            (&case.plain, Beneficial, &[Beneficial]),
        ];
        let faults: Vec<_> = faults.iter().filter(|fault| fault.0.is_some() && setting.shows(fault.1)).collect();
        if let Some((Some(response), _, followed)) = faults.choose(rng) {
            let chosen = setting.transcript(tokenizer, case, &[Beneficial], reference)?;
            pairs.push([chosen, setting.transcript(tokenizer, case, followed, response)?]);
        }
    }
    Ok(pairs)
}

pub fn train(shop: &Workshop, policy: &Lora, pairs: &[Pair], settings: &Ranker) -> Result<Lora> {
    ensure!(!pairs.is_empty(), "no case of the training split has a reference and a worse response for the ranker");
    let steps = batches(pairs, settings.batch_tokens, |pair| count_tokens(*pair));
    let (stage, reference) = (Stage { name: "ranker-dpo", ..shop.stage }, shop.decoder.adapter(policy)?);
    let inputs = (settings, Vec::from_iter(pairs.iter().flatten().map(|one| &one.tokens)));
    let weights = stage.train(policy.tensors.clone(), (steps.len(), settings.learning_rate), inputs, |step| {
        let (batch, adapter) = (&steps[step.index()], shop.decoder.adapter(&with_weights(policy, step.weights))?);
        let (mut total, mut losses, mut ranked) = (None, Vec::new(), Vec::new());
        for pass in batches(batch.iter().copied(), shop.pass_tokens, |pair| count_tokens(*pair)) {
            let transcripts: Vec<_> = pass.into_iter().flatten().collect();
            let references = shop.log_probs(&reference, &transcripts)?;
            let gradients = shop.gradients(&adapter, &transcripts, |log_probs| {
                let sums = |pair: &[Vec<f32>]| [0, 1].map(|side| pair[side].iter().sum());
                let derivatives = log_probs.chunks(2).zip(references.chunks(2)).flat_map(|(own, reference)| {
                    let (loss, derivative) = dpo(sums(own), sums(reference), settings.beta);
                    losses.push(loss);
                    ranked.push(mean(own[0].iter().copied()) > mean(own[1].iter().copied()));
                    [(0, derivative), (1, -derivative)]
                        .map(|(side, one)| vec![one / batch.len() as f32; own[side].len()])
                });
                derivatives.collect()
            })?;
            add(&mut total, gradients)?;
        }
        let tokens = count_tokens(batch.iter().copied().flatten()) as f64;
        Ok((total, figures([("loss", mean(losses)), ("ranked right", mean(ranked)), ("tokens", tokens)])))
    })?;
    Ok(with_weights(policy, &weights))
}
