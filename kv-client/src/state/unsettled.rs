//! The keys whose writes have timed out on some lane of a session, and are still in flight.
//!
//! Nothing orders two lanes. A caller that was told "may have been applied" could read the old value
//! on another lane, write again, and have both writes land. So a call on such a key waits until the
//! batch has completed. If the session ends first, the node fences it before it admits the next.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering},
};

use layouts::index::KeyHash;

use super::sync::lock;

#[derive(Debug, Default)]
pub struct UnsettledWrites {
    /// Whether `keys` has any, so that the usual call takes no lock.
    has_any: AtomicBool,
    /// One entry for each write.
    keys: Mutex<Vec<KeyHash>>,
}

impl UnsettledWrites {
    #[inline(always)]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Acquire)
    }

    pub fn contains(&self, key: KeyHash) -> bool {
        lock(&self.keys).contains(&key)
    }

    pub fn add(&self, key: KeyHash) {
        let mut keys = lock(&self.keys);
        keys.push(key);
        self.has_any.store(true, Ordering::Release);
    }

    pub fn remove(&self, key: KeyHash) {
        let mut keys = lock(&self.keys);
        keys.iter().position(|&it| it == key).map(|index| keys.swap_remove(index));
        self.has_any.store(!keys.is_empty(), Ordering::Release);
    }
}
