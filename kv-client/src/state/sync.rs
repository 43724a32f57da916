//! Locking and random numbers, as all of the client does them.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data is whole between any two statements, so that poison means nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that nobody can guess, and that the child of a fork does not draw as well.
pub fn random() -> u64 {
    getrandom::u64().expect("the system has a source of random bytes")
}
