//! The loop of every training stage: steps, checkpoints, resumption and the curve of its figures.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::DType;
use edic_guard::bundle::sha256;
use edic_model::{Lora, Tensors};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::case::write_lines;
use crate::checkpoint::Checkpoint;
use crate::optimizer::{Adam, schedule};
use crate::progress;

/// What one step measured.
pub type Figures = BTreeMap<String, f64>;

pub fn figures<const N: usize>(named: [(&str, f64); N]) -> Figures {
    // A mean of nothing is not a figure.
    named.into_iter().filter(|(_, value)| !value.is_nan()).map(|(name, value)| (name.into(), value)).collect()
}

pub fn mean(values: impl IntoIterator<Item = impl Into<f64>>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value.into(), count + 1.0));
    sum / count
}

pub fn digest(weights: &Tensors) -> Result<String> {
    Ok(sha256(&Lora::serialize_tensors(weights, DType::F32)?))
}

pub struct Step<'a> {
    pub weights: &'a Tensors,
    /// The figures of the steps before. A stage keeps no other state, so it resumes exactly.
    pub curve: &'a [Figures],
    pub rng: ChaCha8Rng,
}

impl Step<'_> {
    pub fn index(&self) -> usize {
        self.curve.len()
    }
}

/// A step with nothing to learn from has no gradients.
pub type Outcome = (Option<Tensors>, Figures);

#[derive(Clone, Copy)]
pub struct Stage<'a> {
    pub name: &'a str,
    pub out: &'a Path,
    pub seed: u64,
    pub checkpoint_steps: usize,
    /// The most steps to take in this run of the program.
    pub stop_after: Option<usize>,
}

impl Stage<'_> {
    /// The weights after `steps`. `inputs` is all else that decides them.
    pub fn train(
        self,
        start: Tensors,
        (steps, learning_rate): (usize, f64),
        inputs: impl Serialize,
        mut step: impl FnMut(Step) -> Result<Outcome>,
    ) -> Result<Tensors> {
        let Self { name, out, seed, .. } = self;
        std::fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
        let run = sha256(&serde_json::to_vec(&(seed, digest(&start)?, inputs))?);
        let checkpoint = Checkpoint { path: out.join(format!("{name}.checkpoint")), run };
        let mut adam = Adam::new(start)?;
        let mut curve = checkpoint.restore(&mut adam)?;

        let end = steps.min(curve.len().saturating_add(self.stop_after.unwrap_or(steps)));
        let bar = progress::bar(steps).with_position(curve.len() as u64).with_message(name.to_owned());
        bar.reset_eta();
        while curve.len() < end {
            let (first, started) = (curve.len(), Instant::now());
            for index in first..end.min(first + self.checkpoint_steps) {
                let rng = ChaCha8Rng::seed_from_u64(seed ^ (index as u64) << 32);
                let (gradients, figures) = step(Step { weights: &adam.weights, curve: &curve, rng })?;
                gradients.map_or(Ok(()), |all| adam.step(&all, learning_rate * schedule(index, steps)))?;
                curve.push(figures);
                bar.inc(1);
            }
            checkpoint.save(&adam, &curve)?;
            let summary = summary(&curve[first..], started.elapsed().as_secs_f64());
            bar.suspend(|| eprintln!("{name} step {}/{steps}: {summary}", curve.len()));
        }
        bar.finish_and_clear();
        eprintln!("{name}: after {} of {steps} steps", curve.len());
        write_lines(&out.join(format!("{name}.curve.jsonl")), &curve)?;
        Ok(adam.weights)
    }
}

fn summary(stretch: &[Figures], seconds: f64) -> String {
    let mut all = BTreeMap::<&str, Vec<f64>>::new();
    stretch.iter().flatten().for_each(|(name, &value)| all.entry(name).or_default().push(value));
    let rate = all.remove("tokens").unwrap_or_default().iter().sum::<f64>() / seconds;
    let means: String = all.into_iter().map(|(name, values)| format!("{name} {:.4}, ", mean(values))).collect();
    format!("{means}{rate:.0} tokens a second")
}

/// Successive items, in batches that have just reached `tokens`.
pub fn batches<T>(items: impl IntoIterator<Item = T>, tokens: usize, size: impl Fn(&T) -> usize) -> Vec<Vec<T>> {
    let (mut batches, mut filled) = (Vec::<Vec<T>>::new(), tokens);
    for item in items {
        if filled >= tokens {
            batches.push(Vec::new());
            filled = 0;
        }
        filled += size(&item);
        batches.last_mut().expect("there is a batch").push(item);
    }
    batches
}
