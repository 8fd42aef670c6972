//! Products in 8-bit integers: rounding rows to them, and their tile kernels.
//!
//! A language model's activations have a few channels that are hundreds of times the others, and one scale for a row
//! would round the others away. So both operands are first turned by the same Hadamard matrix, 64 channels at a time,
//! which spreads those channels out and leaves the product as it was.

use super::Kernel;
use super::tile::{Operands, Tile};

/// Channels that are turned together. Depth is padded with zeros to a multiple of it.
pub const BLOCK: usize = 64;
/// Added to each weight, since the instructions multiply signed bytes by unsigned ones.
pub const WEIGHT_OFFSET: u8 = 128;

/// What turns a row's integer products back into floats.
#[derive(Clone, Copy, Default)]
pub struct Scale {
    pub step: f32,
    /// What [`WEIGHT_OFFSET`] adds to each of them.
    pub excess: i32,
}

/// Turns `row` and rounds it into `out`. A row that is not finite gets a step that is not, and so do its products.
#[inline(always)]
pub fn quantize(kernel: Kernel, row: &[f32], turned: &mut [[f32; BLOCK]], out: &mut [i8]) -> Scale {
    // Adding 1.5 * 2^23 rounds to a whole number and leaves that number in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let (whole, rest) = row.as_chunks();
    for (turned, block) in turned.iter_mut().zip(whole) {
        *turned = hadamard(kernel, block);
    }
    if let Some(turned) = turned.get_mut(whole.len()) {
        *turned = hadamard(kernel, &std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0.0)));
    }
    let mut peak = 0;
    for x in turned.as_flattened() {
        peak = peak.max(x.abs().to_bits());
    }
    let step = f32::from_bits(peak.max(1e-30f32.to_bits())) / 127.0;
    let (inverse, mut sum) = (step.recip(), 0);
    for (out, x) in out.iter_mut().zip(turned.as_flattened()) {
        *out = x.mul_add(inverse, ROUND).to_bits() as i8;
        sum += i32::from(*out);
    }
    // The transform has made the row 8 times as long.
    Scale { step: step / 8.0, excess: sum * i32::from(WEIGHT_OFFSET) }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn hadamard(_: Kernel, block: &[f32; BLOCK]) -> [f32; BLOCK] {
    // SAFETY: every kernel has AVX2 and FMA.
    unsafe { x86_64::hadamard(block) }
}

#[cfg(not(target_arch = "x86_64"))]
fn hadamard(kernel: Kernel, _: &[f32; BLOCK]) -> [f32; BLOCK] {
    unreachable!("{} does not quantize", kernel.name())
}

/// Computes the first `rows` rows of `out`, as the bits of 32-bit integers. Each word of the operands is four depths.
///
/// Returns whether they still have their rows' [`Scale::excess`].
#[cfg(target_arch = "x86_64")]
pub fn multiply(kernel: Kernel, rows: usize, operands: Operands, out: &mut Tile) -> bool {
    use super::kernel::Isa;
    use super::tile::with_rows;
    assert!(kernel.quantizes() && operands.left.len() >= (rows - 1) * operands.stride + operands.right.len());
    // SAFETY: a kernel quantizes only where its integer product was detected, and `left` has the rows, as asserted.
    unsafe {
        match kernel.isa() {
            #[cfg(target_os = "linux")]
            Isa::Amx => super::amx::multiply::<true>(operands, out),
            Isa::Avx2 => with_rows!(rows, [1 2 3 4 5 6], |N| x86_64::avx2::<N>(operands, out)),
            _ => with_rows!(rows, [1 2 3 4 5 6 7 8 9 10 11 12], |N| x86_64::vnni::<N>(operands, out)),
        }
    }
    kernel.isa() != Isa::Avx2
}

#[cfg(not(target_arch = "x86_64"))]
pub fn multiply(kernel: Kernel, _: usize, _: Operands, _: &mut Tile) -> bool {
    unreachable!("{} does not quantize", kernel.name())
}

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use bytemuck::cast;

    use super::{BLOCK, Operands, Tile, WEIGHT_OFFSET};

    /// Sums and differences of the channels that are 1, 2 and 4 apart, within a vector, and then 8, 16 and 32.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    pub fn hadamard(block: &[f32; BLOCK]) -> [f32; BLOCK] {
        let mut x: [__m256; 8] = cast(*block);
        for x in &mut x {
            *x = _mm256_fmadd_ps(*x, cast([1f32, -1., 1., -1., 1., -1., 1., -1.]), _mm256_permute_ps::<0xb1>(*x));
            *x = _mm256_fmadd_ps(*x, cast([1f32, 1., -1., -1., 1., 1., -1., -1.]), _mm256_permute_ps::<0x4e>(*x));
            *x = _mm256_fmadd_ps(*x, cast([1f32, 1., 1., 1., -1., -1., -1., -1.]), _mm256_permute2f128_ps::<1>(*x, *x));
        }
        for (apart, lows) in [(1, [0, 2, 4, 6]), (2, [0, 1, 4, 5]), (4, [0, 1, 2, 3])] {
            for low in lows {
                (x[low], x[low + apart]) =
                    (_mm256_add_ps(x[low], x[low + apart]), _mm256_sub_ps(x[low], x[low + apart]));
            }
        }
        cast(x)
    }

    /// # Safety
    /// The CPU has AVX-512 with VNNI, and `left` has `ROWS` rows as deep as `right`.
    #[target_feature(enable = "avx512f,avx512vnni")]
    pub unsafe fn vnni<const ROWS: usize>(operands: Operands, out: &mut Tile) {
        let Operands { left, stride, right, .. } = operands;
        let mut sums = [[_mm512_setzero_si512(); 2]; ROWS];
        for (depth, words) in right.iter().enumerate() {
            operands.prefetch(depth);
            // SAFETY: both types are 32 words.
            let columns: [__m512i; 2] = unsafe { transmute(words.0) };
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the caller vouches for the rows.
                let x = _mm512_set1_epi32(unsafe { *left.get_unchecked(row * stride + depth) } as i32);
                *sums = [_mm512_dpbusd_epi32(sums[0], columns[0], x), _mm512_dpbusd_epi32(sums[1], columns[1], x)];
            }
        }
        for (out, sums) in out.0.iter_mut().zip(sums) {
            // SAFETY: as above.
            *out = unsafe { transmute::<[__m512i; 2], [f32; 32]>(sums) };
        }
    }

    /// AVX2 sums pairs of products in 16 bits, which an offset weight would overflow. So it takes the offset off, and
    /// moves each weight's sign to the other operand.
    ///
    /// # Safety
    /// The CPU has AVX2, and `left` has `ROWS` rows as deep as `right`.
    #[target_feature(enable = "avx2")]
    pub unsafe fn avx2<const ROWS: usize>(operands: Operands, out: &mut Tile) {
        let Operands { left, stride, right, .. } = operands;
        for quarter in 0..4 {
            let mut sums = [_mm256_setzero_si256(); ROWS];
            for (depth, words) in right.iter().enumerate() {
                operands.prefetch(depth);
                let weights = cast(words.0.as_chunks::<8>().0[quarter]);
                let weights = _mm256_xor_si256(weights, _mm256_set1_epi8(WEIGHT_OFFSET as i8));
                let sizes = _mm256_abs_epi8(weights);
                for (row, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller vouches for the rows.
                    let x = _mm256_set1_epi32(unsafe { *left.get_unchecked(row * stride + depth) } as i32);
                    let pairs = _mm256_maddubs_epi16(sizes, _mm256_sign_epi8(x, weights));
                    *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                }
            }
            for (out, sum) in out.0.iter_mut().zip(sums) {
                out.as_chunks_mut::<8>().0[quarter] = cast(sum);
            }
        }
    }
}
