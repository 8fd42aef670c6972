//! Adam with gradient clipping. Unlike candle's, its moments can be saved, and a missing gradient is an error.

use anyhow::{Context, Result, ensure};
use edic_model::Tensors;

const BETAS: (f64, f64) = (0.9, 0.99);
const EPSILON: f64 = 1e-8;
const MAX_NORM: f64 = 1.0;
const WARM_UP_SHARE: f64 = 0.03;

/// All that a run has learned.
pub struct Adam {
    pub weights: Tensors,
    pub means: Tensors,
    pub variances: Tensors,
    pub steps: usize,
}

impl Adam {
    pub fn new(weights: Tensors) -> Result<Self> {
        let zeros = weights.iter().map(|(name, weight)| Ok((name.clone(), weight.zeros_like()?)));
        let zeros: Tensors = zeros.collect::<Result<_>>()?;
        Ok(Self { weights, means: zeros.clone(), variances: zeros, steps: 0 })
    }

    pub fn step(&mut self, gradients: &Tensors, learning_rate: f64) -> Result<()> {
        let squares = gradients.values().map(|gradient| Ok(gradient.sqr()?.sum_all()?.to_scalar::<f32>()?));
        let norm = f64::from(squares.sum::<Result<f32>>()?).sqrt();
        ensure!(norm.is_finite(), "the gradient of step {} is not finite; lower the learning rate", self.steps + 1);
        let clip = (MAX_NORM / norm).min(1.0);
        self.steps += 1;
        let unbiased = |beta: f64| 1.0 - beta.powi(self.steps as i32);
        let moments = self.means.values_mut().zip(self.variances.values_mut());
        for ((name, weight), (mean, variance)) in self.weights.iter_mut().zip(moments) {
            let gradient = (gradients.get(name).with_context(|| format!("{name} has no gradient"))?.detach() * clip)?;
            *mean = ((&*mean * BETAS.0)? + (&gradient * (1.0 - BETAS.0))?)?;
            *variance = ((&*variance * BETAS.1)? + (gradient.sqr()? * (1.0 - BETAS.1))?)?;
            let spread = ((&*variance / unbiased(BETAS.1))?.sqrt()? + EPSILON)?;
            *weight = (&*weight - ((&*mean / spread)? * (learning_rate / unbiased(BETAS.0)))?)?;
        }
        Ok(())
    }
}

/// The share of the peak learning rate at `step`: a short linear rise, then a linear fall to zero.
pub fn schedule(step: usize, steps: usize) -> f64 {
    let rising = (step + 1) as f64 / (WARM_UP_SHARE * steps as f64);
    rising.min(1.0 - step as f64 / steps as f64)
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Tensor, Var};
    use candle_nn::{AdamW, Optimizer, ParamsAdamW};

    use super::*;

    #[test]
    fn agrees_with_candles_adam_below_the_clip() {
        let start = Tensor::new(&[0.2f32, -0.1, 0.3], &Device::Cpu).unwrap();
        let variable = Var::from_tensor(&start.copy().unwrap()).unwrap();
        let params = ParamsAdamW { lr: 0.05, beta1: BETAS.0, beta2: BETAS.1, eps: EPSILON, weight_decay: 0.0 };
        let mut theirs = AdamW::new(vec![variable.clone()], params).unwrap();
        let mut ours = Adam::new([("w".into(), start)].into()).unwrap();
        for _ in 0..5 {
            theirs.backward_step(&variable.sqr().unwrap().sum_all().unwrap()).unwrap();
            ours.step(&[("w".into(), (&ours.weights["w"] * 2.0).unwrap())].into(), 0.05).unwrap();
        }
        let gap = (&ours.weights["w"] - variable.as_tensor()).unwrap().abs().unwrap().max_all().unwrap();
        assert!(gap.to_scalar::<f32>().unwrap() < 1e-6);
        assert!(ours.step(&Tensors::new(), 0.05).unwrap_err().to_string().contains("no gradient"));
    }
}
