//! The keys on which this client has left a write that "may have been applied".
//!
//! Such a write may be on the head alone, for any later write of the key to commit. A read of the
//! backups would not show it, and a caller that then wrote again would have its write applied twice.
//! So this client's calls on the key consult the head, until one of them has made the holders agree.

use std::{
    collections::HashMap,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use crate::state::lock;

/// The most bytes of keys that are kept. Beyond them every key counts as in doubt from then on,
/// which costs reads of the head and nothing else.
const MOST_BYTES: usize = 4 << 20;
/// About what the map adds to a key.
const ENTRY_BYTES: usize = 48;

/// Tells one write in doubt from a later one on the same key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Doubt(u64);

/// The keys on which a client has left a write in doubt.
#[derive(Debug, Default)]
pub struct Doubts {
    /// Whether any key is in doubt, so that the usual call takes no lock.
    has_any: AtomicBool,
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
struct Table {
    keys: HashMap<Box<[u8]>, Doubt>,
    bytes: usize,
    latest: Doubt,
    has_overflowed: bool,
}

impl Doubts {
    #[inline]
    pub(super) fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Acquire)
    }

    /// The latest write in doubt on a key.
    pub(super) fn on(&self, key: &[u8]) -> Option<Doubt> {
        self.has_any().then_some(())?;
        let table = lock(&self.table);
        table.keys.get(key).copied().or(table.has_overflowed.then_some(table.latest))
    }

    pub(super) fn add(&self, key: &[u8]) {
        let table = &mut *lock(&self.table);
        table.latest.0 += 1;
        if !table.has_overflowed && table.keys.insert(key.into(), table.latest).is_none() {
            table.bytes += key.len() + ENTRY_BYTES;
        }
        if table.bytes > MOST_BYTES {
            *table = Table { has_overflowed: true, ..Table::default() };
        }
        self.has_any.store(true, Ordering::Release);
    }

    /// Forgets a doubt that a call has settled, but no later one that arose while the call ran.
    pub(super) fn settle(&self, key: &[u8], doubt: Doubt) {
        let table = &mut *lock(&self.table);
        if table.keys.get(key) == Some(&doubt) {
            table.keys.remove(key);
            table.bytes -= key.len() + ENTRY_BYTES;
            self.has_any.store(!table.keys.is_empty(), Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubt_lasts_until_it_is_settled_and_too_many_put_every_key_in_doubt() {
        let doubts = Doubts::default();
        doubts.add(b"key");
        let first = doubts.on(b"key").unwrap();
        doubts.add(b"key");
        doubts.settle(b"key", first);
        doubts.settle(b"key", doubts.on(b"key").expect("the second write is still in doubt"));
        assert_eq!((doubts.on(b"key"), doubts.on(b"other")), (None, None));

        (0..MOST_BYTES / ENTRY_BYTES).for_each(|number| doubts.add(&number.to_le_bytes()));
        doubts.settle(b"other", doubts.on(b"other").unwrap());
        assert!(doubts.on(b"other").is_some() && lock(&doubts.table).keys.is_empty());
    }
}
