//! The records that a run adds. A record may be chosen only once it and all before it are stored.
//!
//! Each driver counts the loaded records and then its own inserts. [`Inserts::records`] interleaves
//! those with the other drivers', so no two insert the same key and none reads another's too early.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::config::Share;

/// Shared by a driver's threads.
pub struct Inserts {
    loaded: u64,
    client: Share,
    next: AtomicU64,
    existing: AtomicU64,
    /// Inserts that ended before an earlier one did.
    early: Mutex<BinaryHeap<Reverse<u64>>>,
}

impl Inserts {
    pub fn new(loaded: u64, client: Share) -> Self {
        Self {
            loaded,
            client,
            next: loaded.into(),
            existing: loaded.into(),
            early: Mutex::default(),
        }
    }

    /// The position of a new record.
    pub fn begin(&self) -> u64 {
        self.next.fetch_add(1, Ordering::Relaxed)
    }

    /// Notes that the insert at `position` is over.
    pub fn end(&self, position: u64) {
        let mut early = self.early.lock().unwrap_or_else(PoisonError::into_inner);
        let mut existing = self.existing.load(Ordering::Relaxed);
        early.push(Reverse(position));
        while early.peek() == Some(&Reverse(existing)) {
            early.pop();
            existing += 1;
        }
        self.existing.store(existing, Ordering::Release);
    }

    /// How many positions may be chosen.
    #[inline]
    pub fn existing(&self) -> u64 {
        self.existing.load(Ordering::Acquire)
    }

    /// Turns positions into the indexes of their records.
    #[inline]
    pub fn records(&self, positions: &mut [u64]) {
        let Self { loaded, client, .. } = *self;
        if client.of > 1 {
            for position in positions.iter_mut().filter(|position| **position >= loaded) {
                *position = loaded + (*position - loaded) * client.of + client.index;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_exists_only_when_all_before_it_do() {
        let inserts = Inserts::new(10, Share { index: 0, of: 1 });
        let [first, second, third] = [(); 3].map(|()| inserts.begin());
        for (position, existing) in [(third, 10), (first, 11), (second, 13)] {
            inserts.end(position);
            assert_eq!(inserts.existing(), existing);
        }
    }
}
