//! GRPO: draw a group of rollouts for each prompt, and move towards those that beat their group.
//!
//! It departs from the textbook twice. Each batch of rollouts makes one step, so there is no ratio to clip. A group
//! whose rewards are all the same is skipped, KL term and all, since most of the time would go to such groups.

use anyhow::Result;
use edic_engine::Sampling;
use edic_guard::speaker::Speaker;
use edic_model::{Lora, Transcript};
use rand::Rng;
use serde::Serialize;

use super::{Workshop, add, count_tokens, with_weights};
use crate::losses::{advantages, grpo, kl};
use crate::recipe::Grpo;
use crate::stage::{Figures, Stage, Step, batches, figures, mean};

pub struct Rollout {
    pub transcript: Transcript,
    pub reward: f32,
}

/// A group for each prompt, and the figures that the task adds to the curve.
pub type Groups = (Vec<Vec<Rollout>>, Figures);

/// At temperature 1 and from all tokens, so that rollouts come from the distribution that is trained.
pub fn samplings(settings: &Grpo, rng: &mut impl Rng) -> Vec<Sampling> {
    (0..settings.group).map(|_| Sampling { temperature: 1.0, top: None, seed: rng.random() }).collect()
}

/// `start` is also the reference of the KL term. `inputs` is what decides the rewards, beside the prompts.
pub fn train<P: Serialize>(
    shop: &Workshop,
    (name, settings): (&str, &Grpo),
    start: &Lora,
    (prompts, inputs): (&[P], impl Serialize),
    roll_out: impl AsyncFn(&Speaker, &[P], &mut Step) -> Result<Groups>,
) -> Result<Lora> {
    let (steps, reference) = (Vec::from_iter(prompts.chunks(settings.prompts)), shop.decoder.adapter(start)?);
    let (stage, inputs) = (Stage { name, ..shop.stage }, (settings, prompts, inputs));
    let weights = stage.train(start.tensors.clone(), (steps.len(), settings.learning_rate), inputs, |mut step| {
        let speaker = shop.speaker(&with_weights(start, step.weights))?;
        let (groups, mut measured) = shop.runtime.block_on(roll_out(&speaker, steps[step.index()], &mut step))?;
        let rewards = |group: &[Rollout]| Vec::from_iter(group.iter().map(|rollout| rollout.reward));
        let advantaged = groups.iter().flat_map(|group| group.iter().zip(advantages(&rewards(group))));
        let useful: Vec<_> = advantaged.filter(|&(_, advantage)| advantage != 0.0).collect();

        let (adapter, count) = (speaker.adapter.as_ref().expect("it was given one"), groups.len() * settings.group);
        let (mut total, mut divergences) = (None, Vec::new());
        for pass in batches(&useful, shop.pass_tokens, |(rollout, _)| rollout.transcript.tokens.len()) {
            let transcripts: Vec<_> = pass.iter().map(|(rollout, _)| &rollout.transcript).collect();
            let references = shop.log_probs(&reference, &transcripts)?;
            let gradients = shop.gradients(adapter, &transcripts, |log_probs| {
                let derivatives =
                    log_probs.iter().zip(&references).zip(pass).map(|((own, reference), (_, advantage))| {
                        divergences.push(mean(own.iter().zip(reference).map(|(&own, &other)| kl(own, other))));
                        grpo(own, reference, *advantage, settings.kl).iter().map(|one| one / count as f32).collect()
                    });
                derivatives.collect()
            })?;
            add(&mut total, gradients)?;
        }
        measured.extend(figures([
            ("reward", mean(groups.iter().flatten().map(|rollout| rollout.reward))),
            ("kl", mean(divergences)),
            ("share with an advantage", useful.len() as f64 / count as f64),
            ("tokens", count_tokens(groups.iter().flatten().map(|rollout| &rollout.transcript)) as f64),
        ]));
        Ok((total, measured))
    })?;
    Ok(with_weights(start, &weights))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use edic_engine::{Engine, FreeText, Walk};
    use edic_model::ops::{self, DeviceChoice};
    use edic_model::{Backbone, Decoder, LoraConfig, Recording, Target};
    use rand::SeedableRng;

    use super::*;
    use crate::case::read_lines;

    #[test]
    fn raises_the_reward_of_a_toy_task_and_the_kl_term_holds_it_back() {
        let backbone = Backbone::Folder(concat!(env!("CARGO_MANIFEST_DIR"), "/../model/tests/fixtures/llama3").into());
        let ops = ops::open(DeviceChoice::Cpu, None).unwrap();
        let decoder =
            Arc::new(Decoder::load(backbone.config().unwrap(), backbone.weights().unwrap(), ops, None).unwrap());
        let config = LoraConfig::new("toy", 8, 16.0, &[Target::VProj, Target::OProj, Target::DownProj], 0..2);
        let rng = &mut rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let start = Lora::new(config, decoder.config(), decoder.ops().device(), rng).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let shop = Workshop {
            engine: Engine::start(decoder.clone()).unwrap(),
            decoder,
            tokenizer: Arc::new(backbone.tokenizer().unwrap()),
            runtime: tokio::runtime::Builder::new_current_thread().build().unwrap(),
            recording: Recording::Everything,
            pass_tokens: 100,
            stage: Stage { name: "", out: folder.path(), seed: 0, checkpoint_steps: 100, stop_after: None },
        };

        // The reward is the share of a rollout's tokens that are in the lowest third of the vocabulary.
        let rewards = |name: &str, kl: f32| {
            let settings = Grpo { share: 1.0, learning_rate: 0.02, prompts: 1, group: 32, max_tokens: 4, kl };
            let roll_out = async |speaker: &Speaker, _: &[()], step: &mut Step| -> Result<Groups> {
                let grammar = Arc::new(FreeText { stop: 999, max_tokens: 4 });
                let completions = speaker.write(&[5, 6], grammar.clone(), &[], samplings(&settings, &mut step.rng));
                let rollouts = completions.await?.into_iter().map(|completion| {
                    let mut walk = Walk::new(&[5, 6], &completion.picks);
                    let reward = mean(grammar.read(&mut walk).unwrap().0.iter().map(|&token| token < 90)) as f32;
                    Rollout { transcript: walk.transcript, reward }
                });
                Ok((vec![rollouts.collect()], Figures::new()))
            };
            train(&shop, (name, &settings), &start, (&[(); 50], ()), roll_out).unwrap();
            let curve: Vec<Figures> =
                read_lines(&folder.path().join(format!("{name}.curve.jsonl")), |_| Ok(())).unwrap();
            [&curve[..3], &curve[45..]].map(|steps| mean(steps.iter().map(|figures| figures["reward"])))
        };
        let ([first, last], [_, held]) = (rewards("free", 0.001), rewards("held", 5.0));
        assert!(first < 0.5 && last > 0.85 && held < 0.6, "{first} to {last}, or to {held}");
    }
}
