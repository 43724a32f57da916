//! What a client remembers: for a whole session, and for one lane. No socket, clock or thread.

mod addresses;
mod cell;
mod clock;
mod context;
mod directory;
mod hints;
mod logs;
mod session;
mod signs;
mod supply;
mod unsettled;

pub(crate) use addresses::KeyId;
pub(crate) use context::Context;
pub(crate) use logs::Room;
pub use session::Session;
pub(crate) use supply::{Answered, Supply};

/// Locks a mutex whose data is whole between any two statements, so that poison means nothing.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A number that nobody can guess, and that the child of a fork does not draw as well.
pub fn random() -> u64 {
    getrandom::u64().expect("the system has a source of random bytes")
}
