//! An open device, and what it says of itself.

use std::{ffi::CStr, io, mem, ptr::NonNull, slice, sync::Arc};

use rdma_sys::{
    ibv_context, ibv_device, ibv_device_attr, ibv_gid_entry, ibv_port_attr, ibv_transport_type,
};

use super::{Error, Handle, check, destroyed, inheritance::Files, library::Library};
use crate::fork;

/// The most entries that fit in one request to the kernel, whose lengths have 16 bits.
const MAX_GIDS: usize = u16::MAX as usize / size_of::<ibv_gid_entry>();

/// An open device.
#[derive(Debug)]
pub struct Context {
    pub(super) library: &'static Library,
    pub(super) handle: Handle<ibv_context>,
    name: String,
    files: Files,
}

impl Context {
    /// Tries to open every device, or only the one with this name.
    pub fn open_all(only: Option<&str>) -> Result<Vec<Result<Arc<Self>, Error>>, Error> {
        // The library's list of devices is under a process-wide lock.
        fork::postponed(|| Self::open_listed(only))
    }

    fn open_listed(only: Option<&str>) -> Result<Vec<Result<Arc<Self>, Error>>, Error> {
        let library = Library::get()?;
        let mut count = 0;
        // SAFETY: it only writes the count.
        let list = unsafe { (library.ibv_get_device_list)(&mut count) };
        if list.is_null() {
            return Err(Error::NoDevice);
        }
        let (mut names, mut opened) = (Vec::new(), Vec::new());
        // SAFETY: the list has that many devices.
        for &device in unsafe { slice::from_raw_parts(list, count as usize) } {
            // SAFETY: a listed device has a name, which lasts as long as the list.
            let name = unsafe { CStr::from_ptr((library.ibv_get_device_name)(device)) };
            let name = name.to_string_lossy().into_owned();
            if only.is_none_or(|only| only == name) {
                // SAFETY: the list is not yet freed.
                opened.push(unsafe { Self::open(library, device, name.clone()) });
            }
            names.push(name);
        }
        // SAFETY: open devices outlive the list, and nothing else of it is kept.
        unsafe { (library.ibv_free_device_list)(list) };
        match only {
            _ if names.is_empty() => Err(Error::NoDevice),
            Some(name) if opened.is_empty() => {
                Err(Error::NoSuchDevice { name: name.into(), present: names.join(", ") })
            }
            _ => Ok(opened),
        }
    }

    /// # Safety
    /// The device must be in a list that has not been freed.
    unsafe fn open(
        library: &'static Library,
        device: *mut ibv_device,
        name: String,
    ) -> Result<Arc<Self>, Error> {
        // SAFETY: the caller's promise.
        match NonNull::new(unsafe { (library.ibv_open_device)(device) }) {
            Some(context) => {
                // SAFETY: the context is open, and so are its files until it is closed.
                let files =
                    unsafe { Files::new(&[context.as_ref().cmd_fd, context.as_ref().async_fd]) };
                Ok(Arc::new(Self { library, handle: Handle(context), name, files }))
            }
            None => Err(Error::CannotOpen { cause: io::Error::last_os_error(), device: name }),
        }
    }

    /// Such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it carries its verbs over TCP.
    pub fn is_iwarp(&self) -> bool {
        // SAFETY: the context is open, and its device outlives it.
        unsafe {
            (*(*self.handle.raw()).device).transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP
        }
    }

    /// What the device can do.
    pub fn attributes(&self) -> Result<ibv_device_attr, Error> {
        // SAFETY: it holds only integers.
        let mut attributes = unsafe { mem::zeroed() };
        // SAFETY: the context is open.
        let code = unsafe { (self.library.ibv_query_device)(self.handle.raw(), &mut attributes) };
        check("ibv_query_device", code).map(|()| attributes)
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

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every child holds this, so none is left.
        let close = || unsafe { (self.library.ibv_close_device)(self.handle.raw()) };
        self.files.close_with(|| destroyed("ibv_close_device", close()));
    }
}
