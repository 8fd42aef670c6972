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
    /// An encoder: it sees both ways, and writes nothing.
    Bert,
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
    #[serde(alias = "layer_norm_eps")]
    pub(crate) rms_norm_eps: f32,
    #[serde(default)]
    pub(crate) tie_word_embeddings: bool,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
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
    position_embedding_type: Option<String>,
    /// BERT's. The tokens after the first one are of the second type.
    sep_token_id: Option<u32>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let config: Self = read_json(path)?;
        let queries = config.num_attention_heads;
        let keys = config.num_key_value_heads.unwrap_or(queries);
        let refusals = [
            (!config.is_encoder() && config.hidden_act != "silu", "hidden_act must be silu"),
            (config.is_encoder() && config.hidden_act != "gelu", "hidden_act must be gelu"),
            (
                config.position_embedding_type.as_ref().is_some_and(|kind| kind != "absolute"),
                "positions must be absolute",
            ),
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
            keys: self.num_key_value_heads.unwrap_or(self.num_attention_heads),
            size: self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads),
            causal: !self.is_encoder(),
        }
    }

    pub fn is_encoder(&self) -> bool {
        self.model_type == Family::Bert
    }

    pub(crate) fn separator(&self) -> u32 {
        self.sep_token_id.unwrap_or(102)
    }

    /// The rotary base and its scaling.
    pub(crate) fn rope(&self) -> (f32, RopeScaling) {
        match self.rope_parameters {
            Some(rope) => (rope.rope_theta, rope.scaling),
            None => (self.rope_theta.unwrap_or(10_000.0), self.rope_scaling.unwrap_or(RopeScaling::Default)),
        }
    }
}
