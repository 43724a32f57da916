//! A completion channel: a file that becomes readable when an armed queue gets a completion.

use std::{
    os::fd::{AsFd, BorrowedFd},
    ptr,
    sync::Arc,
};

use rdma_sys::ibv_comp_channel;

use super::{Context, Error, Handle, destroyed, inheritance::Files};
use crate::fork;

/// A completion channel that never blocks.
#[derive(Debug)]
pub struct Channel {
    pub(super) handle: Handle<ibv_comp_channel>,
    pub(super) context: Arc<Context>,
    files: Files,
}

impl Channel {
    pub fn new(context: Arc<Context>) -> Result<Self, Error> {
        let channel = fork::postponed(|| {
            // SAFETY: the context is open.
            let channel =
                unsafe { (context.library.ibv_create_comp_channel)(context.handle.raw()) };
            let handle = Handle::new("ibv_create_comp_channel", channel)?;
            // SAFETY: the channel lives, and its file is open until it is destroyed.
            let files = unsafe { Files::new(&[(*channel).fd]) };
            Ok::<_, Error>(Self { handle, context, files })
        })?;
        rustix::io::ioctl_fionbio(&channel, true)
            .map_err(|cause| Error::Verb { call: "ioctl(FIONBIO)", cause: cause.into() })?;
        Ok(channel)
    }

    /// Takes an event, if there is one.
    pub fn take_event(&self) {
        let library = self.context.library;
        let (mut queue, mut tag) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel lives, and the call only writes the two results.
        if unsafe { (library.ibv_get_cq_event)(self.handle.raw(), &mut queue, &mut tag) } == 0 {
            // SAFETY: a queue cannot be destroyed until its events are acknowledged.
            unsafe { (library.ibv_ack_cq_events)(queue, 1) };
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the file is open for as long as the channel lives.
        unsafe { BorrowedFd::borrow_raw((*self.handle.raw()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queue owns it, and has been destroyed.
        let destroy =
            || unsafe { (self.context.library.ibv_destroy_comp_channel)(self.handle.raw()) };
        self.files.close_with(|| destroyed("ibv_destroy_comp_channel", destroy()));
    }
}
