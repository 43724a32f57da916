//! Memory that is pinned and known to the card.

use std::{io, ptr::NonNull, sync::Arc};

use rdma_sys::{ibv_access_flags, ibv_mr};
use rustix::process::{Resource, getrlimit};

use super::{Domain, Error, Handle, destroyed};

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
        // SAFETY: only a READ tells a peer its key, and posting a request is itself unsafe.
        unsafe { Self::new(domain, buffer.as_ptr().cast(), buffer.len(), LOCAL_ACCESS | answers) }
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
        let register = domain.context.library.ibv_reg_mr;
        // SAFETY: the domain lives, and the caller answers for the range.
        match NonNull::new(unsafe { register(domain.handle.raw(), start.cast(), bytes, access) }) {
            Some(region) => Ok(Self { handle: Handle(region), domain: domain.clone() }),
            None => Err(explain(io::Error::last_os_error(), bytes as u64)),
        }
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

fn explain(cause: io::Error, bytes: u64) -> Error {
    // A limit of zero gives EPERM.
    match (cause.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Error::Memlock { bytes, limit },
        _ => Error::CannotRegister { bytes, cause },
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the registration lives, and is not used again.
        let code = unsafe { (self.domain.context.library.ibv_dereg_mr)(self.handle.raw()) };
        destroyed("ibv_dereg_mr", code);
    }
}
