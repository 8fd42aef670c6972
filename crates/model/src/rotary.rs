//! The angles of rotary position embeddings.

use std::f32::consts::TAU;

use candle_core::{Device, Result, Tensor};

use crate::config::{Config, RopeScaling};
use crate::ops::Rotation;

/// Radians a position, for each pair of a head's channels.
pub(crate) struct Frequencies(Vec<f32>);

impl Frequencies {
    pub fn new(config: &Config) -> Self {
        let (theta, scaling) = config.rope();
        let size = config.heads().size;
        let plain = (0..size / 2).map(|pair| theta.powf((2 * pair) as f32 / size as f32).recip());
        Self(plain.map(|frequency| scaled(frequency, scaling)).collect())
    }

    pub fn rotation(&self, positions: &[usize], device: &Device) -> Result<Rotation> {
        let angles = positions.iter().flat_map(|&position| self.0.iter().map(move |f| position as f32 * f));
        let (sin, cos): (Vec<f32>, Vec<f32>) = angles.map(f32::sin_cos).unzip();
        let shape = (positions.len(), self.0.len());
        Ok(Rotation { cos: Tensor::from_vec(cos, shape, device)?, sin: Tensor::from_vec(sin, shape, device)? })
    }
}

/// Llama 3.1 slows the frequencies that turn little within the original context, and blends those in between.
fn scaled(frequency: f32, scaling: RopeScaling) -> f32 {
    match scaling {
        RopeScaling::Default => frequency,
        RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_max_position_embeddings } => {
            let turns = original_max_position_embeddings * frequency / TAU;
            let kept = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0.0, 1.0);
            frequency * (kept + (1.0 - kept) / factor)
        }
    }
}
