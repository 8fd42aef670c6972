//! Scalar maths without branches or calls, which the compiler turns into vector code.

pub const LANES: usize = 16;

/// `e^x` to about one part in a million. Below -87 it is 0, and NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to a whole number and leaves that number in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let bounded = if x > 88.0 { 88.0 } else { x };
    let shifted = bounded.mul_add(std::f32::consts::LOG2_E, ROUND);
    let rest = (shifted - ROUND).mul_add(-std::f32::consts::LN_2, bounded);
    let mut series = 1.0 / 720.0f32;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, coefficient);
    }
    let power_of_two = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power_of_two }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_runs, a_rest), (b_runs, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0f32; LANES];
    for (a, b) in a_runs.iter().zip(b_runs) {
        for lane in 0..LANES {
            sums[lane] = a[lane].mul_add(b[lane], sums[lane]);
        }
    }
    a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>() + folded(sums)
}

#[inline(always)]
pub fn total(x: &[f32]) -> f32 {
    let ((runs, rest), mut sums) = (x.as_chunks::<LANES>(), [0f32; LANES]);
    for run in runs {
        for lane in 0..LANES {
            sums[lane] += run[lane];
        }
    }
    rest.iter().sum::<f32>() + folded(sums)
}

/// Adds the lanes by halves, in four steps instead of fifteen.
#[inline(always)]
fn folded(mut lanes: [f32; LANES]) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}

/// Replaces the first `visible` scores by `softmax(scale * score)` and the rest by 0. The length is a multiple of 16.
#[inline(always)]
pub fn softmax(scores: &mut [f32], visible: usize, scale: f32) {
    scores[visible..].fill(f32::NEG_INFINITY);
    // As integers, floats of one sign are in order. The compiler vectorizes their maximum, and not that of floats.
    let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let mut peak = i32::MIN;
    for score in scores.iter() {
        peak = peak.max(ordered(score.to_bits() as i32));
    }
    let peak = f32::from_bits(ordered(peak) as u32);
    for score in scores.iter_mut() {
        *score = exp((*score - peak) * scale);
    }
    let inverse = total(scores).recip();
    for score in scores.iter_mut() {
        *score *= inverse;
    }
}

/// The bits of the nearest bf16, ties to even.
#[inline(always)]
pub fn to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_agrees_with_the_standard_library() {
        for step in -8600..8700 {
            let x = step as f32 / 100.0;
            assert!((exp(x) / x.exp() - 1.0).abs() < 2e-6, "at {x}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn bf16_rounding_agrees_with_the_half_crate() {
        for bits in (0..0x7f80_0000u32).step_by(0x4000 * 33) {
            let x = f32::from_bits(bits);
            assert_eq!(to_bf16(-x), half::bf16::from_f32(-x).to_bits());
        }
        assert!(half::bf16::from_bits(to_bf16(f32::NAN)).is_nan());
    }
}
