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

use super::{connection::Connection, wired::LaneWorker};
use crate::state::lock;

/// Contention opens lanes up to this many.
const MOST_BY_CONTENTION: usize = 64;
/// The control thread borrows a lane for microseconds, and that is no reason to open another.
const PATIENT_TRIES: u32 = 3;

thread_local! {
    static LAST_SEAT: Cell<usize> = const { Cell::new(0) };
}

/// The place of one lane. It is empty from the end of a session until a call fills it again.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Seat(Mutex<Option<LaneWorker>>);

pub type Taken<'a> = MutexGuard<'a, Option<LaneWorker>>;

#[derive(Debug)]
pub struct Pool {
    seats: Box<[Seat]>,
    /// How many of the seats are in use.
    count: AtomicUsize,
    is_growing: AtomicBool,
}

impl Pool {
    pub fn new(lanes: usize) -> Self {
        let seats = (0..lanes.max(MOST_BY_CONTENTION)).map(|_| Seat::default()).collect();
        Self { seats, count: AtomicUsize::new(0), is_growing: AtomicBool::new(false) }
    }

    #[inline]
    fn in_use(&self) -> &[Seat] {
        &self.seats[..self.count.load(Ordering::Acquire)]
    }

    /// Adds a lane. Only one thread at a time may.
    pub fn add(&self, worker: LaneWorker) {
        if let Some(seat) = self.seats.get(self.in_use().len()) {
            *lock(&seat.0) = Some(worker);
            self.count.fetch_add(1, Ordering::Release);
        }
    }

    /// A seat that nobody is using, if there is one now.
    #[inline]
    pub fn take_idle(&self) -> Option<Taken<'_>> {
        let own = self.in_use().get(LAST_SEAT.get()).and_then(|seat| try_lock(&seat.0));
        own.or_else(|| self.take_another())
    }

    #[cold]
    fn take_another(&self) -> Option<Taken<'_>> {
        let mut seats = self.in_use().iter().enumerate().rev();
        seats.find_map(|(index, seat)| try_lock(&seat.0).inspect(|_| LAST_SEAT.set(index)))
    }

    /// A seat that nobody is using, or none by the deadline.
    #[cold]
    pub fn await_idle(&self, deadline: &mut Deadline, contended: &dyn Fn()) -> Option<Taken<'_>> {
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

    /// Opens one more lane in the background, since that needs the node and calls must not.
    pub fn grow(self: &Arc<Self>, connection: Arc<Connection>, timeout: Duration) {
        if self.in_use().len() == self.seats.len() || self.is_growing.swap(true, Ordering::Acquire)
        {
            return;
        }
        let pool = self.clone();
        let spawned = super::spawn("farkv-opener", move || {
            match connection.open_worker(&mut Deadline::after(timeout)) {
                Ok(worker) => {
                    pool.add(worker);
                    if connection.session.has_ended() {
                        pool.dismiss(|it| it.session().has_ended());
                    }
                }
                Err(error) => {
                    tracing::debug!("no further lane: {error}");
                    thread::sleep(Duration::from_secs(1));
                }
            }
            pool.is_growing.store(false, Ordering::Release);
        });
        if spawned.is_err() {
            self.is_growing.store(false, Ordering::Release);
        }
    }

    /// The seats that nobody is using, one at a time.
    pub fn idle(&self) -> impl Iterator<Item = Taken<'_>> {
        self.in_use().iter().filter_map(|seat| try_lock(&seat.0))
    }

    /// Drops the lanes that pass a test, each once it is idle.
    pub fn dismiss(&self, test: impl Fn(&LaneWorker) -> bool) {
        self.in_use().iter().for_each(|seat| drop(lock(&seat.0).take_if(|it| test(it))));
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
