//! Has the kernel copy between a socket and the region, to which no Rust slice may point.

use std::{
    collections::VecDeque,
    io, mem,
    os::fd::{AsFd, AsRawFd},
};

use layouts::{Address, control::WireVersion};

use super::lane::SLICES;
use crate::{
    Region,
    control::{NO_SIGNAL, Stream, closed, nothing_yet},
};

type Extents = VecDeque<(Address, u32)>;

/// Shorter extents are copied, many with one system call.
#[cfg(target_os = "linux")]
const LEAST_LENT_BYTES: u32 = 32 << 10;

/// `sendfile` has no flag against SIGPIPE, so a thread that calls it must block that.
#[cfg(target_os = "linux")]
pub(super) fn block_sigpipe() {
    // SAFETY: a set of signals is only integers, and the mask is this thread's own.
    unsafe {
        let mut set: libc::sigset_t = mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}

/// The first extents, as far as they lie in the region.
fn vectors(region: &Region, extents: &Extents) -> Vec<libc::iovec> {
    let inside = extents.iter().take(SLICES).take_while(|it| region.holds(it.0, it.1.into()));
    let vector = |&(address, bytes): &(Address, u32)| libc::iovec {
        iov_base: region.as_ptr().wrapping_add(address.0 as usize).cast(),
        iov_len: bytes as usize,
    };
    inside.map(vector).collect()
}

fn outcome(returned: isize) -> io::Result<usize> {
    usize::try_from(returned).or_else(|_| nothing_yet(io::Error::last_os_error()))
}

impl Stream {
    /// Whether a `tcp` lane on it has streams. In TLS their data would have to be copied anyway.
    pub(super) fn carries_streams(&self) -> bool {
        self.version() >= WireVersion::V2 && !self.is_encrypted()
    }

    /// Like [`Self::send`].
    pub(super) fn send_from(&self, region: &Region, extents: &Extents) -> io::Result<usize> {
        let mut vectors = vectors(region, extents);
        // SAFETY: a message holds only integers and pointers, and the kernel only reads mapped bytes.
        outcome(unsafe {
            let mut message: libc::msghdr = mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len() as _);
            libc::sendmsg(self.as_fd().as_raw_fd(), &message, NO_SIGNAL.bits() as _)
        })
    }

    /// Likewise, but the socket takes the region's own pages, and so nothing is copied. None if the first
    /// extent is short, or the region's file does not allow it.
    ///
    /// The pages are read after this has returned, and may have been reused by then. A card's long READ has the
    /// same hazard, and the client meets both with its checksums.
    #[cfg(target_os = "linux")]
    pub(super) fn lend_from(
        &self,
        region: &Region,
        extents: &Extents,
    ) -> Option<io::Result<usize>> {
        let &(Address(mut offset), bytes) =
            extents.front().filter(|it| it.1 >= LEAST_LENT_BYTES)?;
        match rustix::fs::sendfile(self, region.file()?, Some(&mut offset), bytes as usize) {
            Ok(0) | Err(rustix::io::Errno::INVAL | rustix::io::Errno::NOSYS) => None,
            sent => Some(sent.or_else(|it| nothing_yet(it.into()))),
        }
    }

    /// Like [`Self::receive`]. A word may be stored in parts, so nobody may rely on these bytes yet.
    pub(super) fn receive_into(&self, region: &Region, extents: &Extents) -> io::Result<usize> {
        let vectors = vectors(region, extents);
        // SAFETY: the bytes are mapped, and no slice points to them.
        match unsafe { libc::readv(self.as_fd().as_raw_fd(), vectors.as_ptr(), vectors.len() as _) }
        {
            0 => Err(closed()),
            returned => outcome(returned),
        }
    }
}
