//! A shared value that one thread can replace while others take it without a lock.

#![allow(unsafe_code)]

use std::sync::{Arc, atomic::Ordering};

use crossbeam_epoch::{Atomic, Owned};

/// Always holds a value.
#[derive(Debug)]
pub struct EpochCell<T>(Atomic<Arc<T>>);

impl<T: Send + Sync + 'static> EpochCell<T> {
    pub fn new(value: T) -> Self {
        Self(Atomic::new(Arc::new(value)))
    }

    /// The current value. The guard ends here, so the caller may keep it across a wait.
    pub fn load(&self) -> Arc<T> {
        let guard = crossbeam_epoch::pin();
        let current = self.0.load(Ordering::Acquire, &guard);
        // SAFETY: the pointer is never null, and its target is destroyed only after this guard.
        unsafe { current.deref() }.clone()
    }

    pub fn store(&self, value: Arc<T>) {
        let guard = crossbeam_epoch::pin();
        let old = self.0.swap(Owned::new(value), Ordering::AcqRel, &guard);
        // SAFETY: the swap took it out of the cell, so only guards that exist now can reach it.
        unsafe { guard.defer_destroy(old) };
        guard.flush();
    }
}

impl<T> Drop for EpochCell<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer is never null, and with `&mut self` no load is under way.
        drop(unsafe { std::mem::take(&mut self.0).into_owned() });
    }
}
