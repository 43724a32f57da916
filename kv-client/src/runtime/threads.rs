//! Runs the protocol's futures on a blocking thread, and starts the client's own threads.

use std::{
    io,
    pin::pin,
    task::{Context, Poll, Waker},
    thread::{self, Thread},
};

use fabric::fork;

/// The result of a future whose lanes wait inside their calls. A cluster's suspend now and then, but
/// need no waking.
#[inline(always)]
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
    }
}

/// Starts a thread that is never joined.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    fork::spawn(thread::Builder::new().name(name.into()), work).map(|it| it.thread().clone())
}
