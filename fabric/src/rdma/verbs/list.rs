//! The devices that libibverbs knows of. The library keeps its list under a process-wide lock.

use std::{ffi::CStr, io, marker::PhantomData, ptr::NonNull, slice, sync::Arc};

use rdma_sys::ibv_device;

use super::{Context, Error, Handle, library::Library};

/// The devices at one moment.
pub struct DeviceList {
    library: &'static Library,
    list: NonNull<*mut ibv_device>,
    count: usize,
}

/// One of them.
pub struct Listed<'a> {
    library: &'static Library,
    device: *mut ibv_device,
    list: PhantomData<&'a DeviceList>,
}

impl DeviceList {
    pub fn load_library() -> Result<(), Error> {
        Library::get().map(drop)
    }

    pub fn new() -> Result<Self, Error> {
        let (library, mut count) = (Library::get()?, 0);
        // SAFETY: it only writes the count.
        let list = NonNull::new(unsafe { (library.ibv_get_device_list)(&mut count) });
        Ok(Self { library, list: list.ok_or(Error::NoDevice)?, count: count as usize })
    }

    pub fn iter(&self) -> impl Iterator<Item = Listed<'_>> {
        // SAFETY: the list has that many devices.
        let devices = unsafe { slice::from_raw_parts(self.list.as_ptr(), self.count) };
        devices.iter().map(|&device| Listed { library: self.library, device, list: PhantomData })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: open devices outlive the list, and nothing else of it is kept.
        unsafe { (self.library.ibv_free_device_list)(self.list.as_ptr()) };
    }
}

impl Listed<'_> {
    pub fn name(&self) -> String {
        // SAFETY: a listed device has a name, which lasts as long as the list.
        let name = unsafe { CStr::from_ptr((self.library.ibv_get_device_name)(self.device)) };
        name.to_string_lossy().into_owned()
    }

    /// Whether a context is of this very device. The library lists a device at one address for as
    /// long as it exists, and an open context keeps that address from going to another.
    pub fn is(&self, context: &Context) -> bool {
        context.device() == self.device
    }

    pub fn open(&self) -> Result<Arc<Context>, Error> {
        let device = self.name();
        // SAFETY: the list is not yet freed.
        match NonNull::new(unsafe { (self.library.ibv_open_device)(self.device) }) {
            Some(context) => Context::new(self.library, Handle(context), device),
            None => Err(Error::CannotOpen { cause: io::Error::last_os_error(), device }),
        }
    }
}
