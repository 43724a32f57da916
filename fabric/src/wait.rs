//! Sleeping until a descriptor is ready.

use std::{io, os::fd::AsFd, time::Duration};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

/// Some systems take no longer a timeout than an `int` of milliseconds.
const LONGEST_SLEEP: Duration = Duration::from_secs(24 * 60 * 60);

/// Sleeps until any of these is ready, the time is up or a signal comes. Returns whether one is.
pub(crate) fn for_any(waits: &mut [PollFd<'_>], limit: Option<Duration>) -> io::Result<bool> {
    let limit = limit.and_then(|limit| Timespec::try_from(limit.min(LONGEST_SLEEP)).ok());
    match poll(waits, limit.as_ref()) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

/// The same for one descriptor.
pub(crate) fn for_one(fd: impl AsFd, what: PollFlags, limit: Option<Duration>) -> io::Result<bool> {
    for_any(&mut [PollFd::new(&fd, what)], limit)
}
