//! The innermost loops of a product: a few rows of `left` times one panel of `right`.
//!
//! Each result is summed in order of depth, whatever the tile's height, so a row's result does not depend on its batch.

use super::Kernel;
use super::kernel::Isa;
use super::lanes::Lanes;
use super::pack::{PANEL, Pair};

#[repr(align(64))]
pub struct Tile(pub [[f32; PANEL]; PANEL]);

/// The operands of one tile.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// The words of `left`, from the tile's first row.
    pub left: &'a [u32],
    pub stride: usize,
    pub right: &'a [Pair],
    /// Memory that a later tile needs, fetched at `ahead_step` bytes for each pair. It is never dereferenced.
    pub ahead: *const u8,
    pub ahead_step: usize,
}

impl Operands<'_> {
    #[inline(always)]
    pub fn prefetch(&self, pair: usize) {
        prefetch(self.ahead.wrapping_add(pair * self.ahead_step));
    }
}

#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch of any address has no effect but on the cache.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

/// Evaluates `$body` with the constant `$name` set to `$rows`, so that a tile's sums can live in registers.
macro_rules! with_rows {
    ($rows:expr, [$($n:literal)*], |$name:ident| $body:expr) => {
        match $rows {
            $($n => { const $name: usize = $n; $body })*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}

#[cfg(target_arch = "x86_64")]
pub(super) use with_rows;

/// Computes the first `rows` rows of `out`.
pub fn multiply(kernel: Kernel, rows: usize, operands: Operands, out: &mut Tile) {
    match kernel.isa() {
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        // SAFETY: the kernel exists only where `amx::usable` held.
        Isa::Amx => unsafe { super::amx::multiply::<false>(operands, out) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the kernel exists only where AVX-512 with bf16 was detected.
        Isa::Avx512Bf16 => unsafe { with_rows!(rows, [1 2 3 4 5 6 7 8 9 10 11 12], |N| bf16_dot::<N>(operands, out)) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the kernel exists only where AVX-512 was detected.
        Isa::Avx512 => unsafe { with_rows!(rows, [1 2 3 4 5 6 7 8 9 10 11 12], |N| avx512::<N>(operands, out)) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the kernel exists only where AVX2 and FMA were detected.
        Isa::Avx2 => unsafe { with_rows!(rows, [1 2 3 4 5 6], |N| avx2::<N>(operands, out)) },
        #[cfg(target_arch = "aarch64")]
        // SAFETY: the kernel exists only where NEON was detected.
        Isa::Neon => unsafe {
            with_rows!(rows, [1 2 3 4 5 6], |N| widening::<std::arch::aarch64::float32x4_t, N, 4>(operands, out))
        },
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
fn bf16_dot<const ROWS: usize>(operands: Operands, out: &mut Tile) {
    use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps, _mm512_set1_epi32, _mm512_setzero_ps};
    use std::mem::transmute;

    let Operands { left, stride, right, .. } = operands;
    assert!(left.len() >= (ROWS - 1) * stride + right.len());
    let mut sums = [[_mm512_setzero_ps(); 2]; ROWS];
    for (depth, pair) in right.iter().enumerate() {
        operands.prefetch(depth);
        // SAFETY: the assertion above bounds the reads of `left`, and the transmutes are between plain bits.
        unsafe {
            let columns: [__m512bh; 2] = transmute(pair.0);
            for (row, sums) in sums.iter_mut().enumerate() {
                let x: __m512bh = transmute(_mm512_set1_epi32(*left.get_unchecked(row * stride + depth) as i32));
                *sums = [_mm512_dpbf16_ps(sums[0], x, columns[0]), _mm512_dpbf16_ps(sums[1], x, columns[1])];
            }
        }
    }
    for (out, sums) in out.0.iter_mut().zip(sums) {
        // SAFETY: both types are 32 floats.
        *out = unsafe { transmute::<[__m512; 2], [f32; PANEL]>(sums) };
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn avx512<const ROWS: usize>(operands: Operands, out: &mut Tile) {
    // SAFETY: this function runs only with AVX-512.
    unsafe { widening::<std::arch::x86_64::__m512, ROWS, 2>(operands, out) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn avx2<const ROWS: usize>(operands: Operands, out: &mut Tile) {
    // SAFETY: this function runs only with AVX2 and FMA.
    unsafe { widening::<std::arch::x86_64::__m256, ROWS, 2>(operands, out) }
}

/// For CPUs without a bf16 product: widens `right` to f32 in registers, `VECTORS` vectors of columns at a time.
///
/// # Safety
/// The CPU has the instructions of `V`.
#[inline(always)]
unsafe fn widening<V: Lanes, const ROWS: usize, const VECTORS: usize>(operands: Operands, out: &mut Tile) {
    let Operands { left, stride, right, .. } = operands;
    assert!(left.len() >= (ROWS - 1) * stride + 2 * right.len() && PANEL.is_multiple_of(VECTORS * V::COUNT));
    for first in (0..PANEL).step_by(VECTORS * V::COUNT) {
        // SAFETY: the caller vouches for `V`. The assertion keeps `left` and the columns from `first` in bounds.
        unsafe {
            let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
            for (depth, pair) in right.iter().enumerate() {
                operands.prefetch(depth);
                for half in 0..2 {
                    let mut columns = [V::splat(0.0); VECTORS];
                    for (index, column) in columns.iter_mut().enumerate() {
                        *column = V::widen(pair.0.as_ptr().add(first + index * V::COUNT), half == 1);
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let x = V::splat(f32::from_bits(*left.get_unchecked(row * stride + 2 * depth + half)));
                        for (sum, &column) in sums.iter_mut().zip(&columns) {
                            *sum = x.mul_add(column, *sum);
                        }
                    }
                }
            }
            for (out, sums) in out.0.iter_mut().zip(sums) {
                out.as_mut_ptr().add(first).cast::<[V; VECTORS]>().write_unaligned(sums);
            }
        }
    }
}
