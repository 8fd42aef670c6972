//! The tagger's head: from a window's hidden states to a label's logits for each segment.
//!
//! The backbone only looks back, so it cannot tell that a harmless greeting opens an attack. The head therefore
//! mixes each segment with its neighbours on both sides.

use candle_core::{D, Device, Result, Tensor};
use edic_model::Tensors;
use rand::Rng;

use crate::window::Window;

const WIDTH: usize = 128;
/// Neighbours on each side that one mixing layer sees.
const REACH: usize = 2;
const MIXERS: [&str; 2] = ["mix1", "mix2"];
/// Keeps the first layer's steps small, since its thousands of inputs move together.
const FEATURE_SCALE: f64 = 0.25;

/// The head's weights, on the CPU. Gradients reach those that are variables.
pub struct Head(pub Tensors);

impl Head {
    pub const FILE: &str = "head.safetensors";

    pub fn new(hidden_size: usize, rng: &mut impl Rng) -> Result<Self> {
        let mixers = MIXERS.map(|name| (name, (2 * REACH + 1) * WIDTH, WIDTH));
        let mut tensors = Tensors::new();
        for (name, inputs, outputs) in
            [("input", 2 * hidden_size, WIDTH), ("output", WIDTH, 3)].into_iter().chain(mixers)
        {
            let values = (0..inputs * outputs).map(|_| rng.random_range(-1f32..1.0) / (inputs as f32).sqrt()).collect();
            tensors.insert(format!("{name}.weight"), Tensor::from_vec(values, (inputs, outputs), &Device::Cpu)?);
            tensors.insert(format!("{name}.bias"), Tensor::new(vec![0f32; outputs], &Device::Cpu)?);
        }
        Ok(Self(tensors))
    }

    /// `[spans, 3]`, in the order of [`crate::api::Label`]. The last rows of `hidden` are the window's.
    pub fn logits(&self, hidden: &Tensor, window: &Window) -> Result<Tensor> {
        let (count, tokens) = (window.spans.len(), window.tokens.len());
        let hidden = hidden.narrow(0, hidden.dim(0)? - tokens, tokens)?;
        // For each segment, one row takes the mean of its tokens and the next takes its last token.
        let mut pooling = vec![0f32; 2 * count * tokens];
        for (span, rows) in window.spans.iter().zip(pooling.chunks_mut(2 * tokens)) {
            rows[span.range()].fill((span.len() as f32).recip());
            rows[tokens + span.end - 1] = 1.0;
        }
        let pooled = Tensor::from_vec(pooling, (2 * count, tokens), hidden.device())?.matmul(&hidden)?;
        let size = ((pooled.sqr()?.mean_keepdim(D::Minus1)? + 1e-6)?.sqrt()? / FEATURE_SCALE)?;
        let mut x = self.linear("input", &pooled.broadcast_div(&size)?.reshape((count, ()))?)?.silu()?;
        for name in MIXERS {
            let padded = x.pad_with_zeros(0, REACH, REACH)?;
            let shifts = (0..=2 * REACH).map(|shift| padded.narrow(0, shift, count)).collect::<Result<Vec<_>>>()?;
            x = (x + self.linear(name, &Tensor::cat(&shifts, 1)?)?.silu()?)?;
        }
        self.linear("output", &x)
    }

    /// Divides every logit by `temperature`.
    pub fn soften(&mut self, temperature: f32) -> Result<()> {
        for (_, tensor) in self.0.iter_mut().filter(|(name, _)| name.starts_with("output.")) {
            *tensor = (&*tensor / f64::from(temperature))?;
        }
        Ok(())
    }

    fn linear(&self, name: &str, x: &Tensor) -> Result<Tensor> {
        let get = |part: &str| {
            let key = format!("{name}.{part}");
            self.0.get(&key).ok_or(candle_core::Error::CannotFindTensor { path: key })
        };
        x.matmul(get("weight")?)?.broadcast_add(get("bias")?)
    }
}
