//! LoRA weights as PEFT stores them: `adapter_config.json` and `adapter_model.safetensors`.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{DType, Device, Tensor};
use rand::Rng;
use serde::{Deserialize, Serialize};

use crate::Config;
use crate::error::{Error, Result};

/// Tensors by name: weights, or their gradients.
pub type Tensors = BTreeMap<String, Tensor>;

/// A projection of a layer, by its name in transformers.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    QProj,
    KProj,
    VProj,
    OProj,
    GateProj,
    UpProj,
    DownProj,
    // BERT's.
    Query,
    Key,
    Value,
    #[serde(rename = "attention.output.dense")]
    AttentionDense,
    #[serde(rename = "intermediate.dense")]
    IntermediateDense,
    #[serde(rename = "output.dense")]
    OutputDense,
}

impl Target {
    pub(crate) fn module(self, layer: usize) -> String {
        let name = match self {
            Self::QProj => "self_attn.q_proj",
            Self::KProj => "self_attn.k_proj",
            Self::VProj => "self_attn.v_proj",
            Self::OProj => "self_attn.o_proj",
            Self::GateProj => "mlp.gate_proj",
            Self::UpProj => "mlp.up_proj",
            Self::DownProj => "mlp.down_proj",
            Self::Query => "attention.self.query",
            Self::Key => "attention.self.key",
            Self::Value => "attention.self.value",
            Self::AttentionDense => "attention.output.dense",
            Self::IntermediateDense => "intermediate.dense",
            Self::OutputDense => "output.dense",
        };
        format!("{}.{layer}.{name}", if self.is_an_encoders() { "encoder.layer" } else { "model.layers" })
    }

    fn is_an_encoders(self) -> bool {
        self as u8 >= Self::Query as u8
    }

    /// The names of the adapter's two factors.
    pub(crate) fn factors(self, layer: usize) -> [String; 2] {
        ["A", "B"].map(|factor| format!("base_model.model.{}.lora_{factor}.weight", self.module(layer)))
    }

    /// `[outputs, inputs]`
    pub(crate) fn shape(self, config: &Config) -> [usize; 2] {
        let (heads, hidden, inner) = (config.heads(), config.hidden_size, config.intermediate_size);
        match self {
            Self::QProj | Self::Query => [heads.queries * heads.size, hidden],
            Self::KProj | Self::VProj | Self::Key | Self::Value => [heads.keys * heads.size, hidden],
            Self::OProj | Self::AttentionDense => [hidden, heads.queries * heads.size],
            Self::GateProj | Self::UpProj | Self::IntermediateDense => [inner, hidden],
            Self::DownProj | Self::OutputDense => [hidden, inner],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct LoraConfig {
    peft_type: String,
    task_type: Option<String>,
    pub base_model_name_or_path: Option<String>,
    pub r: usize,
    pub lora_alpha: f64,
    pub target_modules: Vec<Target>,
    pub layers_to_transform: Option<Vec<usize>>,
    #[serde(default)]
    use_rslora: bool,
    #[serde(default)]
    alpha_pattern: BTreeMap<String, f64>,
}

impl LoraConfig {
    pub fn new(backbone: &str, rank: usize, alpha: f64, targets: &[Target], layers: Range<usize>) -> Self {
        Self {
            peft_type: "LORA".into(),
            task_type: Some("CAUSAL_LM".into()),
            base_model_name_or_path: Some(backbone.into()),
            r: rank,
            lora_alpha: alpha,
            target_modules: targets.to_vec(),
            layers_to_transform: Some(layers.collect()),
            use_rslora: false,
            alpha_pattern: BTreeMap::new(),
        }
    }

    pub(crate) fn scale(&self) -> f64 {
        self.lora_alpha / if self.use_rslora { (self.r as f64).sqrt() } else { self.r as f64 }
    }

    /// The name and shape of every tensor that an adapter with this configuration has.
    fn layout(&self, backbone: &Config) -> Vec<(String, [usize; 2])> {
        let layers = self.layers_to_transform.clone().unwrap_or_else(|| (0..backbone.num_hidden_layers).collect());
        let mut layout = Vec::new();
        for layer in layers {
            for target in &self.target_modules {
                let ([a, b], [outputs, inputs]) = (target.factors(layer), target.shape(backbone));
                layout.extend([(a, [self.r, inputs]), (b, [outputs, self.r])]);
            }
        }
        layout
    }
}

/// An adapter's trainable form, in f32. [`crate::Decoder::adapter`] makes the form that runs.
#[derive(Clone)]
pub struct Lora {
    pub config: LoraConfig,
    pub tensors: Tensors,
}

impl Lora {
    pub const CONFIG_FILE: &str = "adapter_config.json";
    pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";

    /// An adapter that changes nothing yet: A is drawn as PEFT draws it, and B is zero.
    pub fn new(config: LoraConfig, backbone: &Config, device: &Device, rng: &mut impl Rng) -> Result<Self> {
        let mut tensors = Tensors::new();
        for (name, shape @ [rows, columns]) in config.layout(backbone) {
            let bound = if name.contains("lora_A") { (columns as f32).sqrt().recip() } else { 0.0 };
            let values = (0..rows * columns).map(|_| bound * rng.random_range(-1f32..1.0)).collect();
            tensors.insert(name, Tensor::from_vec(values, &shape, device)?);
        }
        Ok(Self { config, tensors })
    }

    /// Reads the contents of the two files.
    pub fn parse(config: &[u8], weights: &[u8]) -> Result<Self> {
        let config: LoraConfig =
            serde_json::from_slice(config).map_err(|e| Error::Adapter(format!("{}: {e}", Self::CONFIG_FILE)))?;
        if config.peft_type != "LORA" || !config.alpha_pattern.is_empty() {
            return Err(Error::Adapter("only peft_type LORA without an alpha_pattern is supported".into()));
        }
        Ok(Self { config, tensors: Self::parse_tensors(weights)? })
    }

    /// Reads a safetensors file into f32 tensors on the CPU.
    pub fn parse_tensors(bytes: &[u8]) -> Result<Tensors> {
        let stored = candle_core::safetensors::load_buffer(bytes, &Device::Cpu)?;
        stored.into_iter().map(|(name, tensor)| Ok((name, tensor.to_dtype(DType::F32)?))).collect()
    }

    /// A safetensors file of `tensors` in `dtype`.
    pub fn serialize_tensors(tensors: &Tensors, dtype: DType) -> Result<Vec<u8>> {
        let stored = tensors.iter().map(|(name, tensor)| Ok((name, tensor.to_dtype(dtype)?)));
        Ok(safetensors::serialize(stored.collect::<Result<Vec<_>>>()?, None).map_err(candle_core::Error::from)?)
    }

    /// An f32 `weight`, with what the adapter adds to it.
    pub(crate) fn merged(&self, weight: Tensor, target: Target, layer: usize) -> Result<Tensor> {
        let [Some(a), Some(b)] = target.factors(layer).map(|name| self.tensors.get(&name)) else { return Ok(weight) };
        let change = (b * self.config.scale())?.matmul(a)?.to_device(weight.device())?;
        Ok((weight + change)?)
    }

    /// Refuses an adapter with a tensor that is missing, misshapen or would go unused.
    pub(crate) fn check(&self, backbone: &Config) -> Result<()> {
        let layout = self.config.layout(backbone);
        let made_for = self.config.base_model_name_or_path.as_deref().unwrap_or("an unnamed backbone");
        let refuse = |cause: String| Err(Error::Adapter(format!("made for {made_for}, it does not fit: {cause}")));
        if let Some(target) =
            self.config.target_modules.iter().find(|one| one.is_an_encoders() != backbone.is_encoder())
        {
            return refuse(format!("the model has no {}", target.module(0)));
        }
        for (name, shape) in &layout {
            match self.tensors.get(name).map(Tensor::dims) {
                Some(dims) if dims == shape => {}
                Some(dims) => return refuse(format!("{name} is {dims:?}, not {shape:?}")),
                None => return refuse(format!("{name} is missing")),
            }
        }
        match self.tensors.keys().find(|name| !layout.iter().any(|(known, _)| known == *name)) {
            Some(name) => refuse(format!("{name} has no place in the model")),
            None => Ok(()),
        }
    }
}
