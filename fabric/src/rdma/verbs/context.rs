//! An open device, and what it says of itself.

use std::{
    ffi::{CStr, OsStr},
    io, mem,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use rdma_sys::{
    ibv_async_event, ibv_context, ibv_device, ibv_device_attr, ibv_event_type as event,
    ibv_gid_entry, ibv_port_attr, ibv_transport_type,
};

use super::{Error, Handle, check, destroyed, inheritance::Files, library::Library};

/// The most entries that fit in one request to the kernel, whose lengths have 16 bits.
const MAX_GIDS: usize = u16::MAX as usize / size_of::<ibv_gid_entry>();

/// What an asynchronous event means for FarKV.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A port's state, addresses or partitions may have changed.
    Port,
    /// The device is gone, or must be opened again.
    Fatal,
    /// It concerns one queue, whose own completions report it.
    Other,
}

/// An open device. As a file, it is readable when it has an event.
pub struct Context {
    pub(super) library: &'static Library,
    pub(super) handle: Handle<ibv_context>,
    name: String,
    /// What the device can do.
    pub attributes: ibv_device_attr,
    /// How many queue pairs this process has on it.
    pub(super) queue_pairs: AtomicUsize,
    is_gone: AtomicBool,
    files: Files,
}

impl Context {
    /// Takes a context that has just been opened, in the same postponement of forks.
    pub(super) fn new(
        library: &'static Library,
        handle: Handle<ibv_context>,
        name: String,
    ) -> Result<Arc<Self>, Error> {
        // SAFETY: the context is open, and so are its files until it is closed.
        let files = unsafe { Files::new(&[(*handle.raw()).cmd_fd, (*handle.raw()).async_fd]) };
        // SAFETY: it holds only integers.
        let attributes = unsafe { mem::zeroed() };
        let (queue_pairs, is_gone) = Default::default();
        let mut this = Self { library, handle, name, attributes, queue_pairs, is_gone, files };
        // SAFETY: the context is open.
        let code = unsafe { (library.ibv_query_device)(this.handle.raw(), &mut this.attributes) };
        check("ibv_query_device", code)?;
        rustix::io::ioctl_fionbio(&this, true)
            .map_err(|cause| Error::Verb { call: "ioctl(FIONBIO)", cause: cause.into() })?;
        Ok(Arc::new(this))
    }

    pub(super) fn device(&self) -> *mut ibv_device {
        // SAFETY: the context is open.
        unsafe { (*self.handle.raw()).device }
    }

    /// Its folder, such as `/sys/class/infiniband/mlx5_0`.
    pub fn sysfs(&self) -> &Path {
        // SAFETY: the device outlives its context, and its path ends with a zero.
        let path = unsafe { CStr::from_ptr((*self.device()).ibdev_path.as_ptr()) };
        OsStr::from_bytes(path.to_bytes()).as_ref()
    }

    /// The most queue pairs that it allows, if each has a completion queue.
    pub fn max_queue_pairs(&self) -> usize {
        self.attributes.max_qp.min(self.attributes.max_cq).max(0) as usize
    }

    /// Whether the device has been removed. Its driver may be waiting for this to be dropped.
    pub fn is_gone(&self) -> bool {
        self.is_gone.load(Relaxed)
    }

    pub fn mark_gone(&self) {
        self.is_gone.store(true, Relaxed);
    }

    /// The next event, if there is one.
    pub fn take_event(&self) -> Option<Event> {
        // SAFETY: it holds only integers and pointers, and zero is a kind of event.
        let mut taken: ibv_async_event = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and the call only writes the event.
        if unsafe { (self.library.ibv_get_async_event)(self.handle.raw(), &mut taken) } != 0 {
            let is_empty = io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock;
            return (!is_empty).then_some(Event::Fatal);
        }
        // SAFETY: the field is a C enum. It is read as a number, since newer kernels have more kinds.
        let kind = unsafe { (&raw const taken.event_type).cast::<u32>().read() };
        // SAFETY: the event was just taken, and its object cannot be destroyed until now.
        unsafe { (self.library.ibv_ack_async_event)(&mut taken) };
        let of_port = [
            event::IBV_EVENT_PORT_ACTIVE,
            event::IBV_EVENT_PORT_ERR,
            event::IBV_EVENT_LID_CHANGE,
            event::IBV_EVENT_PKEY_CHANGE,
            event::IBV_EVENT_SM_CHANGE,
            event::IBV_EVENT_CLIENT_REREGISTER,
            event::IBV_EVENT_GID_CHANGE,
        ];
        Some(match kind {
            _ if kind == event::IBV_EVENT_DEVICE_FATAL as u32 => Event::Fatal,
            _ if of_port.map(|it| it as u32).contains(&kind) => Event::Port,
            _ => Event::Other,
        })
    }

    /// A port's partition keys, by index. Each is a read of sysfs, so take no more than are needed.
    pub fn partition_keys(&self, port: u8, count: u16) -> impl Iterator<Item = (u16, u16)> {
        (0..count).map_while(move |index| {
            let mut key = 0;
            // SAFETY: the context is open, and the call only writes the key.
            let code = unsafe {
                (self.library.ibv_query_pkey)(self.handle.raw(), port, index.into(), &mut key)
            };
            (code == 0).then_some((index, u16::from_be(key)))
        })
    }

    /// Such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it carries its verbs over TCP.
    pub fn is_iwarp(&self) -> bool {
        // SAFETY: the device outlives its context.
        unsafe { (*self.device()).transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP }
    }

    /// The state of a port. They are numbered from 1.
    pub fn port(&self, number: u8) -> Result<ibv_port_attr, Error> {
        // SAFETY: it holds only integers.
        let mut port = unsafe { mem::zeroed() };
        // SAFETY: the context is open. The exported function fills the struct up to `flags`.
        let code = unsafe { (self.library.ibv_query_port)(self.handle.raw(), number, &mut port) };
        check("ibv_query_port", code).map(|()| port)
    }

    /// The GIDs of all ports.
    pub fn gids(&self) -> Result<Vec<ibv_gid_entry>, Error> {
        // SAFETY: an entry holds only integers.
        let mut entries: Vec<_> = (0..MAX_GIDS).map(|_| unsafe { mem::zeroed() }).collect();
        let (query, entry_bytes) = (self.library._ibv_query_gid_table, size_of::<ibv_gid_entry>());
        // SAFETY: the context is open, and there is room for that many entries of that size.
        let count =
            unsafe { query(self.handle.raw(), entries.as_mut_ptr(), MAX_GIDS, 0, entry_bytes) };
        check("ibv_query_gid_table", count.min(0) as i32)?;
        entries.truncate(count as usize);
        Ok(entries)
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the file is open for as long as the context lives.
        unsafe { BorrowedFd::borrow_raw((*self.handle.raw()).async_fd) }
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Context").field(&self.name).finish()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every child holds this, so none is left.
        let close = || unsafe { (self.library.ibv_close_device)(self.handle.raw()) };
        self.files.close_with(|| destroyed("ibv_close_device", close()));
    }
}
