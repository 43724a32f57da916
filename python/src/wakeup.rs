//! Lets an asyncio loop, or any other, wait for Rust futures. No other thread ever needs the GIL for it.

use std::{
    io::{Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
    time::Instant,
};

use pyo3::prelude::*;

use crate::{
    interrupt::Cancellable,
    local::{Local, lock},
};

/// The tokens of woken futures with their times, and the socket that the first of them writes to.
struct WakeupQueue {
    woken: Mutex<Vec<(u64, Instant)>>,
    socket: UnixStream,
    /// Whether every one writes. A loop that reads the descriptor itself may leave tokens untaken.
    always_rings: bool,
}

impl WakeupQueue {
    /// It writes what an eventfd would give, for loops that read their descriptors as such.
    fn ring(&self) {
        _ = (&self.socket).write(&1u64.to_ne_bytes());
    }
}

/// A descriptor that becomes readable when futures are worth polling again.
#[pyclass(frozen, module = "farkv._native")]
pub struct WakeupFd {
    queue: Arc<WakeupQueue>,
    socket: UnixStream,
}

#[pymethods]
impl WakeupFd {
    #[new]
    fn new(always_rings: bool) -> PyResult<Self> {
        let (socket, other) = UnixStream::pair()?;
        [&socket, &other].iter().try_for_each(|it| it.set_nonblocking(true))?;
        Ok(Self {
            queue: Arc::new(WakeupQueue { woken: Mutex::default(), socket: other, always_rings }),
            socket,
        })
    }

    fn fileno(&self) -> i32 {
        self.socket.as_raw_fd()
    }

    fn ring(&self) {
        self.queue.ring();
    }

    /// The tokens of the futures that have been woken, each with the seconds since then.
    fn take(&self) -> Vec<(u64, f64)> {
        _ = (&self.socket).read(&mut [0; 4096]);
        let woken = std::mem::take(&mut *lock(&self.queue.woken));
        woken.into_iter().map(|(token, at)| (token, at.elapsed().as_secs_f64())).collect()
    }
}

struct TokenWaker(Arc<WakeupQueue>, u64);

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        let mut woken = lock(&self.0.woken);
        woken.push((self.1, Instant::now()));
        if woken.len() == 1 || self.0.always_rings {
            self.0.ring();
        }
    }
}

/// Makes a future's result into a Python object.
pub type Finish = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Boxed = Pin<Box<dyn Future<Output = Finish> + Send>>;

/// A call under way.
#[pyclass(frozen, generic, module = "farkv._native")]
pub struct Pending {
    future: Mutex<Option<Local<Mutex<Boxed>>>>,
    /// Present if the call uses the caller's memory until it ends.
    batch: Local<Option<Arc<Cancellable>>>,
}

impl Pending {
    pub fn new(
        batch: Option<Arc<Cancellable>>,
        future: impl Future<Output = Finish> + Send + 'static,
    ) -> Self {
        let future = Mutex::new(Some(Local::new(Mutex::new(Box::pin(future) as Boxed))));
        Self { future, batch: Local::new(batch) }
    }
}

#[pymethods]
impl Pending {
    /// Its result in a tuple, or else None, and `fd` later becomes readable and yields `token`.
    fn poll(&self, py: Python<'_>, fd: &WakeupFd, token: u64) -> PyResult<Option<(Py<PyAny>,)>> {
        let waker = Waker::from(Arc::new(TokenWaker(fd.queue.clone(), token)));
        let taken = lock(&self.future).take();
        let Some(future) = taken.as_ref().and_then(Local::get) else {
            return Err(crate::errors::raise(
                py,
                "ClosedError",
                ("the call has ended, or is another process's",),
            ));
        };
        let polled = lock(future).as_mut().poll(&mut Context::from_waker(&waker));
        match polled {
            Poll::Ready(finish) => Ok(Some((finish(py)?,))),
            Poll::Pending => {
                *lock(&self.future) = taken;
                Ok(None)
            }
        }
    }

    /// Drops the future, and a call that has not reached a lane then does nothing. False if the call
    /// is using the caller's memory: it is then told to end soon, and must be polled until it has.
    fn cancel(&self) -> bool {
        let is_free = self.batch.get().and_then(Option::as_ref).is_none_or(|it| it.cancel());
        let taken = lock(&self.future).take_if(|_| is_free);
        drop(taken);
        is_free
    }
}
