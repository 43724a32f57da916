//! The allocator's spare memory.

/// Gives the kernel back what the process has freed, where its allocator would keep that for ever.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it has no preconditions, and takes the allocator's locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
