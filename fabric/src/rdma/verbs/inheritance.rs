//! Keeps a device's files and mappings from the child of a fork.
//!
//! The kernel destroys a context's queue pairs, and unpins its memory, when the last descriptor and
//! the last mapping of its file are gone. A child that kept one would keep a dead node's region
//! open to writes, while the next node serves it.

use std::{
    os::fd::{BorrowedFd, RawFd},
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use rustix::{
    fs::{Mode, OFlags},
    mm::{MapFlags, ProtFlags, mmap_anonymous},
};

use crate::fork::{CloseOnFork, postponed};

/// How many [`Files`] this process has.
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// The descriptors of an object of libibverbs or librdmacm, as close-on-fork.
#[derive(Debug)]
pub(super) struct Files(Vec<CloseOnFork<BorrowedFd<'static>>>);

impl Files {
    /// For the [`postponed`] section that opened them. A negative number stands for none.
    ///
    /// # Safety
    /// They must stay open until [`Self::close_with`].
    pub unsafe fn new(numbers: &[RawFd]) -> Self {
        OPEN.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        let borrow = |&number| CloseOnFork::new(unsafe { BorrowedFd::borrow_raw(number) });
        Self(numbers.iter().filter(|it| **it >= 0).map(borrow).collect())
    }

    /// Has the library close them.
    pub fn close_with<T>(&mut self, close: impl FnOnce() -> T) -> T {
        postponed(|| {
            OPEN.fetch_sub(1, Relaxed);
            self.0.clear();
            close()
        })
    }
}

/// In a child: covers each mapping of a device with inaccessible memory. Only the provider knows
/// where its queues and doorbells are, so they are looked up in /proc, without allocating.
pub fn release_inherited_mappings() {
    if OPEN.swap(0, Relaxed) == 0 {
        return;
    }
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let Ok(maps) = rustix::fs::open(c"/proc/self/maps", flags, Mode::empty()) else { return };
    // A device's line is short, and the rest of a longer one does not matter.
    let (mut chunk, mut line, mut length) = ([0; 4096], [0; 160], 0);
    while let Ok(bytes @ 1..) = rustix::io::retry_on_intr(|| rustix::io::read(&maps, &mut chunk)) {
        for &byte in &chunk[..bytes] {
            if byte != b'\n' {
                line[length] = byte;
                length = (length + 1).min(line.len() - 1);
            } else if let Some((start, end)) = device_range(&line[..std::mem::take(&mut length)]) {
                let (at, flags) =
                    (ptr::without_provenance_mut(start), MapFlags::PRIVATE | MapFlags::FIXED);
                // SAFETY: only inherited verbs objects point there, and a child cannot use those.
                _ = unsafe { mmap_anonymous(at, end - start, ProtFlags::empty(), flags) };
            }
        }
    }
}

fn device_range(line: &[u8]) -> Option<(usize, usize)> {
    let mut fields = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    fields.nth(4).filter(|path| path.starts_with("/dev/infiniband/uverbs"))?;
    usize::from_str_radix(start, 16).ok().zip(usize::from_str_radix(end, 16).ok())
}
