//! The three vector operations that the f32 tile kernel needs, for each instruction set.

/// A vector of `COUNT` floats. Every method is unsafe to call on a CPU without the type's instructions.
pub trait Lanes: Copy {
    const COUNT: usize = size_of::<Self>() / size_of::<f32>();

    unsafe fn splat(x: f32) -> Self;
    /// The bf16 in the low or high half of each of the `COUNT` words at `words`, which must be readable.
    unsafe fn widen(words: *const u32, high: bool) -> Self;
    /// `self * factor + sum`
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self;
}

macro_rules! lanes {
    ($vector:ty, $splat:path, |$words:ident| $low:expr, $high:expr, |$x:ident, $factor:ident, $sum:ident| $fma:expr) => {
        impl super::Lanes for $vector {
            #[inline(always)]
            unsafe fn splat(x: f32) -> Self {
                // SAFETY: the caller vouches for the instructions.
                unsafe { $splat(x) }
            }

            #[inline(always)]
            unsafe fn widen(words: *const u32, high: bool) -> Self {
                // SAFETY: the caller vouches for the instructions, and for one vector at `words`.
                unsafe {
                    let $words = std::ptr::read_unaligned(words.cast());
                    if high { $high } else { $low }
                }
            }

            #[inline(always)]
            unsafe fn mul_add(self, $factor: Self, $sum: Self) -> Self {
                let $x = self;
                // SAFETY: the caller vouches for the instructions.
                unsafe { $fma }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use std::arch::x86_64::*;

    lanes!(
        __m512,
        _mm512_set1_ps,
        |words| _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words)),
        _mm512_castsi512_ps(_mm512_and_si512(words, _mm512_set1_epi32(!0xffff))),
        |x, factor, sum| _mm512_fmadd_ps(x, factor, sum)
    );
    lanes!(
        __m256,
        _mm256_set1_ps,
        |words| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words)),
        _mm256_castsi256_ps(_mm256_and_si256(words, _mm256_set1_epi32(!0xffff))),
        |x, factor, sum| _mm256_fmadd_ps(x, factor, sum)
    );
}

#[cfg(target_arch = "aarch64")]
mod aarch64 {
    use std::arch::aarch64::*;

    lanes!(
        float32x4_t,
        vdupq_n_f32,
        |words| vreinterpretq_f32_u32(vshlq_n_u32::<16>(words)),
        vreinterpretq_f32_u32(vandq_u32(words, vdupq_n_u32(!0xffff))),
        |x, factor, sum| vfmaq_f32(sum, x, factor)
    );
}
