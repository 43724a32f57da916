//! Copies to and from memory that a peer may change meanwhile, keeping each aligned word whole.
//!
//! `memcpy` will not do: it may move single bytes, and the compiler takes its memory to be still.

#[cfg(not(target_arch = "x86_64"))]
use std::sync::atomic::{AtomicU64, Ordering};

/// Copies whole words out of shared memory.
///
/// # Safety
/// Both ranges must be valid and apart, and `shared` a multiple of 8.
#[inline(always)]
pub(super) unsafe fn load(shared: *mut u8, own: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise.
    unsafe {
        x86::copy(shared, own.as_mut_ptr(), own.len());
    }
    #[cfg(not(target_arch = "x86_64"))]
    for (index, word) in own.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        let shared = unsafe { AtomicU64::from_ptr(shared.cast::<u64>().add(index)) };
        *word = shared.load(Ordering::Relaxed).to_ne_bytes();
    }
}

/// Copies whole words into shared memory.
///
/// # Safety
/// As for [`load`].
#[inline(always)]
pub(super) unsafe fn store(shared: *mut u8, own: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise.
    unsafe {
        x86::copy(own.as_ptr(), shared, own.len());
    }
    #[cfg(not(target_arch = "x86_64"))]
    for (index, word) in own.as_chunks::<8>().0.iter().enumerate() {
        // SAFETY: the caller's promise.
        let shared = unsafe { AtomicU64::from_ptr(shared.cast::<u64>().add(index)) };
        shared.store(u64::from_ne_bytes(*word), Ordering::Relaxed);
    }
}

/// Like [`store`], for bytes that will not be read soon. It does not fetch the lines that it fills.
///
/// # Safety
/// As for [`load`].
pub(super) unsafe fn stream(shared: *mut u8, own: &[u8]) {
    #[allow(unused_mut)]
    let mut done = 0;
    #[cfg(target_arch = "x86_64")]
    if own.len() >= 4096 && is_x86_feature_detected!("avx") {
        let head = shared.addr().wrapping_neg() % 64;
        let lines = (own.len() - head) / 64;
        // SAFETY: the CPU has AVX, and both parts lie within the caller's ranges.
        unsafe {
            store(shared, &own[..head]);
            x86::stream_lines(own[head..].as_ptr(), shared.add(head), lines);
        }
        x86::end_streams();
        done += head + 64 * lines;
    }
    // SAFETY: the rest of the caller's ranges.
    unsafe { store(shared.add(done), &own[done..]) };
}

/// Fills a long buffer that will not be read soon, without fetching its lines. `fill` is given the offset
/// of each part in turn, and room for it that stays in the CPU's nearest cache.
#[cfg(target_os = "linux")]
pub(super) fn fill_past_cache<E>(
    out: &mut [u8],
    mut fill: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    #[cfg(target_arch = "x86_64")]
    if out.len() >= 4096 && is_x86_feature_detected!("avx") {
        // With a longer stage, the loads of one part no longer overlap the stores of the last.
        let mut stage = [0; 2048];
        let (head, rest) = out.split_at_mut(out.as_ptr().addr().wrapping_neg() % 64);
        let (lines, tail) = rest.split_at_mut(rest.len() / 64 * 64);
        fill(0, head)?;
        let filled = lines.chunks_mut(stage.len()).try_fold(head.len(), |at, part| {
            fill(at, &mut stage[..part.len()])?;
            // SAFETY: the CPU has AVX, `part` is whole lines, and the stage is no shorter.
            unsafe { x86::stream_lines(stage.as_ptr(), part.as_mut_ptr(), part.len() / 64) };
            Ok(at + part.len())
        });
        x86::end_streams();
        return fill(filled?, tail);
    }
    fill(0, out)
}

/// Starts to fetch the cache line at any address, valid or not.
#[inline(always)]
pub(super) fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!(
            "prfm pldl1keep, [{}]", in(reg) _line, options(nostack, readonly, preserves_flags)
        );
    }
}

/// A vector move splits only at multiples of 8 bytes, so it does what a relaxed atomic access to
/// each of its words would. The last move of a copy may overlap the one before.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;

    /// From here on, wider vectors repay a call.
    const LONG_BYTES: usize = 512;

    /// Loads a register from each offset, then stores them all.
    macro_rules! moves {
        ($op:literal, $class:ident, $from:expr, $to:expr, $($name:ident = $offset:literal),+) => {
            asm!(
                $(concat!($op, " {", stringify!($name), "}, [{from} + ", $offset, "]"),)+
                $(concat!($op, " [{to} + ", $offset, "], {", stringify!($name), "}"),)+
                from = in(reg) $from,
                to = in(reg) $to,
                $($name = out($class) _,)+
                options(nostack, preserves_flags),
            )
        };
    }

    /// Covers `bytes`, which is at least `STEP`, with steps of that size.
    #[inline(always)]
    fn cover<const STEP: usize>(bytes: usize, step: impl Fn(usize)) {
        let mut at = 0;
        while at + STEP < bytes {
            step(at);
            at += STEP;
        }
        step(bytes - STEP);
    }

    #[inline(always)]
    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
        if bytes >= 64 {
            if bytes >= LONG_BYTES && is_x86_feature_detected!("avx") {
                // SAFETY: the CPU has AVX, and the caller vouches for the ranges.
                return unsafe { copy_long(from, to, bytes) };
            }
            // SAFETY: each step lies within the caller's ranges.
            cover::<64>(bytes, |at| unsafe {
                moves!("movups", xmm_reg, from.add(at), to.add(at), a = 0, b = 16, c = 32, d = 48);
            });
        } else if bytes >= 16 {
            // SAFETY: as above.
            cover::<16>(bytes, |at| unsafe {
                moves!("movups", xmm_reg, from.add(at), to.add(at), a = 0);
            });
        } else if bytes >= 8 {
            // SAFETY: as above.
            unsafe { moves!("mov", reg, from, to, a = 0) };
        }
    }

    /// `to` must start a cache line.
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn stream_lines(from: *const u8, to: *mut u8, lines: usize) {
        for at in (0..lines).map(|line| 64 * line) {
            // SAFETY: each line lies within the caller's ranges.
            unsafe {
                asm!(
                    "vmovups {a}, [{from}]", "vmovups {b}, [{from} + 32]",
                    "vmovntps [{to}], {a}", "vmovntps [{to} + 32], {b}",
                    from = in(reg) from.add(at), to = in(reg) to.add(at),
                    a = out(ymm_reg) _, b = out(ymm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
        }
        std::arch::x86_64::_mm256_zeroupper();
    }

    /// The stores of [`stream_lines`] are in no order with later ones until this.
    pub(super) fn end_streams() {
        // SAFETY: it touches no memory.
        unsafe { asm!("sfence", options(nostack, preserves_flags)) };
    }

    #[target_feature(enable = "avx")]
    unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: each step lies within the caller's ranges.
        let step = |at: usize| unsafe {
            moves!("vmovups", ymm_reg, from.add(at), to.add(at), a = 0, b = 32, c = 64, d = 96);
        };
        // A store that straddles cache lines costs two. Stay on the words of both sides.
        let skew = to.addr().wrapping_neg() % 64 / 8 * 8;
        step(0);
        cover::<128>(bytes - skew, |at| step(skew + at));
        // Otherwise the SSE code that follows would run slowly.
        std::arch::x86_64::_mm256_zeroupper();
    }
}
