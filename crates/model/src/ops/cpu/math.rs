//! Scalar maths without branches or calls, which the compiler turns into vector code.

use std::array::from_fn;
use std::f32::consts::LOG2_E;

const LANES: usize = 32;

/// `2^x` to about four parts in a million, for `x` up to 127. Below -100 it is 0, and NaN stays NaN.
#[inline(always)]
fn exp2(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to a whole number and leaves that number in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let shifted = x + ROUND;
    let (rest, mut fit) = (x - (shifted - ROUND), 0.009_600_41f32);
    for coefficient in [0.055_916_98, 0.240_237_19, 0.693_122, 1.0] {
        fit = fit.mul_add(rest, coefficient);
    }
    let power_of_two = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -100.0 { 0.0 } else { fit * power_of_two }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let power = x * -LOG2_E;
    1.0 / (1.0 + exp2(if power > 100.0 { 100.0 } else { power }))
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

/// Adds the lanes by halves, in five steps instead of thirty-one.
#[inline(always)]
fn folded(x: [f32; LANES]) -> f32 {
    let x: [f32; 16] = from_fn(|lane| x[lane] + x[lane + 16]);
    let x: [f32; 8] = from_fn(|lane| x[lane] + x[lane + 8]);
    let x: [f32; 4] = from_fn(|lane| x[lane] + x[lane + 4]);
    (x[0] + x[2]) + (x[1] + x[3])
}

/// Replaces each row's first `visible` scores by `softmax(scale * score)`, and the rest by 0.
///
/// Each step goes through all the rows before the next starts, so that no row waits on its own sum.
#[inline(always)]
pub fn softmax(scores: &mut [f32], width: usize, visible: impl Fn(usize) -> usize, scale: f32) {
    // As integers, floats of one sign are in order. The compiler vectorizes their maximum, and not that of floats.
    let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let (scale, mut each) = (scale * LOG2_E, vec![0f32; scores.len() / width]);
    for (index, row) in scores.chunks_exact_mut(width).enumerate() {
        row[visible(index)..].fill(f32::NEG_INFINITY);
    }
    for (row, offset) in scores.chunks_exact(width).zip(&mut each) {
        let mut peak = i32::MIN;
        for score in row {
            peak = peak.max(ordered(score.to_bits() as i32));
        }
        *offset = f32::from_bits(ordered(peak) as u32) * -scale;
    }
    for (row, &offset) in scores.chunks_exact_mut(width).zip(&each) {
        for score in row {
            *score = exp2(score.mul_add(scale, offset));
        }
    }
    for (row, inverse) in scores.chunks_exact(width).zip(&mut each) {
        *inverse = total(row).recip();
    }
    for (row, inverse) in scores.chunks_exact_mut(width).zip(each) {
        for score in row {
            *score *= inverse;
        }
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
    fn exp2_agrees_with_the_standard_library() {
        for step in -9900..12_700 {
            let x = step as f32 / 100.0;
            assert!((exp2(x) / x.exp2() - 1.0).abs() < 4e-6, "at {x}");
        }
        assert_eq!(exp2(f32::NEG_INFINITY), 0.0);
        assert!(exp2(f32::NAN).is_nan());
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
