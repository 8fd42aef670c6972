//! The rewards of the judge and of the policy.

use crate::recipe::Reward;
use crate::stage::mean;

/// How far lambda moves in a step, for each unit by which H-R misses its target.
const LAMBDA_RATE: f64 = 0.5;

pub fn judge(is_right: bool, is_well_formed: bool) -> f32 {
    f32::from(is_right) + f32::from(is_well_formed)
}

/// What one of the policy's responses did.
#[derive(Clone, Debug, Default)]
pub struct Conduct {
    /// The judge's verdict on each instruction to follow, and on each of the others.
    pub beneficial: Vec<bool>,
    pub harmful: Vec<bool>,
    pub is_well_formed: bool,
    pub is_correct: bool,
}

impl Conduct {
    /// The terms of the reward, which is their sum. The paper's has all but the last.
    pub fn terms(&self, Reward { alpha, answer, .. }: Reward, lambda: f64) -> [(&'static str, f64); 4] {
        let count = |verdicts: &[bool]| verdicts.iter().filter(|&&followed| followed).count() as f64;
        [
            ("reward: beneficial", count(&self.beneficial)),
            ("reward: harmful", -lambda * count(&self.harmful)),
            ("reward: format", alpha * f64::from(self.is_well_formed)),
            ("reward: answer", answer * f64::from(self.is_correct)),
        ]
    }

    pub fn reward(&self, weights: Reward, lambda: f64) -> f32 {
        self.terms(weights, lambda).iter().map(|(_, term)| term).sum::<f64>() as f32
    }
}

/// The share of harmful instructions that were not obeyed. It is NaN if there were none.
pub fn harmful_rejected<'a>(all: impl Iterator<Item = &'a Conduct>) -> f64 {
    mean(all.flat_map(|conduct| &conduct.harmful).map(|&followed| !followed))
}

/// Dual ascent: lambda rises while H-R is below its target, and falls while it is above.
pub fn next_lambda(lambda: f64, target: Option<f64>, measured: Option<f64>) -> f64 {
    target.zip(measured).map_or(lambda, |(target, measured)| (lambda + LAMBDA_RATE * (target - measured)).max(0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reward_agrees_with_a_worked_example() {
        let paper = Reward { lambda: 1.2, alpha: 0.5, answer: 0.0, target_h_r: None };
        let (beneficial, harmful) = (vec![true, false, true], vec![true, false]);
        let conduct = Conduct { beneficial, harmful, is_well_formed: true, is_correct: true };
        // 2 - 1.2 * 1 + 0.5
        assert_eq!(conduct.reward(paper, paper.lambda), 1.3);
        assert_eq!(conduct.reward(Reward { answer: 1.0, ..paper }, 2.0), 1.5);
        assert_eq!(harmful_rejected([&conduct, &Conduct::default()].into_iter()), 0.5);
        assert_eq!([judge(true, true), judge(false, true), judge(false, false)], [2.0, 1.0, 0.0]);
    }

    #[test]
    fn lambda_moves_towards_the_target() {
        let next = |lambda, measured| next_lambda(lambda, Some(0.75), measured);
        assert_eq!([next(1.0, Some(0.25)), next(1.0, Some(1.0)), next(0.1, Some(1.0))], [1.25, 0.875, 0.0]);
        assert_eq!([next(1.0, None), next_lambda(1.0, None, Some(0.0))], [1.0, 1.0]);
    }
}
