//! The ops written on candle's own tensor operations: the GPU path, and the reference for the CPU kernels.

use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::ops::{sigmoid, softmax_last_dim};

use super::{Heads, LayerCache, Matrix, Ops, Rotation, Span};

/// Queries scored at once. It keeps a long prompt's scores within the 32-bit indices of candle's CUDA kernels.
const QUERY_BLOCK: usize = 512;

pub struct TensorOps {
    device: Device,
    /// The type of weights, cached keys and values, and the operands of every matrix product.
    dtype: DType,
}

impl TensorOps {
    pub const NAME: &str = "candle";

    pub fn new(device: Device, dtype: DType) -> Self {
        Self { device, dtype }
    }

    /// Queries as `[key heads, group * tokens, size]`, and keys and values as `[key heads, tokens, size]`.
    fn split(&self, qkv: &Tensor, heads: Heads) -> Result<[Tensor; 3]> {
        let by_head = by_head(&qkv.to_dtype(self.dtype)?, heads)?;
        let queries = by_head.narrow(0, 0, heads.queries)?.reshape((heads.keys, (), heads.size))?;
        let part = |index: usize| by_head.narrow(0, heads.queries + index * heads.keys, heads.keys);
        Ok([queries, part(0)?, part(1)?])
    }

    /// The attention weights in f32, for queries that are the last tokens of `keys`.
    fn weights(&self, queries: &Tensor, keys: &Tensor, heads: Heads) -> Result<Tensor> {
        let (len, total) = (queries.dim(1)? / heads.group(), keys.dim(1)?);
        let mut scores = (queries.matmul(&keys.t()?)?.to_dtype(DType::F32)? * f64::from(heads.scale()))?;
        if len > 1 && heads.causal {
            let positions = Tensor::arange(0, total as u32, &self.device)?;
            let own = positions.narrow(0, total - len, len)?.unsqueeze(1)?;
            let mask = (positions.unsqueeze(0)?.broadcast_gt(&own)?.to_dtype(DType::F32)? * -1e30)?;
            scores = scores.reshape(((), len, total))?.broadcast_add(&mask)?.reshape(scores.shape())?;
        }
        softmax_last_dim(&scores)
    }
}

/// `[tokens, n * size]` to `[n, tokens, size]`
fn by_head(x: &Tensor, heads: Heads) -> Result<Tensor> {
    x.reshape((x.dim(0)?, (), heads.size))?.transpose(0, 1)?.contiguous()
}

/// The inverse of [`by_head`], in f32.
fn by_token(x: &Tensor, tokens: usize, heads: Heads) -> Result<Tensor> {
    x.reshape(((), tokens, heads.size))?.transpose(0, 1)?.reshape((tokens, ()))?.to_dtype(DType::F32)
}

/// The first `runs` runs of `size` in each row, as `[tokens, runs, size]`.
fn leading(x: &Tensor, (runs, size): (usize, usize)) -> Result<Tensor> {
    x.narrow(1, 0, runs * size)?.reshape(((), runs, size))
}

/// `x` with the start of each row replaced by `leading`.
fn with_leading(x: &Tensor, leading: &Tensor) -> Result<Tensor> {
    let leading = leading.flatten_from(1)?;
    match (leading.dim(1)?, x.dim(1)?) {
        (replaced, width) if replaced == width => Ok(leading),
        (replaced, width) => Tensor::cat(&[leading, x.narrow(1, replaced, width - replaced)?.contiguous()?], 1),
    }
}

fn inverse_rms(x: &Tensor, eps: f32) -> Result<Tensor> {
    (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(eps))?.sqrt()?.recip()
}

fn halves(x: &Tensor) -> Result<(Tensor, Tensor)> {
    let half = x.dim(D::Minus1)? / 2;
    Ok((x.narrow(D::Minus1, 0, half)?, x.narrow(D::Minus1, half, half)?))
}

fn plus(x: Tensor, add: Option<&Tensor>) -> Result<Tensor> {
    add.map_or_else(|| Ok(x.clone()), |add| &x + add)
}

fn centred(x: &Tensor) -> Result<Tensor> {
    x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)
}

/// A weight and its bias.
struct Dense(Tensor, Option<Tensor>);

impl Matrix for Dense {
    fn apply(&self, x: &Tensor, add: Option<&Tensor>) -> Result<Tensor> {
        let y = x.to_dtype(self.0.dtype())?.contiguous()?.matmul(&self.0.t()?)?.to_dtype(DType::F32)?;
        plus(self.1.as_ref().map_or_else(|| Ok(y.clone()), |bias| y.broadcast_add(bias))?, add)
    }

    fn apply_transposed(&self, dy: &Tensor, add: Option<&Tensor>) -> Result<Tensor> {
        plus(dy.to_dtype(self.0.dtype())?.contiguous()?.matmul(&self.0)?.to_dtype(DType::F32)?, add)
    }
}

impl Ops for TensorOps {
    fn device(&self) -> &Device {
        &self.device
    }

    fn kernel(&self) -> &'static str {
        Self::NAME
    }

    fn workers(&self) -> Option<&rayon::ThreadPool> {
        None
    }

    fn matrix(&self, weight: &Tensor) -> Result<Box<dyn Matrix>> {
        self.frozen(weight, None)
    }

    fn frozen(&self, weight: &Tensor, bias: Option<&Tensor>) -> Result<Box<dyn Matrix>> {
        let bias = bias.map(|bias| bias.to_dtype(DType::F32)).transpose()?;
        Ok(Box::new(Dense(weight.to_dtype(self.dtype)?.contiguous()?, bias)))
    }

    fn outer(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        a.to_dtype(self.dtype)?.t()?.matmul(&b.to_dtype(self.dtype)?.contiguous()?)?.to_dtype(DType::F32)
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
        let runs = leading(x, weight.dims2()?)?;
        if weight.dim(0)? == 1 {
            return with_leading(x, &candle_nn::ops::rms_norm(&runs, &weight.squeeze(0)?, eps)?);
        }
        with_leading(x, &runs.broadcast_mul(&inverse_rms(&runs, eps)?)?.broadcast_mul(weight)?)
    }

    fn rms_norm_backward(
        &self,
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        dy: &Tensor,
        add: Option<&Tensor>,
    ) -> Result<Tensor> {
        let runs = leading(x, weight.dims2()?)?;
        let scale = inverse_rms(&runs, eps)?;
        let (unit, d_unit) = (runs.broadcast_mul(&scale)?, leading(dy, weight.dims2()?)?.broadcast_mul(weight)?);
        let along = unit.broadcast_mul(&(&unit * &d_unit)?.mean_keepdim(D::Minus1)?)?;
        plus(with_leading(dy, &(d_unit - along)?.broadcast_mul(&scale)?)?, add)
    }

    fn layer_norm(&self, x: &Tensor, affine: &Tensor, eps: f32) -> Result<Tensor> {
        self.rms_norm(&centred(x)?, &affine.narrow(0, 0, 1)?, eps)?.broadcast_add(&affine.get(1)?)
    }

    fn layer_norm_backward(&self, x: &Tensor, affine: &Tensor, eps: f32, dy: [&Tensor; 2]) -> Result<Tensor> {
        centred(&self.rms_norm_backward(&centred(x)?, &affine.narrow(0, 0, 1)?, eps, &(dy[0] + dy[1])?, None)?)
    }

    fn gelu(&self, x: &Tensor) -> Result<Tensor> {
        x.gelu_erf()
    }

    fn gelu_backward(&self, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let below = (x * std::f64::consts::FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?;
        let density = ((x.sqr()? * -0.5)?.exp()? / std::f64::consts::TAU.sqrt())?;
        dy * (below + (x * density)?)?
    }

    fn swiglu(&self, gate_up: &Tensor) -> Result<Tensor> {
        let (gate, up) = halves(gate_up)?;
        gate.silu()? * up
    }

    fn swiglu_backward(&self, gate_up: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let (gate, up) = halves(gate_up)?;
        let open = sigmoid(&gate.contiguous()?)?;
        let silu = (&gate * &open)?;
        let slope = (&open + (&silu * (1.0 - &open)?)?)?;
        Tensor::cat(&[((dy * up)? * slope)?, (dy * silu)?], 1)
    }

    fn rotate(&self, qkv: &Tensor, heads: Heads, rotation: &Rotation) -> Result<Tensor> {
        let turning = leading(qkv, (heads.queries + heads.keys, heads.size))?.unsqueeze(0)?;
        with_leading(qkv, &candle_nn::rotary_emb::rope_thd(&turning, &rotation.cos, &rotation.sin)?.squeeze(0)?)
    }

    fn cache(&self, heads: Heads, capacity: usize) -> Result<LayerCache> {
        let empty = || Tensor::zeros((heads.keys, capacity, heads.size), self.dtype, &self.device);
        Ok(LayerCache(Box::new([empty()?, empty()?])))
    }

    fn copy_cache(&self, cache: &LayerCache) -> Result<LayerCache> {
        let [keys, values] = cache.view::<[Tensor; 2]>()?;
        Ok(LayerCache(Box::new([keys.copy()?, values.copy()?])))
    }

    fn attention(&self, qkv: &Tensor, heads: Heads, spans: &mut [Span]) -> Result<Tensor> {
        let (mut outputs, mut start) = (Vec::new(), 0);
        for span in spans {
            let [queries, mut keys, mut values] = self.split(&qkv.narrow(0, start, span.len)?, heads)?;
            if let Some(cache) = &mut span.cache {
                for (stored, new) in cache.get::<[Tensor; 2]>()?.iter().zip([&mut keys, &mut values]) {
                    stored.slice_set(new, 1, span.past)?;
                    *new = stored.clone();
                }
            }
            let queries = queries.reshape((heads.queries, span.len, heads.size))?;
            for first in (0..span.len).step_by(QUERY_BLOCK) {
                let count = QUERY_BLOCK.min(span.len - first);
                let block = queries.narrow(1, first, count)?.reshape((heads.keys, (), heads.size))?;
                let seen = if heads.causal { span.past + first + count } else { span.len };
                let visible = |all: &Tensor| all.narrow(1, 0, seen);
                let weights = self.weights(&block, &visible(&keys)?, heads)?.to_dtype(self.dtype)?;
                outputs.push(by_token(&weights.matmul(&visible(&values)?)?, count, heads)?);
            }
            start += span.len;
        }
        Tensor::cat(&outputs, 0)
    }

    fn attention_backward(&self, qkv: &Tensor, heads: Heads, lengths: &[usize], dy: &Tensor) -> Result<Tensor> {
        let (mut gradients, mut start) = (Vec::new(), 0);
        for &len in lengths {
            let [queries, keys, values] = self.split(&qkv.narrow(0, start, len)?, heads)?;
            let dy = by_head(&dy.narrow(0, start, len)?.to_dtype(self.dtype)?, heads)?.reshape(queries.shape())?;
            let weights = self.weights(&queries, &keys, heads)?;
            let d_weights = dy.matmul(&values.t()?)?.to_dtype(DType::F32)?;
            let centred = d_weights.broadcast_sub(&(&weights * &d_weights)?.sum_keepdim(D::Minus1)?)?;
            let d_scores = ((&weights * centred)? * f64::from(heads.scale()))?.to_dtype(self.dtype)?;
            let d_values = weights.to_dtype(self.dtype)?.t()?.matmul(&dy)?;
            let parts = [d_scores.matmul(&keys)?, d_scores.t()?.matmul(&queries)?, d_values];
            let parts = parts.iter().map(|part| by_token(part, len, heads)).collect::<Result<Vec<_>>>()?;
            gradients.push(Tensor::cat(&parts, 1)?);
            start += len;
        }
        Tensor::cat(&gradients, 0)
    }
}
