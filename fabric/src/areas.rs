//! Memory of the caller's that a card may reach, so that bulk values need no copy.

use std::{
    collections::BTreeMap,
    fmt,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::tickets::lock;

type Owner = dyn AsMut<[u8]> + Send;

/// The memory behind one or more [`Registered`].
pub(crate) struct Area {
    #[cfg_attr(not(all(feature = "rdma", target_os = "linux")), expect(dead_code))]
    pub(crate) bytes: NonNull<[u8]>,
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    pub(crate) pins: crate::rdma::Pins,
    /// A box that nothing touches until it is dropped, so that its bytes stay borrowed.
    owner: NonNull<Owner>,
}

// SAFETY: the owner is `Send`, and the bytes are reached only through disjoint `Registered`.
unsafe impl Send for Area {}
// SAFETY: a shared `Area` gives access to neither.
unsafe impl Sync for Area {}

#[cfg(all(feature = "rdma", target_os = "linux"))]
impl Area {
    pub(crate) fn holds(&self, bytes: &[u8]) -> bool {
        let offset = bytes.as_ptr().addr().checked_sub(self.bytes.addr().get());
        offset.is_some_and(|it| it + bytes.len() <= self.bytes.len())
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        self.pins.clear();
        // SAFETY: it came from a box, and no `Registered` is left to use its bytes.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

/// One client's areas, by their first byte.
#[derive(Clone, Debug, Default)]
pub struct Areas {
    all: Arc<Mutex<BTreeMap<usize, Weak<Area>>>>,
    additions: Arc<AtomicU64>,
}

impl Areas {
    /// Takes some memory. It is known here until all of what this returns has been dropped.
    pub fn add(&self, memory: impl AsMut<[u8]> + Send + 'static) -> Registered {
        let mut owner = NonNull::from(Box::leak(Box::new(memory) as Box<Owner>));
        // SAFETY: the box was just leaked, and is not used again until the area is dropped.
        let bytes = NonNull::from(unsafe { owner.as_mut() }.as_mut());
        let area = Arc::new(Area {
            bytes,
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            pins: Default::default(),
            owner,
        });
        let mut areas = lock(&self.all);
        areas.retain(|_, area| area.strong_count() > 0);
        areas.insert(bytes.addr().get(), Arc::downgrade(&area));
        self.additions.fetch_add(1, Relaxed);
        Registered { _area: area, bytes }
    }

    /// How many areas have ever been added.
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    pub(crate) fn additions(&self) -> u64 {
        self.additions.load(Relaxed)
    }

    #[cfg(all(feature = "rdma", target_os = "linux"))]
    pub(crate) fn all(&self) -> Vec<Arc<Area>> {
        lock(&self.all).values().filter_map(Weak::upgrade).collect()
    }

    /// The area that holds all of some bytes.
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    pub(crate) fn holding(&self, bytes: &[u8]) -> Option<Arc<Area>> {
        let first = bytes.as_ptr().addr();
        let area = lock(&self.all).range(..=first).rev().find_map(|(_, area)| area.upgrade())?;
        area.holds(bytes).then_some(area)
    }
}

/// Memory that a client can get into and put from with no copy. It is used as a `[u8]`.
///
/// The memory is unpinned and dropped with the last part that was split off it.
pub struct Registered {
    _area: Arc<Area>,
    bytes: NonNull<[u8]>,
}

// SAFETY: it stands for a `&mut [u8]`.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}

impl Registered {
    /// Keeps the bytes before `at`, and returns the rest, which can go to another task. Panics if
    /// it has fewer.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        let (kept, rest) = self.split_at_mut(at);
        let (kept, bytes) = (NonNull::from(kept), NonNull::from(rest));
        self.bytes = kept;
        Self { _area: self._area.clone(), bytes }
    }
}

impl Deref for Registered {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the area keeps the bytes, and no other `Registered` has any of these.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Registered {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.bytes.as_mut() }
    }
}

impl AsRef<[u8]> for Registered {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Registered {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Registered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Registered({} bytes)", self.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_lasts_until_its_last_part_is_dropped() {
        struct Memory([u8; 8], Arc<()>);
        impl AsMut<[u8]> for Memory {
            fn as_mut(&mut self) -> &mut [u8] {
                assert_eq!(Arc::strong_count(&self.1), 2);
                &mut self.0
            }
        }
        let alive = Arc::new(());
        let mut first = Areas::default().add(Memory(*b"abcdefgh", alive.clone()));
        let mut second = first.split_off(3);
        second[0] = b'D';
        assert_eq!((&*first, &*second), (&b"abc"[..], &b"Defgh"[..]));
        drop(first);
        assert_eq!(Arc::strong_count(&alive), 2);
        drop(second);
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}
