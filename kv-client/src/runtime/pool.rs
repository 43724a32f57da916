//! A client's lanes. A thread goes back to the lane that it used last, so that in the steady state
//! each has its own and none contend.

use std::{
    cell::Cell,
    sync::{
        Arc, Mutex, MutexGuard, TryLockError,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use fabric::Deadline;

use super::{
    line::{self, Line},
    threads::spawn,
};
use crate::{Error, state::lock};

/// Contention opens lanes up to this many.
const MOST_BY_CONTENTION: usize = 64;
/// The control thread borrows a lane for microseconds, and that is no reason to open another.
const PATIENT_TRIES: u32 = 3;

thread_local! {
    static LAST_ENTRY: Cell<usize> = const { Cell::new(0) };
}

/// The place of one lane. It is empty from the end of a session until a call fills it again.
#[derive(Debug)]
#[repr(align(128))]
struct Entry<T>(Mutex<Option<T>>);

/// An entry, for as long as one thread has it.
pub type Checkout<'a, T> = MutexGuard<'a, Option<T>>;

#[derive(Debug)]
pub struct Pool<T> {
    entries: Box<[Entry<T>]>,
    /// How many of the entries are in use.
    count: AtomicUsize,
    /// As many as the user asked for.
    least: usize,
    /// Set by the one thread that may change the count.
    is_resizing: AtomicBool,
    line: Line,
}

impl<T: Send + 'static> Pool<T> {
    pub fn new(lanes: usize) -> Self {
        let entries = (0..lanes.max(MOST_BY_CONTENTION)).map(|_| Entry(Mutex::new(None))).collect();
        Self {
            entries,
            count: AtomicUsize::new(0),
            least: lanes,
            is_resizing: AtomicBool::new(false),
            line: Line::default(),
        }
    }

    #[inline]
    fn in_use(&self) -> &[Entry<T>] {
        &self.entries[..self.count.load(Ordering::Acquire)]
    }

    /// Adds a lane. Only one thread at a time may.
    pub fn add(&self, lane: T) {
        if let Some(entry) = self.entries.get(self.in_use().len()) {
            *lock(&entry.0) = Some(lane);
            self.count.fetch_add(1, Ordering::Release);
        }
    }

    /// An entry that nobody is using, if there is one now and no thread has long been waiting for it.
    #[inline]
    pub fn take_idle(&self) -> Option<Checkout<'_, T>> {
        if self.line.has_priority() {
            return None;
        }
        self.try_entry(LAST_ENTRY.get()).or_else(|| self.take_another())
    }

    /// An entry may be closed just before this locks it. A lane that a call then put there would
    /// never be tended, so the count is read under the lock.
    #[inline]
    fn try_entry(&self, index: usize) -> Option<Checkout<'_, T>> {
        try_lock(&self.in_use().get(index)?.0)
            .filter(|it| it.is_some() || index < self.in_use().len())
    }

    #[cold]
    fn take_another(&self) -> Option<Checkout<'_, T>> {
        let mut indexes = (0..self.in_use().len()).rev();
        indexes.find_map(|index| self.try_entry(index).inspect(|_| LAST_ENTRY.set(index)))
    }

    /// An entry that nobody is using, or none by the deadline or once `gives_up`. The caller has
    /// `waited` before.
    #[cold]
    pub fn await_idle(
        &self,
        deadline: &mut Deadline,
        waited: Duration,
        contended: &dyn Fn(),
        gives_up: &dyn Fn() -> bool,
    ) -> Option<Checkout<'_, T>> {
        for _ in (0..PATIENT_TRIES).take_while(|_| !gives_up()) {
            match self.take_idle() {
                Some(taken) => return Some(taken),
                None => thread::yield_now(),
            }
        }
        let (place, mut looks) = (self.line.join(waited), 0);
        while !gives_up() {
            // Nobody announces an idle entry, which would cost every call. So the first in line looks.
            let mut pause = line::PATIENCE;
            if place.is_first() {
                if let Some(taken) = self.take_another() {
                    return Some(taken);
                }
                looks = 25.min(looks + 1);
                pause = Duration::from_micros(20 * looks);
            }
            contended();
            thread::park_timeout(deadline.remaining()?.min(pause));
        }
        None
    }

    /// Has `add_lane` run on a thread of its own, unless the pool is full or such a thread runs.
    pub fn grow(
        self: &Arc<Self>,
        add_lane: impl FnOnce(&Arc<Self>) -> Result<(), Error> + Send + 'static,
    ) {
        if self.in_use().len() == self.entries.len()
            || self.is_resizing.swap(true, Ordering::Acquire)
        {
            return;
        }
        let pool = self.clone();
        let spawned = spawn("farkv-opener", move || {
            if let Err(error) = add_lane(&pool) {
                tracing::debug!("no further lane: {error}");
                thread::sleep(Duration::from_secs(1));
            }
            pool.is_resizing.store(false, Ordering::Release);
        });
        if spawned.is_err() {
            self.is_resizing.store(false, Ordering::Release);
        }
    }

    /// The entries that nobody is using, one at a time.
    pub fn idle(&self) -> impl Iterator<Item = Checkout<'_, T>> {
        (0..self.in_use().len()).filter_map(|index| self.try_entry(index))
    }

    /// Whether contention has opened lanes beyond those that were asked for.
    pub fn has_surplus(&self) -> bool {
        self.in_use().len() > self.least
    }

    /// Closes as many of the surplus as there are lanes that have not been used.
    pub fn close_surplus(&self, mut was_used: impl FnMut(&T) -> bool) {
        if self.is_resizing.swap(true, Ordering::Acquire) {
            return;
        }
        let is_unused = |&index: &usize| {
            self.try_entry(index).is_some_and(|entry| !entry.as_ref().is_some_and(&mut was_used))
        };
        let unused = Vec::from_iter((0..self.in_use().len()).filter(is_unused));
        for index in unused.into_iter().rev().take_while(|_| self.has_surplus()) {
            // The last lane takes the unused one's place, so that the entries in use have no gap.
            let last_index = self.in_use().len() - 1;
            let mut last = lock(&self.entries[last_index].0);
            if index != last_index {
                let Some(mut entry) = self.try_entry(index) else { continue };
                std::mem::swap(&mut *entry, &mut *last);
            }
            let closed = last.take();
            self.count.store(last_index, Ordering::Release);
            drop(last);
            drop(closed);
        }
        self.is_resizing.store(false, Ordering::Release);
    }

    /// Drops the lanes that pass a test, each once it is idle. It goes from the last to the first, as
    /// [`Self::close_surplus`] moves lanes, and so misses none.
    pub fn dismiss(&self, test: impl Fn(&T) -> bool) {
        self.in_use().iter().rev().for_each(|entry| drop(lock(&entry.0).take_if(|it| test(it))));
    }
}

/// A call that panicked leaves its lane pinned, and dropping that lane ends the session.
#[inline]
pub fn try_lock<T: Default>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::WouldBlock) => None,
        Err(TryLockError::Poisoned(poisoned)) => {
            let mut guard = poisoned.into_inner();
            *guard = T::default();
            mutex.clear_poison();
            Some(guard)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_waits_gets_a_lane_that_another_keeps_taking_again() {
        let pool = Pool::new(1);
        pool.add(0);
        let held = pool.take_idle();
        thread::scope(|scope| {
            scope.spawn(|| {
                let deadline = &mut Deadline::after(Duration::from_secs(120));
                *pool.await_idle(deadline, Duration::ZERO, &|| {}, &|| false).unwrap() = Some(1);
            });
            while !pool.line.has_priority() {
                thread::yield_now();
            }
            drop(held);
            assert_ne!(pool.take_idle().as_deref(), Some(&Some(0)));
        });
        assert_eq!(pool.take_idle().as_deref(), Some(&Some(1)));
    }

    #[test]
    fn unused_lanes_are_closed_down_to_those_asked_for_and_leave_no_gap() {
        let pool = Pool::new(2);
        (0..5).for_each(|lane| pool.add(lane));
        let lanes = || Vec::from_iter(pool.idle().map(|it| it.unwrap()));
        pool.close_surplus(|&lane| lane != 0 && lane != 3);
        assert_eq!(lanes(), [4, 1, 2]);
        pool.close_surplus(|_| false);
        assert_eq!(lanes(), [4, 1]);
    }
}
