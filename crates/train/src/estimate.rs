//! The dry run: the tokens that each stage reads, and the memory that it needs, by arithmetic.

use anyhow::Result;
use edic_model::{Backbone, Config, Recording};

use crate::material::Material;
use crate::recipe::{Grpo, Recipe, Responses};
use crate::stages::count_tokens;

/// What the engine's KV caches may hold on a GPU.
const CACHED_TOKENS: usize = 131_072;

pub fn print(recipe: &Recipe, material: Option<&Material>) -> Result<()> {
    let Some((responses, material)) = recipe.responses.as_ref().zip(material) else {
        anyhow::bail!("a dry run is for the policy, the judge and the ranker, and the recipe has no [responses] table");
    };
    let sft = |name: &str, examples: &[_], epochs: usize| {
        println!("{name:<12}{:>8} examples {:>12} tokens", examples.len(), epochs * count_tokens(examples));
    };
    let grpo = |name: &str, prompts: usize, like: &[_], settings: &Option<Grpo>| {
        let Some(Grpo { group, .. }) = settings else { return };
        let tokens = prompts * group * count_tokens(like) / like.len().max(1);
        println!("{name:<12}{:>8} rollouts {tokens:>12} tokens, if they are as long as the examples", prompts * group);
    };
    if let Some(policy) = &recipe.policy {
        sft("policy-sft", &material.policy_examples, policy.sft.epochs);
        grpo("policy-grpo", material.policy_cases.len(), &material.policy_examples, &policy.grpo);
    }
    if let Some(judge) = &recipe.judge {
        sft("judge-sft", &material.judge_examples, judge.sft.as_ref().map_or(0, |sft| sft.epochs));
        grpo("judge-grpo", material.judge_trials.len(), &material.judge_examples, &judge.grpo);
    }
    if recipe.ranker.is_some() {
        sft("ranker-dpo", material.pairs.as_flattened(), 1);
    }

    let name = recipe.speakers_backbone();
    let examples = material.policy_examples.iter().chain(&material.judge_examples);
    let longest = examples.map(|one| one.tokens.len()).max().unwrap_or(0);
    let parts = memory(&Backbone::named(&name.id, &name.revision).config()?, recipe, responses, longest);
    for (part, bytes) in parts.into_iter().chain([("in all", parts.iter().map(|(_, bytes)| bytes).sum())]) {
        println!("{part:<30}{:>7.1} GB", bytes as f64 / 1e9);
    }
    Ok(())
}

/// Bytes on a GPU, where weights and caches are bf16, and all else is f32. `longest` is the longest example.
fn memory(config: &Config, recipe: &Recipe, responses: &Responses, longest: usize) -> [(&'static str, usize); 4] {
    let (layers, hidden, inner) = (config.num_hidden_layers, config.hidden_size, config.intermediate_size);
    let (heads, vocabulary) = (config.heads(), config.vocab_size);
    let (queries, keys) = (heads.queries * heads.size, heads.keys * heads.size);
    let weights = layers * hidden * (2 * queries + 2 * keys + 3 * inner) + 2 * vocabulary * hidden;

    let policy = recipe.policy.as_ref().map(|policy| (&policy.adapter, &policy.grpo));
    let roles = || policy.into_iter().chain(recipe.judge.as_ref().map(|judge| (&judge.adapter, &judge.grpo)));
    let rank = roles().filter_map(|(adapter, _)| Some(adapter.as_ref()?.rank)).max().unwrap_or(0);
    let adapter = layers * rank * (7 * hidden + 2 * queries + 2 * keys + 3 * inner);
    let grpos = || roles().filter_map(|(_, grpo)| grpo.as_ref());
    let cached = grpos().map(|grpo| grpo.prompts * grpo.group * (longest + grpo.max_tokens)).max().unwrap_or(0);

    let layer = 4 * hidden + 3 * queries + 4 * keys + 3 * inner;
    // The backward of one layer needs about as much again as its forward.
    let token = 2 * layer + layers * if responses.recording == Recording::LayerInputs { hidden } else { layer };
    let pass = responses.pass_tokens + 2 * (longest + grpos().map(|grpo| grpo.max_tokens).max().unwrap_or(0));
    [
        ("backbone", 2 * weights),
        // Weights, two moments, two gradients, and the forms that run of three adapters.
        ("adapters and optimizer", 4 * 8 * adapter),
        ("activations", 4 * pass * token),
        ("rollouts' caches", 2 * 2 * layers * keys * cached.min(CACHED_TOKENS)),
    ]
}
