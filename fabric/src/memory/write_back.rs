//! Writes cache lines back to memory, which on persistent memory makes them outlast a power cut.

/// Whether this CPU has the means.
pub(super) const IS_POSSIBLE: bool = cfg!(target_arch = "x86_64");

/// Starts to write back each line of a range. [`wait`] ends that.
///
/// # Safety
/// The range must be mapped.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn start(first: *const u8, bytes: usize) {
    use std::{
        arch::{asm, x86_64::__cpuid_count},
        sync::atomic::{AtomicU32, Ordering::Relaxed},
    };
    // No once-cell, which the child of a fork could inherit half-made and wait on. Zero is unknown.
    static FEATURES: AtomicU32 = AtomicU32::new(0);
    if FEATURES.load(Relaxed) == 0 {
        #[allow(unused_unsafe, reason = "it is safe in later versions of Rust")]
        // SAFETY: every x86-64 CPU has this instruction.
        FEATURES.store(unsafe { __cpuid_count(7, 0) }.ebx | 1, Relaxed);
    }
    let [has_clflushopt, has_clwb] = [23, 24].map(|bit| FEATURES.load(Relaxed) >> bit & 1 == 1);
    for line in (first.addr() & !63..first.addr() + bytes).step_by(64) {
        let line = first.with_addr(line);
        // SAFETY: the line is mapped, the CPU has the instruction, and it changes no byte.
        unsafe {
            match (has_clwb, has_clflushopt) {
                (true, _) => asm!("clwb [{}]", in(reg) line, options(nostack, preserves_flags)),
                (_, true) => {
                    asm!("clflushopt [{}]", in(reg) line, options(nostack, preserves_flags))
                }
                _ => asm!("clflush [{}]", in(reg) line, options(nostack, preserves_flags)),
            }
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) unsafe fn start(_: *const u8, _: usize) {}

/// Orders earlier loads and write-backs before all that follows.
pub(super) fn wait() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has this instruction.
    unsafe {
        std::arch::x86_64::_mm_mfence();
    }
}
