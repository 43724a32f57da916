//! The verbs objects, one to a file. Each holds its parents, so they are destroyed in order.
//!
//! libibverbs makes every call safe from any thread, which is why they are `Send` and `Sync`.

mod channel;
mod completions;
mod context;
mod domain;
mod inheritance;
mod library;
mod list;
mod manager;
mod memory;
mod queue_pair;

use std::{fmt, io, ptr::NonNull};

pub use completions::{Completion, CompletionQueue};
pub use context::{Context, Event};
pub use domain::Domain;
pub use inheritance::release_inherited_mappings;
pub use list::DeviceList;
pub use manager::{Manager, host_addresses};
pub use memory::{Registration, Rights};
pub use queue_pair::{Path, QueuePair};

use rustix::process::{Resource, getrlimit};

use super::Error;

/// An object that libibverbs made.
struct Handle<T>(NonNull<T>);

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

// SAFETY: libibverbs objects belong to no thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: libibverbs locks its objects itself, and this code reads only fields that never change.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a call that sets `errno` and returns null when it fails.
    fn new(call: &'static str, object: *mut T) -> Result<Self, Error> {
        let failed = || Error::Verb { call, cause: io::Error::last_os_error() };
        NonNull::new(object).map(Self).ok_or_else(failed)
    }

    #[inline]
    fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Takes the result of a call that returns an error number, or -1 with `errno` set.
#[inline]
fn check(call: &'static str, code: i32) -> Result<(), Error> {
    let cause = match code {
        0 => return Ok(()),
        -1 => io::Error::last_os_error(),
        _ => io::Error::from_raw_os_error(code.saturating_abs()),
    };
    Err(Error::Verb { call, cause })
}

/// Takes the result of destroying an object, and says whether it is gone. EIO means that the kernel
/// has already destroyed it, along with its device.
fn destroyed(call: &'static str, code: i32) -> bool {
    match check(call, code) {
        Err(Error::Verb { cause, .. }) if cause.raw_os_error() == Some(libc::EIO) => true,
        result => result.inspect_err(|error| tracing::warn!("{error}")).is_ok(),
    }
}

/// Names the memlock limit, if that can be why `bytes` were not pinned. A limit of zero gives EPERM.
fn blame_memlock(error: Error, bytes: Option<u64>) -> Error {
    let (Error::Verb { cause, .. } | Error::CannotRegister { cause, .. }) = &error else {
        return error;
    };
    match (cause.raw_os_error(), getrlimit(Resource::Memlock).current, bytes) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit), Some(bytes)) => {
            Error::Memlock { bytes, limit }
        }
        (Some(libc::ENOMEM | libc::EPERM), Some(limit), None) => Error::QueueMemlock { limit },
        _ => error,
    }
}
