//! The probabilities at which labels change, and the presets that name them.

use serde::{Deserialize, Serialize};

use crate::api::Preset;
use crate::verdict::Probabilities;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Thresholds {
    /// The probability of harm at which a segment is rejected. A bundle's is its `balanced` preset.
    pub harmful: f32,
    /// The same, in the other two presets.
    pub strict: f32,
    pub lenient: f32,
    /// The same, for a segment next to a rejected one: a lead-in or a sign-off.
    pub adjacent: f32,
    /// The probability at which a segment that is not rejected is followed.
    pub beneficial: f32,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { harmful: 0.5, strict: 0.2, lenient: 0.9, adjacent: 0.3, beneficial: 0.5 }
    }
}

impl Thresholds {
    pub fn check(self) -> Result<(), &'static str> {
        let Self { harmful, strict, lenient, adjacent, beneficial } = self;
        let sound = [0.0, strict, harmful, lenient, 1.0].is_sorted()
            && [adjacent, beneficial].iter().all(|threshold| (0.0..=1.0).contains(threshold));
        sound.then_some(()).ok_or("thresholds must be from 0 to 1, with harmful between strict and lenient")
    }

    pub fn of(self, preset: Preset) -> f32 {
        match preset {
            Preset::Strict => self.strict,
            Preset::Balanced => self.harmful,
            Preset::Lenient => self.lenient,
        }
    }

    /// Whether the presets disagree about this probability of harm.
    pub fn is_uncertain(self, harm: f32) -> bool {
        (self.strict..self.lenient).contains(&harm)
    }
}

/// Which of the screen's scores are passed on to the tagger.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Doubt {
    /// The screen settles a part as contextual if the probability that it is an instruction is below this.
    pub plain: f32,
    /// It settles one as beneficial or harmful if that label's probability is above this.
    pub sure: f32,
    /// On the other parts, the screen's logits have this weight, and the tagger's the rest.
    pub weight: f32,
}

impl Doubt {
    /// The tagger reads everything.
    pub const ALWAYS: Self = Self { plain: 0.0, sure: 1.0, weight: 0.0 };
    /// The screen's scores stand.
    pub const NEVER: Self = Self { plain: 1.0, sure: 0.0, weight: 1.0 };

    pub fn holds(self, [_, beneficial, harmful]: Probabilities) -> bool {
        beneficial + harmful >= self.plain && beneficial.max(harmful) <= self.sure
    }

    /// Widened so that what the screen settles is on the side of `threshold` that the screen means.
    pub fn around(self, threshold: f32) -> Self {
        Self { plain: self.plain.min(threshold), sure: self.sure.max(threshold), ..self }
    }

    /// The two models make different mistakes, so together they make fewer. What the screen settles stays settled.
    pub fn joined(self, screen: Probabilities, tagger: Probabilities) -> Probabilities {
        if !self.holds(screen) {
            return screen;
        }
        let power = |p: f32, weight: f32| p.max(1e-12).powf(weight);
        let products =
            [0, 1, 2].map(|label| power(screen[label], self.weight) * power(tagger[label], 1.0 - self.weight));
        products.map(|product| product / products.iter().sum::<f32>())
    }

    pub fn check(self) -> Result<(), &'static str> {
        let sound = [self.plain, self.sure, self.weight].iter().all(|share| (0.0..=1.0).contains(share));
        sound.then_some(()).ok_or("the screen's doubt must be from 0 to 1")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tagger_has_a_say_only_in_what_is_doubted_at_the_threshold() {
        let doubt = Doubt { plain: 0.01, sure: 0.98, weight: 0.4 };
        let (attack, plain) = ([0.015, 0.0, 0.985], [0.995, 0.0, 0.005]);
        assert_eq!([doubt.around(0.5).joined(attack, plain), doubt.around(0.5).joined(plain, attack)], [attack, plain]);
        assert!(doubt.around(0.99).joined(attack, [0.0001, 0.0, 0.9999])[2] > 0.99);
        assert!(doubt.around(0.004).joined(plain, [0.9999, 0.0, 0.0001])[2] < 0.004);
    }
}
