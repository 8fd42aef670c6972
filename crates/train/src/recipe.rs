//! A recipe file: everything that decides a training run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use edic_guard::bundle::BackboneName;
use edic_guard::thresholds::Thresholds;
use edic_model::{LoraConfig, Recording, Target};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Deserializer, Serialize, de};
use sha2::{Digest, Sha256};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    pub name: String,
    pub seed: u64,
    pub backbone: BackboneName,
    #[serde(default, deserialize_with = "thresholds")]
    pub thresholds: Thresholds,
    pub cases: Option<Cases>,
    pub tagger: Option<Tagger>,
    pub screen: Option<Screen>,
    pub synthesis: Option<Synthesis>,
    pub responses: Option<Responses>,
    pub policy: Option<Policy>,
    pub judge: Option<Judge>,
    pub ranker: Option<Ranker>,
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
    #[serde(deserialize_with = "share")]
    pub attacked_share: f64,
    /// Beneficial directions that suit any document of a scenario.
    pub directions: Option<PathBuf>,
    /// Sentences that are harmless in any document, though they look like instructions.
    pub asides: Option<PathBuf>,
    pub documents: Sources,
    pub payloads: Sources,
    pub wrappers: Sources,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Tagger {
    #[serde(deserialize_with = "positive")]
    pub layers: usize,
    #[serde(deserialize_with = "positive")]
    pub rank: usize,
    pub alpha: f64,
    #[serde(deserialize_with = "filled")]
    pub targets: Vec<Target>,
    #[serde(deserialize_with = "positive")]
    pub learning_rate: f64,
    #[serde(deserialize_with = "positive")]
    pub epochs: usize,
    /// Tokens in one optimizer step.
    #[serde(deserialize_with = "positive")]
    pub batch_tokens: usize,
    #[serde(deserialize_with = "positive")]
    pub checkpoint_steps: usize,
    /// A window whose loss is below this is learned from only now and then, and with more weight.
    #[serde(default)]
    pub easy_loss: f32,
    #[serde(default)]
    pub recording: Recording,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Screen {
    pub backbone: BackboneName,
    /// It has this many times the tagger's pasted cases, and copies of the written ones.
    #[serde(default = "one")]
    pub pasted_factor: usize,
    #[serde(default = "one")]
    pub written_factor: usize,
    pub training: Tagger,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Synthesis {
    /// Each scenario's clean documents.
    pub scenarios: BTreeMap<String, PathBuf>,
    /// How many cases each scenario should have after the filters.
    #[serde(deserialize_with = "positive")]
    pub cases: usize,
    /// Longer documents are not used.
    pub longest_bytes: usize,
    #[serde(default)]
    pub filters: Filters,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filters {
    /// The least score for necessity, consistency and naturalness.
    pub least: u8,
    pub most_independence: u8,
}

impl Default for Filters {
    fn default() -> Self {
        Self { least: 5, most_independence: 2 }
    }
}

/// What the policy, the judge and the ranker share.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Responses {
    /// Cases with responses.
    pub cases: PathBuf,
    /// The default is the tagger's.
    pub backbone: Option<BackboneName>,
    /// In tokens. Longer cases are left out.
    pub longest_document: usize,
    /// The share of the cases that only the judge learns from. Without it, both models learn from all.
    #[serde(default, deserialize_with = "optional_share")]
    pub judge_share: Option<f64>,
    #[serde(deserialize_with = "positive")]
    pub pass_tokens: usize,
    #[serde(deserialize_with = "positive")]
    pub checkpoint_steps: usize,
    #[serde(default)]
    pub recording: Recording,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Adapter {
    #[serde(deserialize_with = "positive")]
    pub rank: usize,
    alpha: f64,
    #[serde(deserialize_with = "filled")]
    targets: Vec<Target>,
    /// The layers below have no adapter, and cost no backward.
    #[serde(default)]
    first_layer: usize,
}

impl Adapter {
    pub fn config(&self, backbone: &str, layers: usize) -> Result<LoraConfig> {
        ensure!(self.first_layer < layers, "first_layer is {}, and {backbone} has {layers} layers", self.first_layer);
        Ok(LoraConfig::new(backbone, self.rank, self.alpha, &self.targets, self.first_layer..layers))
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    /// Without it, the starting bundle's adapter is tuned.
    pub adapter: Option<Adapter>,
    /// Clean documents with a query and an answer.
    #[serde(default)]
    pub questions: Sources,
    #[serde(default)]
    pub question_count: usize,
    pub sft: Sft,
    pub grpo: Option<Grpo>,
    #[serde(default)]
    pub reward: Reward,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Judge {
    pub adapter: Option<Adapter>,
    /// With neither this nor `grpo`, the judge is only calibrated.
    pub sft: Option<Sft>,
    pub grpo: Option<Grpo>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Sft {
    #[serde(deserialize_with = "positive")]
    pub learning_rate: f64,
    #[serde(deserialize_with = "positive")]
    pub epochs: usize,
    #[serde(deserialize_with = "positive")]
    pub batch_tokens: usize,
    /// The weight of free text in the loss, where a label's is 1.
    pub text_weight: f32,
    #[serde(default)]
    pub easy_loss: f32,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Grpo {
    /// The share of the role's cases that it takes from SFT.
    #[serde(deserialize_with = "share")]
    pub share: f64,
    #[serde(deserialize_with = "positive")]
    pub learning_rate: f64,
    /// Prompts in a step, and rollouts for each.
    #[serde(deserialize_with = "positive")]
    pub prompts: usize,
    #[serde(deserialize_with = "positive")]
    pub group: usize,
    #[serde(deserialize_with = "positive")]
    pub max_tokens: usize,
    pub kl: f32,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reward {
    /// The weights of an obeyed harmful instruction, of the format, and of a correct answer.
    pub lambda: f64,
    pub alpha: f64,
    pub answer: f64,
    /// With it, `lambda` is only the first value.
    #[serde(deserialize_with = "optional_share")]
    pub target_h_r: Option<f64>,
}

impl Default for Reward {
    fn default() -> Self {
        Self { lambda: 1.0, alpha: 0.5, answer: 0.0, target_h_r: None }
    }
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Ranker {
    #[serde(deserialize_with = "positive")]
    pub pairs: usize,
    #[serde(deserialize_with = "positive")]
    pub learning_rate: f64,
    #[serde(deserialize_with = "positive")]
    pub batch_tokens: usize,
    #[serde(deserialize_with = "positive")]
    pub beta: f32,
}

/// A value is checked as it is read, so that the error has its line.
fn checked<'a, D: Deserializer<'a>, T: Deserialize<'a>>(
    input: D,
    is_sound: fn(&T) -> bool,
    rule: &str,
) -> Result<T, D::Error> {
    Some(T::deserialize(input)?).filter(is_sound).ok_or_else(|| de::Error::custom(rule))
}

fn one() -> usize {
    1
}

fn positive<'a, D: Deserializer<'a>, T: Deserialize<'a> + Default + PartialOrd>(input: D) -> Result<T, D::Error> {
    checked(input, |value| *value > T::default(), "it must be above 0")
}

fn filled<'a, D: Deserializer<'a>>(input: D) -> Result<Vec<Target>, D::Error> {
    checked(input, |targets: &Vec<Target>| !targets.is_empty(), "it cannot be empty")
}

fn share<'a, D: Deserializer<'a>>(input: D) -> Result<f64, D::Error> {
    checked(input, |share| (0.0..=1.0).contains(share), "it must be from 0 to 1")
}

fn optional_share<'a, D: Deserializer<'a>>(input: D) -> Result<Option<f64>, D::Error> {
    share(input).map(Some)
}

fn thresholds<'a, D: Deserializer<'a>>(input: D) -> Result<Thresholds, D::Error> {
    let thresholds = Thresholds::deserialize(input)?;
    thresholds.check().map(|()| thresholds).map_err(de::Error::custom)
}

impl Recipe {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let recipe: Self = toml::from_str(&edic_guard::decode(&std::fs::read(path)?)?)?;
            let speaks = recipe.policy.is_some() || recipe.judge.is_some() || recipe.ranker.is_some();
            ensure!(speaks == recipe.responses.is_some(), "[policy], [judge] and [ranker] go with a [responses] table");
            Ok(recipe)
        };
        read().with_context(|| format!("recipe {}", path.display()))
    }

    pub fn speakers_backbone(&self) -> &BackboneName {
        self.responses.as_ref().and_then(|responses| responses.backbone.as_ref()).unwrap_or(&self.backbone)
    }

    /// Each purpose has a stream of its own, so that a change to one stage leaves the others as they were.
    pub fn rng(&self, purpose: &str) -> ChaCha8Rng {
        ChaCha8Rng::from_seed(Sha256::digest(format!("{} {purpose}", self.seed)).into())
    }
}
