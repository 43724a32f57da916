//! What belongs to the process that made it.
//!
//! A child of `fork` has none of its parent's threads. A lock that one of them held stays locked
//! there, and a future that one of them was to complete never ends.

use std::{mem, process};

#[derive(Debug)]
pub struct Local<T> {
    owner: u32,
    value: Option<T>,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        Self { owner: process::id(), value: Some(value) }
    }

    /// None in another process.
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.owner == process::id())
    }

    /// None in another process.
    pub fn into_inner(mut self) -> Option<T> {
        self.get()?;
        self.value.take()
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.get().is_none() {
            mem::forget(self.value.take());
        }
    }
}

/// Locks what only a thread that holds the GIL touches, so that `fork` never finds it locked.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
