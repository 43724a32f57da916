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
    {
        // SAFETY: it has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = _table.as_ptr().cast::<u8>();
        let skipped = start.addr().next_multiple_of(page) - start.addr();
        let bytes = size_of_val(_table).saturating_sub(skipped) / page * page;
        let first = start.wrapping_add(skipped).cast_mut().cast();
        // SAFETY: the pages lie within the table, and to its users this is a store of zero to each
        // word, which a shared reference to atomics allows.
        unsafe { libc::madvise(first, bytes, libc::MADV_DONTNEED) };
    }
}

/// Moves a table that is in use to huge pages, as far as the kernel has them, and says how many bytes
/// now are. That takes about a millisecond a page, and all of the table becomes resident.
pub fn gather_heap<T>(_table: &[T]) -> usize {
    #[cfg(target_os = "linux")]
    {
        const PAGE: usize = super::linux::HUGE_PAGE_BYTES as usize;
        let start = _table.as_ptr().cast::<u8>();
        let skipped = start.addr().next_multiple_of(PAGE) - start.addr();
        let pages = 0..size_of_val(_table).saturating_sub(skipped) / PAGE;
        pages
            .filter(|page| super::linux::collapse(start.wrapping_add(skipped + page * PAGE)))
            .count()
            * PAGE
    }
    #[cfg(not(target_os = "linux"))]
    0
}
