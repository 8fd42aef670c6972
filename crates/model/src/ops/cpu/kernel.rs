//! The instruction sets that the CPU ops are compiled for, and which of them this machine has.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Isa {
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    Amx,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

/// A set of CPU kernels. Holding one proves that this machine can run it: only [`Kernel::available`] makes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    isa: Isa,
    /// Whether a backbone's products are in 8-bit integers.
    int8: bool,
}

impl Kernel {
    /// The kernels that this machine can run, fastest first.
    pub fn available() -> Vec<Self> {
        // Each instruction set, whether the machine has it, and whether it has that set's integer product too.
        let mut found = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            #[cfg(target_os = "linux")]
            found.push((Isa::Amx, avx512 && super::amx::usable::<false>(), avx512 && super::amx::usable::<true>()));
            found.push((Isa::Avx512Bf16, avx512 && has!("avx512bf16"), has!("avx512vnni")));
            found.extend([(Isa::Avx512, avx512, has!("avx512vnni")), (Isa::Avx2, avx2, true)]);
        }
        #[cfg(target_arch = "aarch64")]
        found.extend([(Isa::Neon, std::arch::is_aarch64_feature_detected!("neon"), false)]);
        found.retain(|&(_, present, _)| present);
        let integer = found.iter().filter(|&&(.., int8)| int8).map(|&(isa, ..)| Self { isa, int8: true });
        integer.chain(found.iter().map(|&(isa, ..)| Self { isa, int8: false })).collect()
    }

    pub fn name(self) -> &'static str {
        let name = self.traits().0;
        if self.int8 { name } else { name.trim_end_matches("-int8") }
    }

    pub fn quantizes(self) -> bool {
        self.int8
    }

    pub(super) fn isa(self) -> Isa {
        self.isa
    }

    /// The most rows that one tile of a product has.
    pub(super) fn tile_rows(self) -> usize {
        self.traits().1
    }

    /// Whether products take their left operand in bf16 rather than f32.
    pub(super) fn multiplies_bf16(self) -> bool {
        self.traits().2
    }

    fn traits(self) -> (&'static str, usize, bool) {
        match self.isa {
            #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
            Isa::Amx => ("amx-int8", 32, true),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => ("avx512-bf16-int8", 12, true),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => ("avx512-int8", 12, false),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => ("avx2-int8", 6, false),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => ("neon", 6, false),
        }
    }

    /// Runs `work` compiled for this kernel's vectors. It and all that it calls must be `#[inline(always)]`.
    #[inline(always)]
    pub(super) fn vectorized<T>(self, work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `available` saw AVX2 and FMA for every kernel, and the four AVX-512 sets for all but `Avx2`.
        unsafe {
            if self.isa == Isa::Avx2 { with_avx2(work) } else { with_avx512(work) }
        }
        #[cfg(not(target_arch = "x86_64"))]
        work()
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
    work()
}
