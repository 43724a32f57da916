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

use super::threads::spawn;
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
    is_growing: AtomicBool,
}

impl<T: Send + 'static> Pool<T> {
    pub fn new(lanes: usize) -> Self {
        let entries = (0..lanes.max(MOST_BY_CONTENTION)).map(|_| Entry(Mutex::new(None))).collect();
        Self { entries, count: AtomicUsize::new(0), is_growing: AtomicBool::new(false) }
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

    /// An entry that nobody is using, if there is one now.
    #[inline]
    pub fn take_idle(&self) -> Option<Checkout<'_, T>> {
        let own = self.in_use().get(LAST_ENTRY.get()).and_then(|entry| try_lock(&entry.0));
        own.or_else(|| self.take_another())
    }

    #[cold]
    fn take_another(&self) -> Option<Checkout<'_, T>> {
        let mut entries = self.in_use().iter().enumerate().rev();
        entries.find_map(|(index, entry)| try_lock(&entry.0).inspect(|_| LAST_ENTRY.set(index)))
    }

    /// An entry that nobody is using, or none by the deadline.
    #[cold]
    pub fn await_idle(
        &self,
        deadline: &mut Deadline,
        contended: &dyn Fn(),
    ) -> Option<Checkout<'_, T>> {
        for tries in 0u32.. {
            if let Some(taken) = self.take_another() {
                return Some(taken);
            }
            if tries < PATIENT_TRIES {
                thread::yield_now();
            } else {
                contended();
                let pause = Duration::from_micros(20 * u64::from(tries.min(100)));
                thread::sleep(deadline.remaining()?.min(pause));
            }
        }
        None
    }

    /// Has `add_lane` run on a thread of its own, unless the pool is full or such a thread runs.
    pub fn grow(
        self: &Arc<Self>,
        add_lane: impl FnOnce(&Arc<Self>) -> Result<(), Error> + Send + 'static,
    ) {
        if self.in_use().len() == self.entries.len()
            || self.is_growing.swap(true, Ordering::Acquire)
        {
            return;
        }
        let pool = self.clone();
        let spawned = spawn("farkv-opener", move || {
            if let Err(error) = add_lane(&pool) {
                tracing::debug!("no further lane: {error}");
                thread::sleep(Duration::from_secs(1));
            }
            pool.is_growing.store(false, Ordering::Release);
        });
        if spawned.is_err() {
            self.is_growing.store(false, Ordering::Release);
        }
    }

    /// The entries that nobody is using, one at a time.
    pub fn idle(&self) -> impl Iterator<Item = Checkout<'_, T>> {
        self.in_use().iter().filter_map(|entry| try_lock(&entry.0))
    }

    /// Drops the lanes that pass a test, each once it is idle.
    pub fn dismiss(&self, test: impl Fn(&T) -> bool) {
        self.in_use().iter().for_each(|entry| drop(lock(&entry.0).take_if(|it| test(it))));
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
