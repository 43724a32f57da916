//! Sleeping until a descriptor is ready.

use std::{io, os::fd::AsFd, time::Duration};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

use crate::interrupt;

/// Some systems take no longer a timeout than an `int` of milliseconds.
const LONGEST_SLEEP: Duration = Duration::from_secs(24 * 60 * 60);

/// Sleeps until any of these is ready, the time is up or a signal comes. Returns whether one is.
/// A thread that can be interrupted wakes early, as if for a signal.
pub(crate) fn for_any(waits: &mut [PollFd<'_>], limit: Option<Duration>) -> io::Result<bool> {
    let limit = limit.map(|limit| interrupt::slice(limit.min(LONGEST_SLEEP)));
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    match poll(waits, limit.as_ref()) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

/// The same for one descriptor.
pub(crate) fn for_one(fd: impl AsFd, what: PollFlags, limit: Option<Duration>) -> io::Result<bool> {
    for_any(&mut [PollFd::new(&fd, what)], limit)
}
