//! One transformer layer, forward and backward. The backward is written out, so frozen weights get no gradient.
//!
//! BERT norms after each block, and the others before. Here each of BERT's norms goes with the block that follows it,
//! and the one difference left is that the block adds to the normed input.

use candle_core::{DType, Tensor};

use crate::config::Family;
use crate::error::Result;
use crate::norm::Norm;
use crate::ops::{Heads, Matrix, Ops, Rotation, Span};
use crate::{Adapter, Config, Lora, Target, Tensors, Weights};

/// A matrix product of a layer. Projections that share an input are one product.
#[derive(Clone, Copy)]
pub(crate) enum Site {
    Qkv,
    Output,
    GateUp,
    Down,
}

impl Site {
    pub const ALL: [Self; 4] = [Self::Qkv, Self::Output, Self::GateUp, Self::Down];

    pub fn targets(self, config: &Config) -> &'static [Target] {
        match (self, config.is_encoder()) {
            (Self::Qkv, false) => &[Target::QProj, Target::KProj, Target::VProj],
            (Self::Output, false) => &[Target::OProj],
            (Self::GateUp, false) => &[Target::GateProj, Target::UpProj],
            (Self::Down, false) => &[Target::DownProj],
            (Self::Qkv, true) => &[Target::Query, Target::Key, Target::Value],
            (Self::Output, true) => &[Target::AttentionDense],
            (Self::GateUp, true) => &[Target::IntermediateDense],
            (Self::Down, true) => &[Target::OutputDense],
        }
    }
}

/// What every layer of one pass shares.
pub(crate) struct Pass<'a> {
    pub ops: &'a dyn Ops,
    pub heads: Heads,
    pub eps: f32,
    /// An encoder's positions are in its embeddings instead.
    pub rotation: Option<Rotation>,
    pub adapter: Option<&'a Adapter>,
}

/// What a layer's backward needs from its forward.
pub(crate) struct Activations {
    input: Tensor,
    attention_input: Tensor,
    /// Kept only for the backward of the query and key norms.
    raw_qkv: Option<Tensor>,
    qkv: Tensor,
    attended: Tensor,
    middle: Tensor,
    mlp_input: Tensor,
    gate_up: Tensor,
    gated: Tensor,
}

impl Activations {
    pub fn map(&self, rows: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            input: rows(&self.input)?,
            attention_input: rows(&self.attention_input)?,
            raw_qkv: self.raw_qkv.as_ref().map(&rows).transpose()?,
            qkv: rows(&self.qkv)?,
            attended: rows(&self.attended)?,
            middle: rows(&self.middle)?,
            mlp_input: rows(&self.mlp_input)?,
            gate_up: rows(&self.gate_up)?,
            gated: rows(&self.gated)?,
        })
    }
}

pub(crate) struct Layer {
    index: usize,
    is_encoder: bool,
    attention_norm: Norm,
    mlp_norm: Norm,
    /// Qwen3's norms: a row for each query head, then for each key head.
    head_norms: Option<Tensor>,
    matrices: Vec<Box<dyn Matrix>>,
}

impl Layer {
    /// With `merged`, that adapter becomes part of the weights.
    pub fn load(
        index: usize,
        config: &Config,
        weights: &mut Weights,
        ops: &dyn Ops,
        merged: Option<&Lora>,
    ) -> Result<Self> {
        let (heads, device, is_encoder) = (config.heads(), ops.device(), config.is_encoder());
        let names = match (is_encoder, index.checked_sub(1)) {
            (false, _) => ["input", "post_attention"].map(|name| format!("model.layers.{index}.{name}_layernorm")),
            (true, below) => [
                below.map_or("embeddings.LayerNorm".into(), |below| format!("encoder.layer.{below}.output.LayerNorm")),
                format!("encoder.layer.{index}.attention.output.LayerNorm"),
            ],
        };
        let [attention_norm, mlp_norm] = names.map(|name| Norm::load(&name, config, weights, device));
        let (attention_norm, mlp_norm) = (attention_norm?, mlp_norm?);
        let mut head_norm = |name: &str, rows: usize| -> Result<Tensor> {
            let weight =
                weights.read(&format!("model.layers.{index}.self_attn.{name}.weight"), &[heads.size], device)?;
            Ok(weight.to_dtype(DType::F32)?.broadcast_left(rows)?.contiguous()?)
        };
        let head_norms = match config.model_type {
            Family::Llama | Family::Bert => None,
            Family::Qwen3 => {
                Some(Tensor::cat(&[head_norm("q_norm", heads.queries)?, head_norm("k_norm", heads.keys)?], 0)?)
            }
        };
        let mut matrices = Vec::new();
        for site in Site::ALL {
            let (mut parts, mut biases) = (Vec::new(), Vec::new());
            for &target in site.targets(config) {
                let (module, shape) = (target.module(index), target.shape(config));
                let weight = weights.read(&format!("{module}.weight"), &shape, device)?;
                parts.push(match merged {
                    Some(lora) => lora.merged(weight.to_dtype(DType::F32)?, target, index)?,
                    None => weight,
                });
                if is_encoder {
                    biases.push(weights.read(&format!("{module}.bias"), &shape[..1], device)?);
                }
            }
            let bias = is_encoder.then(|| Tensor::cat(&biases, 0)).transpose()?;
            matrices.push(ops.frozen(&Tensor::cat(&parts, 0)?, bias.as_ref())?);
        }
        Ok(Self { index, is_encoder, attention_norm, mlp_norm, head_norms, matrices })
    }

    pub fn forward(&self, pass: &Pass, input: Tensor, spans: &mut [Span]) -> Result<(Tensor, Activations)> {
        let ops = pass.ops;
        let attention_input = self.attention_norm.apply(pass, &input)?;
        let mut qkv = self.project(pass, Site::Qkv, &attention_input, None)?;
        let raw_qkv = self.head_norms.as_ref().map(|_| qkv.clone());
        if let Some(norms) = &self.head_norms {
            qkv = ops.rms_norm(&qkv, norms, pass.eps)?;
        }
        if let Some(rotation) = &pass.rotation {
            qkv = ops.rotate(&qkv, pass.heads, rotation)?;
        }
        let attended = ops.attention(&qkv, pass.heads, spans)?;
        let residual = if self.is_encoder { &attention_input } else { &input };
        let middle = self.project(pass, Site::Output, &attended, Some(residual))?;

        let mlp_input = self.mlp_norm.apply(pass, &middle)?;
        let gate_up = self.project(pass, Site::GateUp, &mlp_input, None)?;
        let (gated, residual) =
            if self.is_encoder { (ops.gelu(&gate_up)?, &mlp_input) } else { (ops.swiglu(&gate_up)?, &middle) };
        let output = self.project(pass, Site::Down, &gated, Some(residual))?;
        Ok((output, Activations { input, attention_input, raw_qkv, qkv, attended, middle, mlp_input, gate_up, gated }))
    }

    /// Returns the gradient of the layer's input, and files those of the adapter in `gradients`.
    pub fn backward(
        &self,
        pass: &Pass,
        saved: &Activations,
        lengths: &[usize],
        d_output: &Tensor,
        gradients: &mut Tensors,
    ) -> Result<Tensor> {
        let ops = pass.ops;
        let mut unproject = |site, x: &Tensor, dy: &Tensor| self.project_backward(pass, site, x, dy, gradients);
        let d = unproject(Site::Down, &saved.gated, d_output)?;
        let d = if self.is_encoder {
            ops.gelu_backward(&saved.gate_up, &d)
        } else {
            ops.swiglu_backward(&saved.gate_up, &d)
        };
        let d = unproject(Site::GateUp, &saved.mlp_input, &d?)?;
        let d_middle = self.mlp_norm.backward(pass, &saved.middle, &d, Some(d_output))?;

        let d = unproject(Site::Output, &saved.attended, &d_middle)?;
        let mut d = ops.attention_backward(&saved.qkv, pass.heads, lengths, &d)?;
        if let Some(rotation) = &pass.rotation {
            d = ops.rotate(&d, pass.heads, &rotation.inverse()?)?;
        }
        if let (Some(norms), Some(raw_qkv)) = (&self.head_norms, &saved.raw_qkv) {
            d = ops.rms_norm_backward(raw_qkv, norms, pass.eps, &d, None)?;
        }
        let d = unproject(Site::Qkv, &saved.attention_input, &d)?;
        self.attention_norm.backward(pass, &saved.input, &d, Some(&d_middle))
    }

    fn project(&self, pass: &Pass, site: Site, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let adapted = match pass.adapter.and_then(|adapter| adapter.at(self.index, site)) {
            Some(low_rank) => Some(low_rank.up.apply(&low_rank.down.apply(x, None)?, residual)?),
            None => None,
        };
        Ok(self.matrices[site as usize].apply(x, adapted.as_ref().or(residual))?)
    }

    fn project_backward(
        &self,
        pass: &Pass,
        site: Site,
        x: &Tensor,
        dy: &Tensor,
        gradients: &mut Tensors,
    ) -> Result<Tensor> {
        let mut through_adapter = None;
        if let Some(low_rank) = pass.adapter.and_then(|adapter| adapter.at(self.index, site)) {
            let (narrow, d_narrow) = (low_rank.down.apply(x, None)?, low_rank.up.apply_transposed(dy, None)?);
            low_rank.split_gradients(&pass.ops.outer(&d_narrow, x)?, &pass.ops.outer(&narrow, dy)?, gradients)?;
            through_adapter = Some(low_rank.down.apply_transposed(&d_narrow, None)?);
        }
        Ok(self.matrices[site as usize].apply_transposed(dy, through_adapter.as_ref())?)
    }
}
