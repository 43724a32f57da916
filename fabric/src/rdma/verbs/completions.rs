//! A completion queue, to poll or to sleep on.

use std::{
    ffi::CStr,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    ptr,
    sync::Arc,
};

use rdma_sys::{ibv_cq, ibv_wc, ibv_wc_status};

use super::{Context, Error, Handle, blame_memlock, channel::Channel, check, destroyed};

/// What polling found.
#[derive(Debug)]
pub enum Completion {
    /// Nothing yet.
    None,
    /// A signalled request is done, and so are all before it.
    Success,
    /// A request failed for this reason, and its queue pair is finished.
    Failure(Box<str>),
    /// Likewise, but it was the peer that refused the request with this id. All before it are done,
    /// and none after it has run.
    Refusal(u64, Box<str>),
}

/// A completion queue with a channel of its own.
#[derive(Debug)]
pub struct CompletionQueue {
    pub(super) handle: Handle<ibv_cq>,
    channel: Channel,
}

impl CompletionQueue {
    /// Makes a queue. One that overruns is lost, and a failure completes every request, signalled
    /// or not, so it needs an entry for each that can be in flight.
    pub fn new(context: &Arc<Context>, entries: u32) -> Result<Arc<Self>, Error> {
        let channel = Channel::new(context.clone())?;
        let (create, device) = (context.library.ibv_create_cq, context.handle.raw());
        // SAFETY: the context is open.
        let vectors = unsafe { (*device).num_comp_vectors }.max(1);
        // Files have different numbers, which spreads the lanes' interrupts over the vectors.
        let vector = channel.as_fd().as_raw_fd() % vectors;
        // SAFETY: the context and the channel live.
        let queue = unsafe {
            create(device, entries as i32, ptr::null_mut(), channel.handle.raw(), vector)
        };
        let handle = Handle::new("ibv_create_cq", queue).map_err(|it| blame_memlock(it, None))?;
        Ok(Arc::new(Self { handle, channel }))
    }

    /// Takes the next completion.
    #[inline]
    pub fn poll(&self) -> Completion {
        let mut entry = MaybeUninit::<ibv_wc>::uninit();
        // SAFETY: the queue lives, and there is room for one entry.
        match unsafe { rdma_sys::ibv_poll_cq(self.handle.raw(), 1, entry.as_mut_ptr()) } {
            0 => Completion::None,
            // SAFETY: every entry has a status, even where its other fields are not set.
            1 => match unsafe { (*entry.as_ptr()).status } {
                ibv_wc_status::IBV_WC_SUCCESS => Completion::Success,
                // SAFETY: an entry that has failed has its id and the vendor's code too.
                status => unsafe {
                    self.failure(status, (*entry.as_ptr()).wr_id, (*entry.as_ptr()).vendor_err)
                },
            },
            _ => self.failure(ibv_wc_status::IBV_WC_FATAL_ERR, 0, 0),
        }
    }

    #[cold]
    fn failure(&self, status: ibv_wc_status::Type, id: u64, vendor_error: u32) -> Completion {
        // SAFETY: it returns a constant string for any number.
        let name =
            unsafe { CStr::from_ptr((self.channel.context.library.ibv_wc_status_str)(status)) };
        let why = format!("{} (vendor_err {vendor_error:#x})", name.to_string_lossy()).into();
        match status {
            // Cards differ in which of these they give for a queue pair that lacks the right.
            ibv_wc_status::IBV_WC_REM_ACCESS_ERR | ibv_wc_status::IBV_WC_REM_INV_REQ_ERR => {
                Completion::Refusal(id, why)
            }
            _ => Completion::Failure(why),
        }
    }

    /// Returns a file that the next completion makes readable. One that came before does not, so
    /// poll again before sleeping.
    pub fn arm(&self) -> Result<BorrowedFd<'_>, Error> {
        // SAFETY: the queue lives.
        check("ibv_req_notify_cq", unsafe { rdma_sys::ibv_req_notify_cq(self.handle.raw(), 0) })?;
        Ok(self.channel.as_fd())
    }

    /// Clears what made the file readable.
    pub fn take_event(&self) {
        self.channel.take_event();
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold this, so none is left, and every event taken is acknowledged.
        let code = unsafe { (self.channel.context.library.ibv_destroy_cq)(self.handle.raw()) };
        destroyed("ibv_destroy_cq", code);
    }
}
