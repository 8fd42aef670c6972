//! The tile kernel for Intel's AMX: 32 by 32 results in four tile registers.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::cell::Cell;

use super::math::to_bf16;
use super::pack::{PANEL, Pair};
use super::tile::{Operands, Tile};

/// A tile register is this many rows of this many 32-bit words.
const SIDE: usize = 16;

/// Whether the CPU has AMX, Linux lets this process use it, and the kernel gets a known product right.
pub fn usable<const INT8: bool>() -> bool {
    const TILES: u32 = 1 << 24;
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    let needed = TILES | if INT8 { 1 << 25 } else { 1 << 22 };
    __cpuid_count(7, 0).edx & needed == needed
        // SAFETY: this request takes two integers and touches no memory of ours.
        && unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0
        // SAFETY: the CPU has AMX and the permission was granted, just above.
        && gets_a_known_product_right(INT8, |operands, out| unsafe { multiply::<INT8>(operands, out) })
}

/// # Safety
/// The CPU has AMX with int8 or with bf16, as `INT8` says, and the process has permission to use it.
pub unsafe fn multiply<const INT8: bool>(operands: Operands, out: &mut Tile) {
    thread_local!(static CONFIGURED: Cell<bool> = const { Cell::new(false) });
    if !CONFIGURED.replace(true) {
        // Palette 1, with all eight registers at 16 rows of 64 bytes. Linux keeps this with the thread.
        let mut config = [0u8; 64];
        config[0] = 1;
        for register in 0..8 {
            config[16 + 2 * register] = 4 * SIDE as u8;
            config[48 + register] = SIDE as u8;
        }
        // SAFETY: the caller vouches for AMX, and the instruction reads the 64 bytes of a valid configuration.
        unsafe { asm!("ldtilecfg [{}]", in(reg) config.as_ptr(), options(nostack, readonly)) };
    }
    run(&mut Hardware::<INT8>, operands, out);
}

/// The four instructions that the kernel uses, so that tests can run it on a model of them. Strides are in words.
trait Unit {
    fn zero<const T: usize>(&mut self);
    fn load<const T: usize>(&mut self, from: &[u32], stride: usize);
    fn dot<const SUM: usize, const A: usize, const B: usize>(&mut self);
    fn store<const T: usize>(&mut self, to: &mut [f32], stride: usize);
}

#[inline(always)]
fn run(unit: &mut impl Unit, operands: Operands, out: &mut Tile) {
    let Operands { left, stride, right, .. } = operands;
    unit.zero::<0>();
    unit.zero::<1>();
    unit.zero::<2>();
    unit.zero::<3>();
    for (step, pairs) in right.chunks_exact(SIDE).enumerate() {
        let (depth, columns) = (step * SIDE, bytemuck::cast_slice(pairs));
        unit.load::<4>(&left[depth..], stride);
        unit.load::<6>(columns, PANEL);
        unit.dot::<0, 4, 6>();
        unit.load::<7>(&columns[SIDE..], PANEL);
        unit.dot::<1, 4, 7>();
        unit.load::<5>(&left[SIDE * stride + depth..], stride);
        unit.dot::<2, 5, 6>();
        unit.dot::<3, 5, 7>();
        (depth..depth + SIDE).step_by(2).for_each(|pair| operands.prefetch(pair));
    }
    let out = out.0.as_flattened_mut();
    unit.store::<0>(out, PANEL);
    unit.store::<1>(&mut out[SIDE..], PANEL);
    unit.store::<2>(&mut out[SIDE * PANEL..], PANEL);
    unit.store::<3>(&mut out[SIDE * PANEL + SIDE..], PANEL);
}

/// Used only by [`multiply`], on a thread whose tiles are configured. The compiler never uses tile registers itself.
struct Hardware<const INT8: bool>;

impl<const INT8: bool> Unit for Hardware<INT8> {
    #[inline(always)]
    fn zero<const T: usize>(&mut self) {
        // SAFETY: the tiles are configured, and no memory is touched.
        unsafe { asm!("tilezero tmm{}", const T, options(nostack, nomem)) };
    }

    #[inline(always)]
    fn load<const T: usize>(&mut self, from: &[u32], stride: usize) {
        assert!(from.len() >= (SIDE - 1) * stride + SIDE);
        // SAFETY: the tiles are configured, and the assertion covers the 16 rows that are read.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {} * 4]", const T, in(reg) from.as_ptr(), in(reg) stride, options(nostack, readonly));
        }
    }

    #[inline(always)]
    fn dot<const SUM: usize, const A: usize, const B: usize>(&mut self) {
        // SAFETY: the tiles are configured with matching shapes, and no memory is touched.
        unsafe {
            if INT8 {
                asm!("tdpbsud tmm{}, tmm{}, tmm{}", const SUM, const A, const B, options(nostack, nomem));
            } else {
                asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUM, const A, const B, options(nostack, nomem));
            }
        }
    }

    #[inline(always)]
    fn store<const T: usize>(&mut self, to: &mut [f32], stride: usize) {
        assert!(to.len() >= (SIDE - 1) * stride + SIDE);
        // SAFETY: the tiles are configured, and the assertion covers the 16 rows that are written.
        unsafe {
            asm!("tilestored [{} + {} * 4], tmm{}", in(reg) to.as_mut_ptr(), in(reg) stride, const T, options(nostack));
        }
    }
}

/// Multiplies whole numbers that both types hold exactly: signed ones by unsigned ones.
fn gets_a_known_product_right(int8: bool, multiply: impl FnOnce(Operands, &mut Tile)) -> bool {
    const WORDS: usize = 2 * SIDE;
    let in_a_word = if int8 { 4 } else { 2 };
    let a = |row: usize, depth: usize| ((row * 5 + depth * 3) % 37) as i32 - 20;
    let b = |column: usize, depth: usize| ((depth * 7 + column) % 241) as i32;
    let word = |of: &dyn Fn(usize, usize) -> i32, line: usize, index: usize| -> u32 {
        let bits = |x: i32| if int8 { u32::from(x as u8) } else { to_bf16(x as f32).into() };
        (0..in_a_word).map(|place| bits(of(line, index * in_a_word + place)) << (place * 32 / in_a_word)).sum()
    };
    let left: Vec<u32> = (0..PANEL * WORDS).map(|index| word(&a, index / WORDS, index % WORDS)).collect();
    let right: Vec<Pair> = (0..WORDS).map(|index| Pair(std::array::from_fn(|j| word(&b, j, index)))).collect();
    let mut out = Tile([[f32::NAN; PANEL]; PANEL]);
    multiply(Operands { left: &left, stride: WORDS, right: &right, ahead: std::ptr::null(), ahead_step: 0 }, &mut out);
    let expected = |row, column| (0..WORDS * in_a_word).map(|depth| a(row, depth) * b(column, depth)).sum::<i32>();
    let found = |sum: f32| if int8 { sum.to_bits() as i32 as f32 } else { sum };
    (0..PANEL).all(|row| (0..PANEL).all(|column| found(out.0[row][column]) == expected(row, column) as f32))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The instructions as Intel's manual defines them, for bf16 or for int8.
    struct Model([[[u32; SIDE]; SIDE]; 8], bool);

    impl Unit for Model {
        fn zero<const T: usize>(&mut self) {
            self.0[T] = [[0; SIDE]; SIDE];
        }

        fn load<const T: usize>(&mut self, from: &[u32], stride: usize) {
            self.0[T] = std::array::from_fn(|row| from[row * stride..][..SIDE].try_into().unwrap());
        }

        fn dot<const SUM: usize, const A: usize, const B: usize>(&mut self) {
            let halves = |word: u32| [f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000)];
            for (m, k, n) in (0..SIDE * SIDE * SIDE).map(|i| (i / SIDE / SIDE, i / SIDE % SIDE, i % SIDE)) {
                let (a, b, sum) = (self.0[A][m][k], self.0[B][k][n], &mut self.0[SUM][m][n]);
                *sum = if self.1 {
                    let bytes = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
                    sum.wrapping_add_signed(bytes.map(|(a, b)| i32::from(a as i8) * i32::from(b)).sum())
                } else {
                    let (a, b) = (halves(a), halves(b));
                    (f32::from_bits(*sum) + a[0] * b[0] + a[1] * b[1]).to_bits()
                };
            }
        }

        fn store<const T: usize>(&mut self, to: &mut [f32], stride: usize) {
            for row in 0..SIDE {
                to[row * stride..][..SIDE].copy_from_slice(&self.0[T][row].map(f32::from_bits));
            }
        }
    }

    #[test]
    fn the_kernel_is_right_on_a_model_of_the_instructions() {
        for int8 in [false, true] {
            let mut model = Model([[[u32::MAX; SIDE]; SIDE]; 8], int8);
            assert!(gets_a_known_product_right(int8, |operands, out| run(&mut model, operands, out)));
            assert!(!gets_a_known_product_right(int8, |_, out| out.0 = [[0.0; PANEL]; PANEL]));
        }
    }
}
