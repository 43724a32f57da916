//! Looks through a key's two buckets at once.

use super::Slot;

/// The most slots that a bucket can have.
pub const MAX_BUCKET_SLOTS: usize = 16;
const FULL_BUCKET_BYTES: usize = MAX_BUCKET_SLOTS * 8;

/// A set of slots in a key's two buckets: 16 bits for the first, then 16 for the second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlotSet(u32);

impl SlotSet {
    /// No slot.
    pub const NONE: Self = Self(0);

    /// Whether the set has no slot.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Some one slot of the set, or none of an empty one.
    #[inline]
    pub fn any(self) -> Self {
        Self(self.0 & self.0.wrapping_neg())
    }

    /// The slot that comes first in probe order: A0 B0 A1 B1 and so on.
    #[inline]
    pub fn first_in_probe_order(self) -> Self {
        let (first, second) = (self.0 as u16, (self.0 >> 16) as u16);
        let in_first = first.trailing_zeros() <= second.trailing_zeros();
        Self(if in_first { self.0 } else { self.0 & !0xffff }).any()
    }

    /// The slots in either set.
    #[inline]
    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The slots in this set alone.
    #[inline]
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// For a set of one slot: which of the two buckets, and the byte offset in it.
    #[inline]
    pub fn locate(self) -> (usize, u32) {
        let bit = self.0.trailing_zeros();
        ((bit as usize / 16) % 2, bit % 16 * 8)
    }

    /// For a set of one slot: its word.
    #[inline]
    pub fn word(self, buckets: [&[u8]; 2]) -> Slot {
        let (bucket, offset) = self.locate();
        let bytes = if bucket == 0 { buckets[0] } else { buckets[1] };
        let word = bytes.get(offset as usize..).and_then(|rest| rest.first_chunk());
        word.map_or(Slot::DEAD, |word| Slot(u64::from_le_bytes(*word)))
    }
}

/// What two buckets hold for one fingerprint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BucketScan {
    /// The slots with that fingerprint, whatever their flags.
    pub matching: SlotSet,
    /// The slots that are empty and not frozen.
    pub empty: SlotSet,
    /// Whether any slot is frozen.
    pub frozen: bool,
}

impl BucketScan {
    /// Examines both buckets whole.
    #[inline]
    pub fn of(buckets: [&[u8]; 2], fingerprint: u16) -> Self {
        match (buckets[0].try_into(), buckets[1].try_into()) {
            (Ok(first), Ok(second)) => Self::of_full_size([first, second], fingerprint),
            _ => Self::slot_by_slot(buckets, fingerprint),
        }
    }

    fn slot_by_slot(buckets: [&[u8]; 2], fingerprint: u16) -> Self {
        let mut scan = Self::default();
        for (bucket, base) in buckets.into_iter().zip([0, 16]) {
            for (word, bit) in bucket.as_chunks().0.iter().zip(base..base + 16) {
                let slot = Slot(u64::from_le_bytes(*word));
                scan.matching.0 |= u32::from(slot.fingerprint() == fingerprint) << bit;
                scan.empty.0 |= u32::from(slot.tag() == 0) << bit;
                scan.frozen |= slot.is_frozen();
            }
        }
        scan
    }

    #[cfg(not(target_arch = "x86_64"))]
    #[inline]
    fn of_full_size([first, second]: [&[u8; FULL_BUCKET_BYTES]; 2], fingerprint: u16) -> Self {
        Self::slot_by_slot([first, second], fingerprint)
    }

    /// Packs each slot's top 16 bits into SSE2 vectors, which every x86-64 has.
    #[cfg(target_arch = "x86_64")]
    #[inline]
    fn of_full_size(buckets: [&[u8; FULL_BUCKET_BYTES]; 2], fingerprint: u16) -> Self {
        use safe_arch::*;

        let bits = |low, high| move_mask_i8_m128i(pack_i16_to_i8_m128i(low, high)) as u32;
        let mask = set_splat_i16_m128i(Slot::FINGERPRINT_MASK as i16);
        let wanted = set_splat_i16_m128i(fingerprint as i16);
        let matching = |tags| cmp_eq_mask_i16_m128i(tags & mask, wanted);
        let empty = |tags| cmp_eq_mask_i16_m128i(tags, zeroed_m128i());

        let mut scan = Self::default();
        for (bucket, base) in buckets.into_iter().zip([0, 16]) {
            let pairs = bucket.as_chunks::<16>().0;
            let load = |pair: usize| cast_to_m128_from_m128i(load_unaligned_m128i(&pairs[pair]));
            let four = |pair| {
                let high_halves =
                    shuffle_abi_f32_all_m128::<0b11_01_11_01>(load(pair), load(pair + 1));
                shr_imm_i32_m128i::<16>(cast_to_m128i_from_m128(high_halves))
            };
            let low = pack_i32_to_i16_m128i(four(0), four(2));
            let high = pack_i32_to_i16_m128i(four(4), four(6));
            scan.matching.0 |= bits(matching(low), matching(high)) << base;
            scan.empty.0 |= bits(empty(low), empty(high)) << base;
            scan.frozen |= bits(low, high) != 0;
        }
        scan
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vectors_agree_with_the_plain_loop() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let mut word = || match rng.u8(..40) {
                0 => Slot(rng.u64(..)).frozen().0,
                1..10 => 0,
                10..14 => Slot::DEAD.0,
                _ => rng.u64(..) & 0x6003_ffff_ffff_ffff,
            };
            let bytes: Vec<u8> = (0..32).flat_map(|_| word().to_le_bytes()).collect();
            let buckets = [&bytes[..128], &bytes[128..]];
            assert_eq!(BucketScan::of(buckets, 2), BucketScan::slot_by_slot(buckets, 2));
        }
    }

    #[test]
    fn probe_order_alternates_between_the_buckets() {
        let first = |a: u32, b: u32| SlotSet(a | b << 16).first_in_probe_order().locate();
        assert_eq!(first(0b1100, 0b1100), (0, 16));
        assert_eq!(first(0b1100, 0b1110), (1, 8));
        assert_eq!(first(0, 0b1000), (1, 24));
        assert_eq!(first(0b1000, 0), (0, 24));
    }
}
