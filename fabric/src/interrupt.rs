//! Interruption of a thread's blocking calls, as for Ctrl-C.
//!
//! An interruption is no new way for a call to end: every [`Deadline`] that the thread consults has
//! then passed. So a sleep must be cut to a [`slice()`], after which its deadline is consulted again.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    io,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::Deadline;

/// The longest sleep of a thread that can be interrupted.
const SLICE: Duration = Duration::from_millis(20);
/// The least time before and between checks. A check may be slow: Python's takes the GIL.
const CHECK_PAUSE: Duration = Duration::from_millis(10);

thread_local! {
    /// That of the innermost [`interruptible`] on this thread's stack.
    static SCOPE: Cell<Option<NonNull<Scope<'static>>>> = const { Cell::new(None) };
}

struct Scope<'a> {
    should_stop: RefCell<&'a mut dyn FnMut() -> bool>,
    next_check: Cell<Option<Instant>>,
    is_interrupted: Cell<bool>,
    panic: Cell<Option<Box<dyn Any + Send>>>,
}

/// Puts the thread's earlier scope back when it is dropped.
struct Restore(Option<NonNull<Scope<'static>>>);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        SCOPE.set(self.0);
    }
}

/// Runs `work`, and ends the blocking calls that it makes once `should_stop` returns true.
///
/// While a call waits, `should_stop` is run on the calling thread every 10 to 20 ms. A call that
/// takes less never runs it. Once it has returned true it is not run again, and every wait in the
/// rest of `work` ends at once, as if its deadline had passed. So an interrupted write may have been
/// applied, the caller's buffers are left alone afterwards, and the client stays usable.
///
/// `should_stop` may itself use the client. Such a call times out if it needs what the outer call
/// holds: the turn to connect again, or the lane of a write on its key that is still in doubt.
#[inline]
pub fn interruptible<T>(mut should_stop: impl FnMut() -> bool, work: impl FnOnce() -> T) -> T {
    let scope = Scope {
        should_stop: RefCell::new(&mut should_stop),
        next_check: Cell::new(None),
        is_interrupted: Cell::new(false),
        panic: Cell::new(None),
    };
    let restore = Restore(SCOPE.replace(Some(NonNull::from(&scope).cast())));
    let output = work();
    drop(restore);
    scope.panic.take().map_or(output, |panic| resume_unwind(panic))
}

/// Whether this thread can be interrupted.
#[inline]
pub fn is_possible() -> bool {
    SCOPE.get().is_some()
}

#[inline]
fn in_scope(test: impl FnOnce(&Scope<'_>) -> bool) -> bool {
    // SAFETY: `interruptible` takes the pointer away before its scope ends, even in a panic.
    SCOPE.get().is_some_and(|scope| test(unsafe { scope.as_ref() }))
}

impl Scope<'_> {
    #[inline(never)]
    fn poll(&self, now: Instant) -> bool {
        match self.next_check.get() {
            None => self.next_check.set(Some(now + CHECK_PAUSE)),
            Some(due) if now >= due && !self.is_interrupted.get() => self.check(),
            Some(_) => {}
        }
        self.is_interrupted.get()
    }

    #[cold]
    fn check(&self) {
        // A call that the check makes must not run the check again.
        let _restore = Restore(SCOPE.take());
        // A panic must not unwind through a lane whose card still has the batch's buffer. It is an
        // interruption, and is resumed once the work has ended.
        let verdict = catch_unwind(AssertUnwindSafe(|| self.should_stop.borrow_mut()()));
        self.is_interrupted.set(verdict.unwrap_or_else(|panic| {
            self.panic.set(Some(panic));
            true
        }));
        self.next_check.set(Some(Instant::now() + CHECK_PAUSE));
    }
}

/// Whether this thread is interrupted. It runs the caller's check if that is due, and the check may
/// block, so no lock that the control thread needs may be held.
#[inline]
pub fn poll(now: impl FnOnce() -> Instant) -> bool {
    in_scope(|scope| scope.poll(now()))
}

/// Whether an earlier [`poll`] found this thread interrupted.
pub fn has_happened() -> bool {
    in_scope(|scope| scope.is_interrupted.get())
}

/// As much of a sleep as this thread may take before it consults its deadline again.
#[inline]
pub fn slice(sleep: Duration) -> Duration {
    if is_possible() { sleep.min(SLICE) } else { sleep }
}

/// Runs work that may block where no deadline is consulted, as in another library. If this thread
/// can be interrupted, the work gets a thread of its own, which is left behind in that case.
pub fn abandonable<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    if !is_possible() {
        return Ok(work());
    }
    let is_abandoned = Arc::new(AtomicBool::new(false));
    let theirs = is_abandoned.clone();
    let work = move || interruptible(|| theirs.load(Relaxed), work);
    let output = Deadline::after(Duration::MAX).run_on_thread("farkv-blocking", work);
    is_abandoned.store(true, Relaxed);
    output?.ok_or_else(|| io::ErrorKind::Interrupted.into())
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn an_interruption_ends_every_later_wait_of_its_scope_and_none_outside() {
        let mut checks = 0;
        let third_check = || {
            assert!(Deadline::after(HOUR).remaining().is_some() && slice(HOUR) == HOUR);
            checks += 1;
            checks == 3
        };
        interruptible(third_check, || {
            Deadline::after(HOUR).sleep(HOUR);
            assert_eq!(Deadline::after(HOUR).remaining(), None);
            assert!(abandonable(|| thread::sleep(HOUR)).is_err());
            interruptible(|| false, || assert!(!has_happened()));
            assert!(has_happened());
        });
        assert_eq!(checks, 3);
        assert!(Deadline::after(HOUR).remaining().is_some());
    }

    #[test]
    fn a_panic_in_the_check_lets_the_work_end_first() {
        let mut has_ended = false;
        let work = || {
            Deadline::after(HOUR).sleep(HOUR);
            has_ended = true;
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| interruptible(|| panic!("check"), work)));
        assert!(outcome.is_err() && has_ended);
    }
}
