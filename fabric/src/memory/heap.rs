//! Advice to the kernel about the process's heap.

use std::sync::atomic::AtomicU64;

/// Gives the kernel back what the process has freed, where its allocator would keep that for ever.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it has no preconditions, and takes the allocator's locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Gives the kernel back the whole pages of a table, whose words then read as zero.
pub fn release_heap(_table: &[AtomicU64]) {
    #[cfg(target_os = "linux")]
    // SAFETY: to the table's users this is a store of zero to each word, which a shared reference to
    // atomics allows.
    unsafe {
        advise(_table, libc::MADV_DONTNEED);
    }
}

/// Has a table put on huge pages as it is touched, where the kernel allows that.
pub fn prefer_huge_pages(_table: &[AtomicU64]) {
    #[cfg(target_os = "linux")]
    // SAFETY: it changes no word.
    unsafe {
        advise(_table, libc::MADV_HUGEPAGE);
    }
}

/// # Safety
/// The advice must be sound for the whole pages of the table.
#[cfg(target_os = "linux")]
unsafe fn advise(table: &[AtomicU64], advice: libc::c_int) {
    // SAFETY: it has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let start = table.as_ptr().cast::<u8>();
    let skipped = start.addr().next_multiple_of(page) - start.addr();
    let bytes = size_of_val(table).saturating_sub(skipped) / page * page;
    // SAFETY: the pages lie within the table, and the caller vouches for the advice.
    unsafe { libc::madvise(start.wrapping_add(skipped).cast_mut().cast(), bytes, advice) };
}
