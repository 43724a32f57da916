//! A key's hash. Its high half picks the page; its low half the buckets and the fingerprint.

use std::hint::select_unpredictable;

use serde::{Deserialize, Serialize};

use super::Slot;
use crate::{Geometry, xxh3};

/// The hash of a key in one store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyHash(pub u64);

impl KeyHash {
    /// Hashes a key.
    #[inline]
    pub fn of(key: &[u8], geometry: &Geometry) -> Self {
        Self(xxh3::hash_key(key, geometry.shape().seed))
    }

    /// The first `depth` bits, of at most 32.
    #[inline]
    pub fn prefix(self, depth: u8) -> u64 {
        (self.0 >> 32) >> (32 - depth)
    }

    /// The key's fingerprint, which is never zero.
    #[inline]
    pub fn fingerprint(self, geometry: &Geometry) -> u16 {
        (self.0 as u16 & ((1 << geometry.shape().fingerprint_bits) - 1)).max(1)
    }

    /// The key's two buckets: different ones, and the same in a page of any depth. In format 1 they lie
    /// in the same 4 KiB, so that a CPU or a card translates one address for both.
    #[inline]
    pub fn buckets(self, geometry: &Geometry) -> [u8; 2] {
        const BITS: u32 = 32 - Slot::FINGERPRINT_BITS as u32;
        let buckets = u32::from(geometry.shape().buckets);
        let fraction = self.0 as u32 >> Slot::FINGERPRINT_BITS;
        if geometry.has_adjacent_buckets() {
            let first = ((fraction * (buckets - 1)) >> BITS) as u8;
            return [first, first + 1];
        }
        let scaled = fraction * buckets;
        let first = scaled >> BITS;
        // The page's header takes the place of one bucket.
        let border = if buckets < 33 { buckets } else { 31 };
        let (start, end) = select_unpredictable(first < border, (0, border), (border, buckets));
        let second = start + (((scaled & ((1 << BITS) - 1)) * (end - start - 1)) >> BITS);
        [first as u8, (second + u32::from(second >= first)) as u8]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Shape;

    #[test]
    fn keys_spread_evenly_over_two_different_buckets() {
        let geometry = Geometry::new(Shape::new(64 << 20, 5)).unwrap();
        let mut counts = [0; 63];
        for key in 0..315_000u32 {
            let [first, second] = KeyHash::of(&key.to_le_bytes(), &geometry).buckets(&geometry);
            assert!(first != second && (first < 31) == (second < 31));
            counts[usize::from(first)] += 1;
            counts[usize::from(second)] += 1;
        }
        assert!(counts.iter().all(|count| (9_600..10_400).contains(count)), "{counts:?}");
    }
}
