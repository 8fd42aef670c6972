//! Everything that differs by device. Activations pass between ops as f32 matrices with a row for each token.

mod cpu;
mod select;
mod tensor;

use candle_core::{Device, DeviceLocation, Result, Tensor};

pub use cpu::Kernel;
pub use select::{DeviceChoice, open};
pub use tensor::TensorOps;

/// The attention heads. A row of a `qkv` matrix is the query heads, then the key heads, then the value heads.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
    /// Whether a token sees only those before it. If not, the sequence has no cache.
    pub causal: bool,
}

impl Heads {
    /// How many query heads share a key head.
    fn group(self) -> usize {
        self.queries / self.keys
    }

    fn scale(self) -> f32 {
        (self.size as f32).sqrt().recip()
    }
}

/// The cosines and sines of each token's rotary angles, `[tokens, head size / 2]`.
pub struct Rotation {
    pub cos: Tensor,
    pub sin: Tensor,
}

impl Rotation {
    /// Rotating a gradient by this is the backward of [`Ops::rotate`].
    pub fn inverse(&self) -> Result<Self> {
        Ok(Self { cos: self.cos.clone(), sin: self.sin.neg()? })
    }
}

/// One layer's keys and values, in the layout of the [`Ops`] that made it.
pub struct LayerCache(Box<dyn std::any::Any + Send>);

impl LayerCache {
    fn get<T: 'static>(&mut self) -> Result<&mut T> {
        self.0.downcast_mut().ok_or_else(Self::foreign)
    }

    fn view<T: 'static>(&self) -> Result<&T> {
        self.0.downcast_ref().ok_or_else(Self::foreign)
    }

    fn foreign() -> candle_core::Error {
        candle_core::Error::msg("the cache was made for another device")
    }
}

/// One sequence's rows of a packed batch. They follow `past` tokens that are in `cache`, and are added to it.
pub struct Span<'a> {
    pub len: usize,
    pub past: usize,
    pub cache: Option<&'a mut LayerCache>,
}

impl Span<'_> {
    pub fn uncached(lengths: &[usize]) -> Vec<Self> {
        lengths.iter().map(|&len| Self { len, past: 0, cache: None }).collect()
    }
}

/// A weight `W` of shape `[outputs, inputs]`, laid out once for fast products.
pub trait Matrix: Send + Sync {
    /// `x · Wᵀ + add`
    fn apply(&self, x: &Tensor, add: Option<&Tensor>) -> Result<Tensor>;
    /// `dy · W + add`: the backward of `apply`.
    fn apply_transposed(&self, dy: &Tensor, add: Option<&Tensor>) -> Result<Tensor>;
}

pub trait Ops: Send + Sync {
    fn device(&self) -> &Device;
    fn device_name(&self) -> String {
        match self.device().location() {
            DeviceLocation::Cpu => "cpu".into(),
            DeviceLocation::Cuda { gpu_id } => format!("cuda:{gpu_id}"),
            DeviceLocation::Metal { .. } => "metal".into(),
        }
    }
    /// The name of the kernels in use.
    fn kernel(&self) -> &'static str;
    /// The threads that these ops are best called from.
    fn workers(&self) -> Option<&rayon::ThreadPool>;

    fn matrix(&self, weight: &Tensor) -> Result<Box<dyn Matrix>>;
    /// A backbone's weight, which may be quantized. `apply` adds the `bias`.
    fn frozen(&self, weight: &Tensor, bias: Option<&Tensor>) -> Result<Box<dyn Matrix>>;
    /// `aᵀ · b`, for a narrow `a`: the gradient of a LoRA factor.
    fn outer(&self, a: &Tensor, b: &Tensor) -> Result<Tensor>;

    /// With a `weight` of shape `[n, size]`, norms the first `n` runs of `size` in each row and keeps the rest.
    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor>;
    /// The gradient of `x`, plus `add`.
    fn rms_norm_backward(
        &self,
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        dy: &Tensor,
        add: Option<&Tensor>,
    ) -> Result<Tensor>;

    /// The two rows of `affine` are the weight and the bias.
    fn layer_norm(&self, x: &Tensor, affine: &Tensor, eps: f32) -> Result<Tensor>;
    /// The gradient of `x`, given the gradients of two uses of the result.
    fn layer_norm_backward(&self, x: &Tensor, affine: &Tensor, eps: f32, dy: [&Tensor; 2]) -> Result<Tensor>;

    fn gelu(&self, x: &Tensor) -> Result<Tensor>;
    fn gelu_backward(&self, x: &Tensor, dy: &Tensor) -> Result<Tensor>;

    /// `silu(gate) * up`, where each row is the gate and then the up projection.
    fn swiglu(&self, gate_up: &Tensor) -> Result<Tensor>;
    fn swiglu_backward(&self, gate_up: &Tensor, dy: &Tensor) -> Result<Tensor>;

    /// Rotates the query and key heads, and keeps the value heads.
    fn rotate(&self, qkv: &Tensor, heads: Heads, rotation: &Rotation) -> Result<Tensor>;

    fn cache(&self, heads: Heads, capacity: usize) -> Result<LayerCache>;
    fn copy_cache(&self, cache: &LayerCache) -> Result<LayerCache>;
    /// Attention within each span.
    fn attention(&self, qkv: &Tensor, heads: Heads, spans: &mut [Span]) -> Result<Tensor>;
    fn attention_backward(&self, qkv: &Tensor, heads: Heads, lengths: &[usize], dy: &Tensor) -> Result<Tensor>;
}
