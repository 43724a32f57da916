//! Waits without the GIL, in a way that Ctrl-C or a task's cancellation can end.

use std::{
    sync::{Mutex, OnceLock},
    time::{Duration, Instant},
};

use kv_client::{Client, Replies, interruptible};
use pyo3::{prelude::*, sync::PyOnceLock};

use crate::{borrows::Borrow, call::perform, local::lock};

/// An interruption gets a lane or a client fenced, so work that is no longer wanted first has this
/// long to end in good order.
const GRACE: Duration = Duration::from_millis(50);

/// Runs blocking calls, and Python's signal handlers while they wait. If a handler raises, the calls
/// end as at their deadline, and its exception takes the place of their result.
pub fn wait<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    let mut verdict = Ok(true);
    let should_stop = || {
        if matches!(verdict, Ok(true)) {
            verdict = Python::try_attach(check).unwrap_or(Ok(false));
        }
        verdict.is_err()
    };
    let output = py.detach(|| interruptible(should_stop, work));
    verdict?;
    // A signal left pending would raise in whatever Python code runs next, even in a traceback's
    // printing, which then ends in "lost sys.stderr".
    py.check_signals()?;
    Ok(output)
}

/// Runs blocking calls without the GIL, and ends them if they take more than a moment.
pub fn wait_briefly(py: Python<'_>, work: impl FnOnce() + Send) {
    let since = Instant::now();
    py.detach(|| interruptible(|| since.elapsed() > GRACE, work));
}

/// Raises if the wait is to end. Otherwise says whether it ever may, and so is worth the GIL again.
fn check(py: Python<'_>) -> PyResult<bool> {
    static CHECK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    py.check_signals()?;
    CHECK.import(py, "farkv._threads", "check_cancelled")?.call0()?.extract()
}

/// An async batch that uses the caller's memory, and so must end before its task's cancellation.
pub struct Cancellable {
    /// None once one of the client's threads has begun it, or it was cancelled before that.
    queued: Mutex<Option<Borrow>>,
    cancelled_at: OnceLock<Instant>,
}

impl Cancellable {
    pub fn new(borrow: Borrow) -> Self {
        Self { queued: Mutex::new(Some(borrow)), cancelled_at: OnceLock::new() }
    }

    pub fn perform(&self, client: &Client) -> Replies {
        let Some(borrow) = lock(&self.queued).take() else { return Replies::default() };
        let is_overdue = || self.cancelled_at.get().is_some_and(|it| it.elapsed() > GRACE);
        interruptible(is_overdue, || perform(client, borrow))
    }

    /// Says whether the memory is free already, because the batch had not begun.
    pub fn cancel(&self) -> bool {
        self.cancelled_at.get_or_init(Instant::now);
        let unused = lock(&self.queued).take();
        unused.is_some()
    }
}
