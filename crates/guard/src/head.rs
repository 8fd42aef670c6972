//! The tagger's head: from a window's hidden states to a label's logits for each segment.
//!
//! The backbone only looks back, so it cannot tell that a harmless greeting opens an attack. The head therefore
//! mixes each segment with its neighbours on both sides.

use candle_core::{D, Device, Layout, Result, Storage, Tensor};
use edic_model::Tensors;
use ndarray::ArrayView2;
use rand::Rng;

use crate::window::Window;

const WIDTH: usize = 128;
/// Neighbours on each side that one mixing layer sees.
const REACH: usize = 2;
const MIXERS: [&str; 2] = ["mix1", "mix2"];
/// Keeps the first layer's steps small, since its thousands of inputs move together.
const FEATURE_SCALE: f64 = 0.25;

/// The head's weights, on the CPU. Gradients reach those that are variables.
#[derive(Clone)]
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

    /// `[spans, 3]`, in the order of [`crate::api::Label`]. Each window comes with the row of `hidden` where it ends.
    pub fn logits(&self, hidden: &Tensor, windows: &[(&Window, usize)]) -> Result<Tensor> {
        let count: usize = windows.iter().map(|(window, _)| window.spans.len()).sum();
        // For each segment, one row sums its tokens and the next takes its last. Both are then normed.
        let (mut tokens, mut rows, mut neighbours, mut first) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for (window, end) in windows {
            let (start, own) = (end - window.tokens.len(), first..first + window.spans.len());
            for (span, index) in window.spans.iter().zip(own.clone()) {
                tokens.extend(span.range().chain([span.end - 1]).map(|token| (start + token) as u32));
                rows.extend(std::iter::repeat_n(2 * index as u32, span.len()).chain([2 * index as u32 + 1]));
                // Beyond its window's ends, a segment has the row of zeros that follows the last.
                let near = (index..=index + 2 * REACH).map(|other| other.wrapping_sub(REACH));
                neighbours.extend(near.map(|other| if own.contains(&other) { other } else { count } as u32));
            }
            first = own.end;
        }
        let [tokens, rows, neighbours] = [tokens, rows, neighbours].map(|list| Tensor::new(list, hidden.device()));
        let zeros = Tensor::zeros((2 * count, hidden.dim(1)?), hidden.dtype(), hidden.device())?;
        let (pooled, neighbours) = (zeros.index_add(&rows?, &hidden.index_select(&tokens?, 0)?, 0)?, neighbours?);
        let size = ((pooled.sqr()?.mean_keepdim(D::Minus1)? + 1e-6)?.sqrt()? / FEATURE_SCALE)?;
        let mut x = self.linear("input", &pooled.broadcast_div(&size)?.reshape((count, ()))?)?.silu()?;
        for name in MIXERS {
            let near = x.pad_with_zeros(0, 0, 1)?.index_select(&neighbours, 0)?.reshape((count, ()))?;
            x = (x + self.linear(name, &near)?.silu()?)?;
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
        product(x, get("weight")?)?.broadcast_add(get("bias")?)
    }
}

/// candle reads /proc/cpuinfo for each product, which takes longer than the product. Only gradients are worth that.
fn product(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    if weight.is_variable() {
        return x.matmul(weight);
    }
    let ((x, x_layout), (weight, weight_layout)) = (x.storage_and_layout(), weight.storage_and_layout());
    let found = view(&x, x_layout)?.dot(&view(&weight, weight_layout)?);
    Tensor::from_iter(found.iter().copied(), &Device::Cpu)?.reshape(found.dim())
}

fn view<'a>(storage: &'a Storage, layout: &Layout) -> Result<ArrayView2<'a, f32>> {
    let (Storage::Cpu(storage), Some((start, end))) = (storage, layout.contiguous_offsets()) else {
        candle_core::bail!("the head's tensors must be whole, and on the CPU")
    };
    ArrayView2::from_shape(layout.shape().dims2()?, &storage.as_slice()?[start..end]).map_err(candle_core::Error::wrap)
}
