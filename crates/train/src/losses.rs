//! The losses, as functions of log-probabilities, each with its derivative by them.

use rand::Rng;

use crate::stage::mean;

/// The least chance that an easy example is learned from.
const LEAST_CHANCE: f32 = 0.05;

/// A weight for each of `losses` that keeps their gradient unbiased, and is 0 for most of those below `easy`.
///
/// Most examples are soon got right, and their gradients are tiny. Such a one goes through the backward with a
/// chance in proportion to its loss, and is weighted by the inverse. The hardest is always kept.
pub fn selection(losses: &[f32], easy: f32, rng: &mut impl Rng) -> Vec<f32> {
    let sure = easy.min(losses.iter().copied().fold(0.0, f32::max));
    let chances = losses.iter().map(|&loss| if loss < sure { (loss / sure).max(LEAST_CHANCE) } else { 1.0 });
    chances.map(|chance| if rng.random::<f32>() < chance { chance.recip() } else { 0.0 }).collect()
}

/// Each reward less the group's mean, over its standard deviation. They are all 0 if the rewards are the same.
pub fn advantages(rewards: &[f32]) -> Vec<f32> {
    let centre = mean(rewards.iter().copied()) as f32;
    let spread = mean(rewards.iter().map(|reward| (reward - centre).powi(2))).sqrt() as f32;
    rewards.iter().map(|reward| if spread > 1e-6 { (reward - centre) / spread } else { 0.0 }).collect()
}

/// An unbiased estimate of KL(policy, reference) from one pick, which is never negative.
pub fn kl(log_prob: f32, reference: f32) -> f32 {
    (reference - log_prob).exp() - (reference - log_prob) - 1.0
}

/// The derivative of one rollout's loss, the mean over its picks of `beta * kl - advantage * log_prob`.
///
/// Rollouts are used for one step, so the ratio of the new policy to the old is 1, and needs no clipping.
pub fn grpo(log_probs: &[f32], reference: &[f32], advantage: f32, beta: f32) -> Vec<f32> {
    let derivative = |(own, reference): (&f32, &f32)| beta * (1.0 - (reference - own).exp()) - advantage;
    log_probs.iter().zip(reference).map(|pick| derivative(pick) / log_probs.len() as f32).collect()
}

/// The loss of a pair, and its derivative by the chosen one's log-probability. The rejected one's is the opposite.
pub fn dpo([chosen, rejected]: [f32; 2], reference: [f32; 2], beta: f32) -> (f32, f32) {
    let margin = beta * ((chosen - reference[0]) - (rejected - reference[1]));
    ((-margin).max(0.0) + (-margin.abs()).exp().ln_1p(), -beta / (1.0 + margin.exp()))
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[track_caller]
    fn close(actual: &[f32], expected: &[f32]) {
        assert!(actual.len() == expected.len(), "{actual:?}");
        assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3), "{actual:?}");
    }

    #[test]
    fn advantages_agree_with_a_worked_example() {
        // The mean is 0.5, and the variance is (1 + 0 + 0 + 1) / 4.
        close(&advantages(&[1.5, 0.5, 0.5, -0.5]), &[2f32.sqrt(), 0.0, 0.0, -(2f32.sqrt())]);
        assert_eq!(advantages(&[0.3; 3]), [0.0; 3]);
    }

    #[test]
    fn the_kl_term_averages_to_the_divergence() {
        // KL((0.8, 0.2), (0.5, 0.5)) = 0.8 ln 1.6 + 0.2 ln 0.4
        let terms = [0.8f32, 0.2].map(|p| kl(p.ln(), 0.5f32.ln()));
        close(&terms, &[0.625 + 0.4700 - 1.0, 2.5 - 0.9163 - 1.0]);
        close(&[0.8 * terms[0] + 0.2 * terms[1]], &[0.1927]);
    }

    #[test]
    fn grpo_is_the_derivative_of_its_loss() {
        let loss = |first: f32| (0.3 * kl(first, -1.0) - 1.5 * first + 0.3 * kl(-2.0, -0.7) - 1.5 * -2.0) / 2.0;
        close(&grpo(&[-0.4, -2.0], &[-1.0, -0.7], 1.5, 0.3)[..1], &[(loss(-0.39) - loss(-0.41)) / 0.02]);
    }

    #[test]
    fn dpo_agrees_with_a_worked_example() {
        // The margin is 0.5 * (1 + 3) = 2, so the loss is ln(1 + e^-2), and the derivative is -0.5 / (1 + e^2).
        close(&<[f32; 2]>::from(dpo([-4.0, -9.0], [-5.0, -6.0], 0.5)), &[0.1269, -0.0596]);
        close(&<[f32; 2]>::from(dpo([-900.0, 0.0], [0.0, 0.0], 1.0)), &[900.0, -1.0]);
    }

    #[test]
    fn selection_is_unbiased() {
        let rng = &mut rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let draws: Vec<_> = (0..20_000).map(|_| selection(&[0.02, 0.5], 0.1, rng)).collect();
        assert!(draws.iter().all(|draw| draw[1] == 1.0) && draws.iter().filter(|draw| draw[0] == 0.0).count() > 15_000);
        assert!((mean(draws.iter().map(|draw| draw[0])) - 1.0).abs() < 0.05);
    }
}
