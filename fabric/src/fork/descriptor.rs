//! Close-on-fork descriptors, for which Linux has no flag.

use std::{
    mem::ManuallyDrop,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    sync::{Mutex, MutexGuard},
};

use super::{Process, postponed};
use crate::tickets::lock;

static DESCRIPTORS: Mutex<Descriptors> = Mutex::new(Descriptors(Vec::new()));

/// For each descriptor's number, whether it is close-on-fork.
pub(super) struct Descriptors(Vec<bool>);

pub(super) fn all() -> MutexGuard<'static, Descriptors> {
    lock(&DESCRIPTORS)
}

impl Descriptors {
    fn flag(&mut self, number: RawFd) -> &mut bool {
        let index = number as usize;
        self.0.resize(self.0.len().max(index + 1), false);
        &mut self.0[index]
    }

    /// In a child: puts a socket that is connected to nothing in the place of each. A number that
    /// was merely closed would be reused, under the inherited object that still owns it.
    pub(super) fn replace_all(&mut self) {
        let numbers = || (0..).zip(&self.0).filter(|it| *it.1).map(|it| it.0);
        let Some(first) = numbers().next() else { return };
        // SAFETY: the numbers are open, and each is open again before any other code runs.
        unsafe {
            // This leaves room for the socket in a process that is at its limit of open files.
            libc::close(first);
            let stand_in = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
            for number in numbers() {
                libc::dup2(stand_in, number);
                libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            if stand_in != first {
                libc::close(stand_in);
            }
        }
        // The child may close them all by number, and what it then opens is its own.
        self.0.fill(false);
    }
}

/// A file or socket that the child of a fork does not keep open. There, all I/O on it fails.
#[derive(Debug)]
pub struct CloseOnFork<T: AsFd> {
    file: ManuallyDrop<T>,
    process: Process,
}

impl<T: AsFd> CloseOnFork<T> {
    /// Opens one, with no fork between the opening and the marking. `open` must not block.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        postponed(|| open().map(Self::new))
    }

    /// Takes one that was opened in the same [`postponed`] section.
    pub fn new(file: T) -> Self {
        *all().flag(file.as_fd().as_raw_fd()) = true;
        Self { file: ManuallyDrop::new(file), process: Process::current() }
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.file
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        postponed(|| {
            if self.process.is_current() {
                *all().flag(self.as_fd().as_raw_fd()) = false;
            }
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        });
    }
}
