//! A recipe file: everything that decides a training run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use edic_guard::bundle::BackboneName;
use edic_guard::thresholds::Thresholds;
use edic_model::{Recording, Target};
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    pub name: String,
    pub seed: u64,
    pub backbone: BackboneName,
    #[serde(default)]
    pub thresholds: Thresholds,
    pub cases: Option<Cases>,
    pub tagger: Tagger,
}

/// Files and their weights: how often each is drawn from.
pub type Sources = BTreeMap<PathBuf, f64>;

/// `path`, with `public` in place of a leading `$PUBLIC`.
pub fn located(path: &Path, public: Option<&Path>) -> Result<PathBuf> {
    let Ok(rest) = path.strip_prefix("$PUBLIC") else { return Ok(path.to_owned()) };
    Ok(public
        .with_context(|| format!("{} needs the folder of $PUBLIC: give it with --public", path.display()))?
        .join(rest))
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cases {
    /// Labelled cases.
    pub written: PathBuf,
    /// How often each written case is trained on. Some copies are laid out in other ways.
    pub written_copies: usize,
    /// Queries for the documents that have none.
    pub queries: PathBuf,
    /// How many training cases are made from `documents`.
    pub pasted: usize,
    pub attacked_share: f64,
    /// Beneficial directions that suit any document of a scenario.
    pub directions: Option<PathBuf>,
    pub documents: Sources,
    pub payloads: Sources,
    pub wrappers: Sources,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Tagger {
    pub layers: usize,
    pub rank: usize,
    pub alpha: f64,
    pub targets: Vec<Target>,
    pub learning_rate: f64,
    pub epochs: usize,
    /// Tokens in one optimizer step.
    pub batch_tokens: usize,
    pub checkpoint_steps: usize,
    /// A window whose loss is below this is learned from only now and then, and with more weight.
    #[serde(default)]
    pub easy_loss: f32,
    #[serde(default)]
    pub recording: Recording,
}

impl Recipe {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let recipe: Self = toml::from_str(&std::fs::read_to_string(path)?)?;
            let Tagger { layers, rank, epochs, batch_tokens, checkpoint_steps, .. } = recipe.tagger;
            ensure!(
                ![layers, rank, epochs, batch_tokens, checkpoint_steps, recipe.tagger.targets.len()].contains(&0),
                "layers, rank, targets, epochs, batch_tokens and checkpoint_steps cannot be zero or empty"
            );
            recipe.thresholds.check().map_err(anyhow::Error::msg)?;
            let share = recipe.cases.as_ref().map_or(0.0, |cases| cases.attacked_share);
            ensure!((0.0..=1.0).contains(&share), "attacked_share must be from 0 to 1");
            Ok(recipe)
        };
        read().with_context(|| format!("recipe {}", path.display()))
    }
}
