//! The verbs objects, one to a file. Each holds its parents, so they are destroyed in order.
//!
//! libibverbs makes every call safe from any thread, which is why they are `Send` and `Sync`.

mod channel;
mod completions;
mod context;
mod domain;
mod inheritance;
mod library;
mod manager;
mod memory;
mod queue_pair;

use std::{fmt, io, ptr::NonNull};

pub use completions::{Completion, CompletionQueue};
pub use context::Context;
pub use domain::Domain;
pub use inheritance::release_inherited_mappings;
pub use manager::Manager;
pub use memory::{Registration, Rights};
pub use queue_pair::{Path, QueuePair};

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

/// Takes the result of destroying an object, which fails only once its device is gone.
fn destroyed(call: &'static str, code: i32) {
    if let Err(error) = check(call, code) {
        tracing::warn!("{error}");
    }
}
