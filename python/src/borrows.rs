//! Rust's rule for references, checked at run time for Python's buffers: memory that a call writes
//! overlaps nothing else that any call in this process is using.
//!
//! Python can give one buffer twice, or two views of it, to one batch or to calls that run at once.
//! A read would then be checked against, or a write be stored with, bytes of another value.

use std::{
    collections::BTreeMap,
    ops::Range,
    process,
    sync::{
        Arc, Mutex, Weak,
        atomic::{self, Ordering},
    },
};

use pyo3::{exceptions::PyBufferError, prelude::*};

use crate::{
    call::Arguments,
    local::lock,
    memory::{Access, Memory},
};

pub type Calls = Arc<[Arc<Arguments>]>;

/// A batch's right to use its buffers, until this is dropped.
pub struct Borrow {
    calls: Calls,
    /// The table holds this weakly. So a borrow ends on any thread without the table's lock, which
    /// a `fork` could otherwise find held.
    _liveness: Option<Arc<()>>,
}

impl Borrow {
    pub fn new(_gil: Python<'_>, calls: Calls) -> PyResult<Self> {
        let mut this = Self { calls, _liveness: None };
        if this.memory().next().is_some() {
            let liveness = Arc::new(());
            lock(&TABLE).add(this.memory(), &Arc::downgrade(&liveness))?;
            this._liveness = Some(liveness);
        }
        Ok(this)
    }

    pub fn calls(&self) -> &Calls {
        &self.calls
    }

    pub fn memory(&self) -> impl Iterator<Item = &Memory> {
        self.calls.iter().flat_map(|it| &it.memory)
    }
}

static TABLE: Mutex<Table> = Mutex::new(Table::new(0));

struct Table {
    /// A child of `fork` inherits the borrows of threads that it lacks, which would never end.
    process: u32,
    read: Ranges,
    written: Ranges,
}

impl Table {
    const fn new(process: u32) -> Self {
        Self { process, read: Ranges::new(), written: Ranges::new() }
    }

    fn add<'a>(&mut self, all: impl Iterator<Item = &'a Memory>, by: &Weak<()>) -> PyResult<()> {
        let process = process::id();
        if self.process != process {
            *self = Self::new(process);
        }
        for memory in all.filter(|it| !it.addresses().is_empty()) {
            let range = memory.addresses();
            let (rival, own) = match memory.access() {
                Access::Read => (self.written.user(&range), &mut self.read),
                Access::Write => {
                    (self.written.user(&range).or(self.read.user(&range)), &mut self.written)
                }
            };
            match rival {
                None => own.add(range, by.clone()),
                Some(rival) if rival.ptr_eq(by) => {
                    return Err(PyBufferError::new_err(
                        "a buffer to be filled overlaps another buffer of the same call or batch; \
                         give each its own memory, or use separate calls",
                    ));
                }
                Some(_) => {
                    return Err(PyBufferError::new_err(
                        "the buffer overlaps one that another call is still using, and one of the \
                         two is to be filled; wait for that call, or use other memory",
                    ));
                }
            }
        }
        Ok(())
    }
}

/// Ranges of addresses, which may overlap, each with its borrow. Some of those have ended.
struct Ranges {
    /// The key is the start and a serial number. The value is the end and the borrow.
    entries: BTreeMap<(usize, u64), (usize, Weak<()>)>,
    serial: u64,
    /// No entry is longer, which bounds how far back a search goes.
    longest: usize,
    /// The number of entries at which those that have ended are next removed.
    prune_at: usize,
}

impl Ranges {
    const fn new() -> Self {
        Self { entries: BTreeMap::new(), serial: 0, longest: 0, prune_at: 0 }
    }

    /// A live borrow that overlaps the range.
    fn user(&self, range: &Range<usize>) -> Option<Weak<()>> {
        let near = (range.start.saturating_sub(self.longest), 0)..(range.end, 0);
        let overlapping = self.entries.range(near).map(|it| it.1).filter(|it| it.0 > range.start);
        overlapping.map(|it| &it.1).find(|it| is_live(it)).cloned()
    }

    fn add(&mut self, range: Range<usize>, by: Weak<()>) {
        if self.entries.len() >= self.prune_at {
            self.entries.retain(|_, (_, by)| is_live(by));
            let lengths = self.entries.iter().map(|((start, _), (end, _))| end - start);
            self.longest = lengths.max().unwrap_or(0);
            self.prune_at = 2 * self.entries.len() + 8;
        }
        self.serial += 1;
        self.longest = self.longest.max(range.len());
        self.entries.insert((range.start, self.serial), (range.end, by));
    }
}

fn is_live(borrow: &Weak<()>) -> bool {
    let is_live = borrow.strong_count() > 0;
    // Pairs with the release in `Arc`'s drop: an ended borrow's accesses come before the next one's.
    atomic::fence(Ordering::Acquire);
    is_live
}
