//! The norm before a block: RMS in a decoder, and LayerNorm in an encoder.

use candle_core::{DType, Device, Tensor};

use crate::layer::Pass;
use crate::{Config, Result, Weights};

pub(crate) enum Norm {
    Rms(Tensor),
    Layer(Tensor),
}

impl Norm {
    pub fn load(module: &str, config: &Config, weights: &mut Weights, device: &Device) -> Result<Self> {
        let mut row = |name: &str| -> Result<Tensor> {
            let values = weights.read(&format!("{module}.{name}"), &[config.hidden_size], device)?;
            Ok(values.to_dtype(DType::F32)?.unsqueeze(0)?)
        };
        let weight = row("weight")?;
        Ok(if config.is_encoder() { Self::Layer(Tensor::cat(&[weight, row("bias")?], 0)?) } else { Self::Rms(weight) })
    }

    pub fn apply(&self, pass: &Pass, x: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Rms(weight) => pass.ops.rms_norm(x, weight, pass.eps)?,
            Self::Layer(affine) => pass.ops.layer_norm(x, affine, pass.eps)?,
        })
    }

    /// The gradient of `x`. `residual` is the gradient that goes round the block: to `x`, or in an encoder to its norm.
    pub fn backward(&self, pass: &Pass, x: &Tensor, dy: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        Ok(match (self, residual) {
            (Self::Rms(weight), _) => pass.ops.rms_norm_backward(x, weight, pass.eps, dy, residual)?,
            (Self::Layer(affine), Some(residual)) => {
                pass.ops.layer_norm_backward(x, affine, pass.eps, [dy, residual])?
            }
            (Self::Layer(_), None) => self.backward(pass, x, dy, Some(&dy.zeros_like()?))?,
        })
    }
}
