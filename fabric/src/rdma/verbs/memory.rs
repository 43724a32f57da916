//! Memory that is pinned and known to the card.

use std::{
    io,
    ptr::NonNull,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use rdma_sys::{ibv_access_flags, ibv_mr};
use rustix::{
    mm::{Advice, madvise},
    param::page_size,
};

use super::{Domain, Error, Handle, blame_memlock, destroyed};
use crate::fork;

/// What a peer may do. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    Read,
    Write,
    Swap,
}

impl Rights {
    /// Relaxed ordering stays off, since a WRITE must land before a later CAS.
    pub(super) fn flags(self) -> u32 {
        let all = [
            ibv_access_flags::IBV_ACCESS_REMOTE_READ,
            ibv_access_flags::IBV_ACCESS_REMOTE_WRITE,
            ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC,
        ];
        all[..=self as usize].iter().map(|it| it.0).sum()
    }
}

const LOCAL_ACCESS: u32 = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
/// Lets the card's writes to memory pass each other, which some CPUs need for full speed. A
/// completion still comes after its data. A driver that lacks it ignores it.
const RELAXED_ORDERING: u32 = 1 << 20;

/// A registered range of memory.
#[derive(Debug)]
pub struct Registration {
    handle: Handle<ibv_mr>,
    domain: Arc<Domain>,
}

impl Registration {
    /// Registers a buffer for this process's own requests. The card touches it only for those, so
    /// the registration may outlive the buffer. On iWARP the node could write to it unasked, and is
    /// trusted not to.
    pub fn local(domain: &Arc<Domain>, buffer: NonNull<[u8]>) -> Result<Self, Error> {
        // iWARP answers a READ with a WRITE.
        let answers =
            if domain.context.is_iwarp() { ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0 } else { 0 };
        let (start, access) = (buffer.as_ptr().cast(), LOCAL_ACCESS | RELAXED_ORDERING | answers);
        // Briefly, since a large buffer takes seconds, and a waiting fork holds up the control threads.
        fork::postponed_briefly(|| {
            // SAFETY: only a READ tells a peer its key, and posting a request is itself unsafe.
            let registered = unsafe { Self::new(domain, start, buffer.len(), access) };
            registered.inspect(|_| show_edges_to_children(start, buffer.len()))
        })
    }

    /// The same for a buffer that may be freed first. The heap can then give any of its pages to
    /// another owner, so a forked child must see them all.
    pub fn on_heap(domain: &Arc<Domain>, buffer: NonNull<[u8]>) -> Result<Self, Error> {
        let show = |_: &Self| show_to_children(buffer.as_ptr().cast(), buffer.len());
        fork::postponed(|| Self::local(domain, buffer).inspect(show))
    }

    /// Lets peers reach a range.
    ///
    /// # Safety
    /// Until this is dropped, the range must stay mapped, and no Rust reference may point into it.
    pub unsafe fn remote(
        domain: &Arc<Domain>,
        start: *mut u8,
        bytes: usize,
        rights: Rights,
    ) -> Result<Self, Error> {
        let local = if rights == Rights::Read { 0 } else { LOCAL_ACCESS };
        // SAFETY: the caller's promise.
        unsafe { Self::new(domain, start, bytes, local | rights.flags()) }
    }

    unsafe fn new(
        domain: &Arc<Domain>,
        start: *mut u8,
        bytes: usize,
        access: u32,
    ) -> Result<Self, Error> {
        let (register, address) = (domain.context.library.ibv_reg_mr_iova2, start.addr() as u64);
        // SAFETY: the domain lives, and the caller answers for the range.
        let region = unsafe { register(domain.handle.raw(), start.cast(), bytes, address, access) };
        let Some(region) = NonNull::new(region) else {
            let (cause, bytes) = (io::Error::last_os_error(), bytes as u64);
            return Err(blame_memlock(Error::CannotRegister { bytes, cause }, Some(bytes)));
        };
        Ok(Self { handle: Handle(region), domain: domain.clone() })
    }

    /// Whether the queue pairs of this domain may use it.
    pub fn is_in(&self, domain: &Arc<Domain>) -> bool {
        Arc::ptr_eq(&self.domain, domain)
    }

    /// Names it in this process's requests.
    pub fn local_key(&self) -> u32 {
        // SAFETY: the registration lives.
        unsafe { (*self.handle.raw()).lkey }
    }

    /// Names it in peers' requests.
    pub fn remote_key(&self) -> u32 {
        // SAFETY: the registration lives.
        unsafe { (*self.handle.raw()).rkey }
    }
}

/// Once any library has called `ibv_fork_init`, registering hides whole pages from a forked child,
/// which then crashes on whatever else the heap has put in a buffer's first or last page.
fn show_edges_to_children(start: *mut u8, bytes: usize) {
    for edge in [start, start.wrapping_add(bytes)] {
        if !edge.addr().is_multiple_of(page_size()) {
            show_to_children(edge, 1);
        }
    }
}

fn show_to_children(start: *mut u8, bytes: usize) {
    let offset = start.addr() % page_size();
    // SAFETY: the advice changes nothing in this process.
    _ = unsafe { madvise(start.wrapping_sub(offset).cast(), offset + bytes, Advice::LinuxDoFork) };
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the registration lives, and is not used again.
        let code = unsafe { (self.domain.context.library.ibv_dereg_mr)(self.handle.raw()) };
        self.domain.has_stray_key.fetch_or(!destroyed("ibv_dereg_mr", code), SeqCst);
    }
}
