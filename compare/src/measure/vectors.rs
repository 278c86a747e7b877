//! Runs a loop with the widest vector instructions that the processor has.
//!
//! The `multiversion` crate leaves AVX-512 out before Ice Lake, where it lowers the clock. That is right inside an
//! engine, but a comparison does little else than these loops, and gains from it there too.

/// What the instructions can do. It is a constant in each copy of the loop.
#[derive(Clone, Copy)]
pub struct Vectors {
    pub are_512_bits_wide: bool,
    /// Without an instruction for it, `mul_add` is a slow function.
    pub fuse_multiply_add: bool,
}

/// `work` and all that it calls must be `#[inline(always)]`, or they are compiled for the oldest processor.
pub fn with_widest<T>(work: impl FnOnce(Vectors) -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;

        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<T>(work: impl FnOnce(Vectors) -> T) -> T {
            work(Vectors { are_512_bits_wide: true, fuse_multiply_add: true })
        }

        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<T>(work: impl FnOnce(Vectors) -> T) -> T {
            work(Vectors { are_512_bits_wide: false, fuse_multiply_add: true })
        }

        if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
            // SAFETY: the processor has these features.
            return unsafe { with_avx512(work) };
        }
        if has!("avx2") && has!("fma") {
            // SAFETY: the processor has these features.
            return unsafe { with_avx2(work) };
        }
    }
    work(Vectors { are_512_bits_wide: false, fuse_multiply_add: cfg!(target_arch = "aarch64") })
}

/// Asks for the memory that lies `distance` bytes after `place`, whether or not it exists.
#[inline(always)]
pub fn prefetch<T>(place: &T, distance: usize) {
    let address = std::ptr::from_ref(place).cast::<i8>().wrapping_add(distance);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
