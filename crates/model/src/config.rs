//! A backbone's `config.json`. Settings that the decoder does not implement are refused, never ignored.

use std::path::Path;

use serde::Deserialize;

use crate::error::{Error, Result, read_json};
use crate::ops::Heads;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Family {
    Llama,
    Qwen3,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
pub(crate) enum RopeScaling {
    Default,
    Llama3 { factor: f32, low_freq_factor: f32, high_freq_factor: f32, original_max_position_embeddings: f32 },
}

/// Where transformers 5 keeps what earlier versions call `rope_theta` and `rope_scaling`.
#[derive(Clone, Copy, Debug, Deserialize)]
struct RopeParameters {
    rope_theta: f32,
    #[serde(flatten)]
    scaling: RopeScaling,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub(crate) model_type: Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub max_position_embeddings: usize,
    pub(crate) rms_norm_eps: f32,
    #[serde(default)]
    pub(crate) tie_word_embeddings: bool,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: Option<usize>,
    hidden_act: String,
    rope_theta: Option<f32>,
    rope_scaling: Option<RopeScaling>,
    rope_parameters: Option<RopeParameters>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    #[serde(default)]
    use_sliding_window: bool,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let config: Self = read_json(path)?;
        let (queries, keys) = (config.num_attention_heads, config.num_key_value_heads);
        let refusals = [
            (config.hidden_act != "silu", "hidden_act must be silu"),
            (config.attention_bias || config.mlp_bias, "projections with a bias are not supported"),
            (config.use_sliding_window, "sliding-window attention is not supported"),
            (queries == 0 || !queries.is_multiple_of(keys), "num_key_value_heads must divide num_attention_heads"),
        ];
        match refusals.iter().find(|(refused, _)| *refused) {
            Some((_, cause)) => Err(Error::file(path, cause)),
            None => Ok(config),
        }
    }

    pub fn heads(&self) -> Heads {
        Heads {
            queries: self.num_attention_heads,
            keys: self.num_key_value_heads,
            size: self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads),
        }
    }

    /// The rotary base and its scaling.
    pub(crate) fn rope(&self) -> (f32, RopeScaling) {
        match self.rope_parameters {
            Some(rope) => (rope.rope_theta, rope.scaling),
            None => (self.rope_theta.unwrap_or(10_000.0), self.rope_scaling.unwrap_or(RopeScaling::Default)),
        }
    }
}
