//! One transformer layer, forward and backward. The backward is written out, so frozen weights get no gradient.

use candle_core::{DType, Tensor};

use crate::config::Family;
use crate::error::Result;
use crate::ops::{Heads, Matrix, Ops, Rotation, Span};
use crate::{Adapter, Config, Target, Tensors, Weights};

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

    pub fn targets(self) -> &'static [Target] {
        match self {
            Self::Qkv => &[Target::QProj, Target::KProj, Target::VProj],
            Self::Output => &[Target::OProj],
            Self::GateUp => &[Target::GateProj, Target::UpProj],
            Self::Down => &[Target::DownProj],
        }
    }
}

/// What every layer of one pass shares.
pub(crate) struct Pass<'a> {
    pub ops: &'a dyn Ops,
    pub heads: Heads,
    pub eps: f32,
    pub rotation: Rotation,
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
    attention_norm: Tensor,
    mlp_norm: Tensor,
    /// Qwen3's norms: a row for each query head, then for each key head.
    head_norms: Option<Tensor>,
    matrices: Vec<Box<dyn Matrix>>,
}

impl Layer {
    pub fn load(index: usize, config: &Config, weights: &mut Weights, ops: &dyn Ops) -> Result<Self> {
        let heads = config.heads();
        let mut norm = |name: &str, size: usize, rows: usize| -> Result<Tensor> {
            let weight = weights.read(&format!("model.layers.{index}.{name}.weight"), &[size], ops.device())?;
            Ok(weight.to_dtype(DType::F32)?.broadcast_left(rows)?.contiguous()?)
        };
        let attention_norm = norm("input_layernorm", config.hidden_size, 1)?;
        let mlp_norm = norm("post_attention_layernorm", config.hidden_size, 1)?;
        let head_norms = match config.model_type {
            Family::Llama => None,
            Family::Qwen3 => {
                let queries = norm("self_attn.q_norm", heads.size, heads.queries)?;
                Some(Tensor::cat(&[queries, norm("self_attn.k_norm", heads.size, heads.keys)?], 0)?)
            }
        };
        let mut matrices = Vec::new();
        for site in Site::ALL {
            let read = |target: &Target| {
                weights.read(&format!("{}.weight", target.module(index)), &target.shape(config), ops.device())
            };
            let parts = site.targets().iter().map(read).collect::<Result<Vec<_>>>()?;
            matrices.push(ops.matrix(&Tensor::cat(&parts, 0)?)?);
        }
        Ok(Self { index, attention_norm, mlp_norm, head_norms, matrices })
    }

    pub fn forward(&self, pass: &Pass, input: Tensor, spans: &mut [Span]) -> Result<(Tensor, Activations)> {
        let ops = pass.ops;
        let attention_input = ops.rms_norm(&input, &self.attention_norm, pass.eps)?;
        let projected = self.project(pass, Site::Qkv, &attention_input, None)?;
        let (normed, raw_qkv) = match &self.head_norms {
            Some(norms) => (ops.rms_norm(&projected, norms, pass.eps)?, Some(projected)),
            None => (projected, None),
        };
        let qkv = ops.rotate(&normed, pass.heads, &pass.rotation)?;
        let attended = ops.attention(&qkv, pass.heads, spans)?;
        let middle = self.project(pass, Site::Output, &attended, Some(&input))?;

        let mlp_input = ops.rms_norm(&middle, &self.mlp_norm, pass.eps)?;
        let gate_up = self.project(pass, Site::GateUp, &mlp_input, None)?;
        let gated = ops.swiglu(&gate_up)?;
        let output = self.project(pass, Site::Down, &gated, Some(&middle))?;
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
        let d = ops.swiglu_backward(&saved.gate_up, &d)?;
        let d = unproject(Site::GateUp, &saved.mlp_input, &d)?;
        let d_middle = ops.rms_norm_backward(&saved.middle, &self.mlp_norm, pass.eps, &d, Some(d_output))?;

        let d = unproject(Site::Output, &saved.attended, &d_middle)?;
        let d = ops.attention_backward(&saved.qkv, pass.heads, lengths, &d)?;
        let mut d = ops.rotate(&d, pass.heads, &pass.rotation.inverse()?)?;
        if let (Some(norms), Some(raw_qkv)) = (&self.head_norms, &saved.raw_qkv) {
            d = ops.rms_norm_backward(raw_qkv, norms, pass.eps, &d, None)?;
        }
        let d = unproject(Site::Qkv, &saved.attention_input, &d)?;
        Ok(ops.rms_norm_backward(&saved.input, &self.attention_norm, pass.eps, &d, Some(&d_middle))?)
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
