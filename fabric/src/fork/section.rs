//! Critical sections that a fork waits for. Any number may run at once.
//!
//! A section must not wait for another thread: that thread may be kept out of a section by a fork,
//! which waits for the first. A fork waits only so long for each, so even that is no deadlock.

use std::{
    cell::{Cell, OnceCell},
    io,
    sync::{Mutex, MutexGuard},
    thread::{self, Builder, JoinHandle},
    time::{Duration, Instant},
};

use crate::tickets::lock;

const LIMIT: Duration = Duration::from_secs(10);
const BRIEF_LIMIT: Duration = Duration::from_millis(250);
/// How often a fork looks whether the sections have ended.
const POLL_PAUSE: Duration = Duration::from_micros(100);

/// A fork holds this while it waits, so that new sections cannot starve it.
static TURNSTILE: Mutex<()> = Mutex::new(());
static SECTIONS: Mutex<Sections> = Mutex::new(Sections { last_number: 0, open: Vec::new() });

thread_local! {
    /// A nested section passes the turnstile by, since the fork there is waiting for the outer one.
    static IS_IN_SECTION: Cell<bool> = const { Cell::new(false) };
    /// Lasts from the end of a thread's work until its thread-locals are destroyed.
    static EXIT: OnceCell<Section> = const { OnceCell::new() };
}

struct Sections {
    last_number: u64,
    /// The number of each, and when a fork stops waiting for it.
    open: Vec<(u64, Instant)>,
}

/// Ends when it is dropped, on any thread.
struct Section(u64);

impl Section {
    fn begin(limit: Duration) -> Self {
        let _turn = (!IS_IN_SECTION.get()).then(|| lock(&TURNSTILE));
        let Sections { last_number, open } = &mut *lock(&SECTIONS);
        *last_number += 1;
        open.push((*last_number, Instant::now() + limit));
        Self(*last_number)
    }

    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(bool);
        impl Drop for Restore {
            fn drop(&mut self) {
                IS_IN_SECTION.set(self.0);
            }
        }
        let _restore = Restore(IS_IN_SECTION.replace(true));
        work()
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        lock(&SECTIONS).open.retain(|it| it.0 != self.0);
    }
}

/// Postpones any fork until `work` has ended. It is for work that takes a process-wide lock, or has
/// a descriptor that is not yet [`CloseOnFork`](super::CloseOnFork), and waits for no peer.
pub fn postponed<T>(work: impl FnOnce() -> T) -> T {
    Section::begin(LIMIT).run(work)
}

/// The same for a quarter of a second, for a library call that takes such locks and may also wait
/// for the network, as `getaddrinfo` does. One that takes longer is waiting, with no lock held.
pub fn postponed_briefly<T>(work: impl FnOnce() -> T) -> T {
    Section::begin(BRIEF_LIMIT).run(work)
}

/// Starts a thread, and postpones any fork while it starts and while it exits.
///
/// In a Rust program, the standard library takes a process-wide lock at both times, for its stack
/// overflow handler. A child that inherited that lock could start no thread.
pub fn spawn<T: Send + 'static>(
    thread: Builder,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let start = Section::begin(LIMIT);
    thread.spawn(move || {
        drop(start);
        let output = work();
        EXIT.with(|it| _ = it.set(Section::begin(LIMIT)));
        IS_IN_SECTION.set(true);
        output
    })
}

/// While this lives, no section begins or ends.
pub(super) struct Stopped {
    sections: MutexGuard<'static, Sections>,
    _turnstile: MutexGuard<'static, ()>,
}

/// Waits until each open section has ended, or has had its time.
pub(super) fn stop_all() -> Stopped {
    let _turnstile = lock(&TURNSTILE);
    loop {
        let (sections, now) = (lock(&SECTIONS), Instant::now());
        if sections.open.iter().all(|it| it.1 <= now) {
            return Stopped { sections, _turnstile };
        }
        drop(sections);
        thread::sleep(POLL_PAUSE);
    }
}

impl Stopped {
    /// For a child, in which the sections of other threads will never end.
    pub(super) fn forget_sections(mut self) {
        self.sections.open.clear();
    }
}
