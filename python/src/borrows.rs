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
    /// What it reads, and what it writes. The table holds these weakly. So a borrow ends on any thread
    /// without the table's lock, which a `fork` could otherwise find held.
    _claims: Option<[Claim; 2]>,
}

/// Addresses, in order and apart.
type Ranges = Arc<[Range<usize>]>;

struct Claim {
    ranges: Ranges,
    /// The table has this weakly, and never upgrades it: that would make an ended borrow seem live.
    liveness: Arc<()>,
}

impl Claim {
    /// Also says whether any of them overlap.
    fn new<'a>(all: impl Iterator<Item = &'a Memory>) -> (Self, bool) {
        let mut ranges = Vec::from_iter(all.map(Memory::addresses).filter(|it| !it.is_empty()));
        let mut overlaps = false;
        ranges.sort_unstable_by_key(|it| it.start);
        ranges.dedup_by(|next, last| {
            overlaps |= next.start < last.end;
            (next.start <= last.end).then(|| last.end = last.end.max(next.end)).is_some()
        });
        (Self { ranges: ranges.into(), liveness: Arc::default() }, overlaps)
    }

    /// From its first address to its last.
    fn extent(&self) -> Option<Range<usize>> {
        Some(self.ranges.first()?.start..self.ranges.last()?.end)
    }
}

fn overlap<'a>(mut first: &'a [Range<usize>], mut second: &'a [Range<usize>]) -> bool {
    while let Some(range) = first.first() {
        // Galloping, so that the time grows with the shorter list, and is linear for two that interleave.
        let mut reach = 1;
        while second.get(reach).is_some_and(|it| it.end <= range.start) {
            reach *= 2;
        }
        second = &second
            [second[..reach.min(second.len())].partition_point(|it| it.end <= range.start)..];
        match second.first() {
            Some(other) if other.start < range.end => return true,
            _ => (first, second) = (second, &first[1..]),
        }
    }
    false
}

impl Borrow {
    pub fn new(_gil: Python<'_>, calls: Calls) -> PyResult<Self> {
        let mut this = Self { calls, _claims: None };
        if this.memory().next().is_some() {
            let claim = |access| Claim::new(this.memory().filter(|it| it.access() == access));
            let ((read, _), (written, overlaps)) = (claim(Access::Read), claim(Access::Write));
            if overlaps || overlap(&read.ranges, &written.ranges) {
                return Err(PyBufferError::new_err(
                    "a buffer to be filled overlaps another buffer of the same call or batch; \
                     give each its own memory, or use separate calls",
                ));
            }
            lock(&TABLE).add(&read, &written)?;
            this._claims = Some([read, written]);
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
    read: Claims,
    written: Claims,
}

impl Table {
    const fn new(process: u32) -> Self {
        Self { process, read: Claims::new(), written: Claims::new() }
    }

    fn add(&mut self, read: &Claim, written: &Claim) -> PyResult<()> {
        let process = process::id();
        if self.process != process {
            *self = Self::new(process);
        }
        if self.written.overlap(read) || self.written.overlap(written) || self.read.overlap(written)
        {
            return Err(PyBufferError::new_err(
                "the buffer overlaps one that another call is still using, and one of the \
                 two is to be filled; wait for that call, or use other memory",
            ));
        }
        self.read.add(read);
        self.written.add(written);
        Ok(())
    }
}

/// Claims, which may overlap. The borrows of some have ended.
struct Claims {
    /// The key is the start of the claim's extent, and a serial number.
    entries: BTreeMap<(usize, u64), (Ranges, Weak<()>)>,
    serial: u64,
    /// No extent is longer, which bounds how far back a search goes.
    longest: usize,
    /// The number of entries at which those that have ended are next removed.
    prune_at: usize,
}

impl Claims {
    const fn new() -> Self {
        Self { entries: BTreeMap::new(), serial: 0, longest: 0, prune_at: 0 }
    }

    /// Whether a live one overlaps this.
    fn overlap(&self, claim: &Claim) -> bool {
        claim.extent().is_some_and(|extent| {
            let near = (extent.start.saturating_sub(self.longest), 0)..(extent.end, 0);
            self.entries
                .range(near)
                .any(|(_, (ranges, by))| is_live(by) && overlap(ranges, &claim.ranges))
        })
    }

    fn add(&mut self, claim: &Claim) {
        let Some(extent) = claim.extent() else { return };
        if self.entries.len() >= self.prune_at {
            self.entries.retain(|_, (_, by)| is_live(by));
            let lengths =
                self.entries.values().map(|(all, _)| all[all.len() - 1].end - all[0].start);
            self.longest = lengths.max().unwrap_or(0);
            self.prune_at = 2 * self.entries.len() + 8;
        }
        self.serial += 1;
        self.longest = self.longest.max(extent.len());
        let entry = (claim.ranges.clone(), Arc::downgrade(&claim.liveness));
        self.entries.insert((extent.start, self.serial), entry);
    }
}

fn is_live(borrow: &Weak<()>) -> bool {
    let is_live = borrow.strong_count() > 0;
    // Pairs with the release in `Arc`'s drop: an ended borrow's accesses come before the next one's.
    atomic::fence(Ordering::Acquire);
    is_live
}
