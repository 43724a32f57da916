//! A record of the log.
//!
//! ```text
//! 0          8         16                 18           21
//! | checksum | version | key length - 1,  | value      | key | value | padding
//! |          |         | 4 bits of flags  | length     |
//! ```
//!
//! The checksum's high 48 bits are xxh3 of all that follows it. Its low 16 bits cover the rest of
//! the header alone, so that a head can be checked without its value, and garbage refused without
//! hashing it. The whole is XORed with the [`Stamp`]. No flag is defined, and each must be zero.

use xxhash_rust::xxh3::xxh3_64;

use crate::{Address, Stamp, Version, stamp::mix};

/// The size of the header.
pub const HEADER_BYTES: usize = 21;
/// The longest key.
pub const MAX_KEY_BYTES: usize = 4096;
/// The least room that a record takes.
pub const MIN_BYTES: u32 = 32;
const HEAD_CHECK: u64 = 0xffff;

/// The room that a record takes: exact to 16 bytes up to 1 KiB, then 16 steps to each doubling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeClass(pub(crate) u8);

impl SizeClass {
    /// The size of the largest class.
    pub const MAX_BYTES: u32 = 4 << 20;

    const BYTES: [u32; 256] = {
        let mut table = [0; 256];
        let mut class = 0;
        while class < 256 {
            table[class as usize] = match class {
                0..64 => (class + 1) * 16,
                _ => (17 + class % 16) << (class / 16 + 2),
            };
            class += 1;
        }
        table
    };

    /// The smallest class that holds a record, if any does.
    #[inline]
    pub fn of(key_bytes: usize, value_bytes: usize) -> Option<Self> {
        let last = key_bytes.checked_add(value_bytes)?.checked_add(HEADER_BYTES - 1)?;
        if last < 1024 {
            return Some(Self((last / 16) as u8));
        }
        let shift = last.ilog2() as usize - 4;
        u8::try_from((shift - 2) * 16 + (last >> shift) % 16).ok().map(Self)
    }

    /// The room that a record of this class takes.
    #[inline]
    pub fn bytes(self) -> u32 {
        Self::BYTES[usize::from(self.0)]
    }
}

/// Beyond 240 bytes xxh3 uses vectors, and only `twox_hash` picks the widest at run time.
#[inline(always)]
fn xxh3(bytes: &[u8]) -> u64 {
    if bytes.len() <= 240 { xxh3_64(bytes) } else { long_xxh3(bytes) }
}

#[inline(never)]
fn long_xxh3(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}

/// How many bytes to transfer for a record, or with no value for its head: whole words.
#[inline]
pub fn transfer_bytes(key_bytes: usize, value_bytes: usize) -> u32 {
    (HEADER_BYTES + key_bytes + value_bytes).next_multiple_of(8) as u32
}

/// Fills `out`, of [`transfer_bytes`], with a record that has a [`SizeClass`] and a valid key.
#[inline]
pub fn encode(out: &mut [u8], key: &[u8], value: &[u8], version: Version, stamp: Stamp) {
    let value_start = HEADER_BYTES + key.len();
    let end = value_start + value.len();
    let lengths = (key.len() as u64 - 1) | (value.len() as u64) << 16;
    let last_word = out.len() - 8;
    out[last_word..].fill(0);
    out[8..16].copy_from_slice(&u64::from(version).to_le_bytes());
    out[16..24].copy_from_slice(&lengths.to_le_bytes());
    out[HEADER_BYTES..value_start].copy_from_slice(key);
    out[value_start..end].copy_from_slice(value);
    let checksum = xxh3(&out[8..end]) & !HEAD_CHECK | mix(version.into(), lengths) & HEAD_CHECK;
    out[..8].copy_from_slice(&(checksum ^ stamp.0).to_le_bytes());
}

/// Makes a copy of a record valid in a new place. A damaged record stays damaged.
#[inline]
pub fn restamp(record: &mut [u8], from: Stamp, to: Stamp) {
    if let Some(checksum) = record.first_chunk_mut::<8>() {
        *checksum = (u64::from_le_bytes(*checksum) ^ from.0 ^ to.0).to_le_bytes();
    }
}

/// A record's header as it was read. Nothing in it is known to be true.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    checksum: u64,
    version: u64,
    lengths: u64,
}

impl Header {
    /// Reads the header at the start of `bytes`, which must hold three words.
    #[inline]
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (&[checksum, version, lengths, ..], _) = bytes.as_chunks::<8>() else { return None };
        Some(Self {
            checksum: u64::from_le_bytes(checksum),
            version: u64::from_le_bytes(version),
            lengths: u64::from_le_bytes(lengths) & ((1 << 40) - 1),
        })
    }

    /// The version of the write.
    #[inline]
    pub fn version(&self) -> Version {
        self.version.into()
    }

    /// The length of the key.
    #[inline]
    pub fn key_bytes(&self) -> usize {
        (self.lengths & 0xfff) as usize + 1
    }

    /// The length of the value.
    #[inline]
    pub fn value_bytes(&self) -> usize {
        (self.lengths >> 16) as usize
    }

    /// The key, if `record` reaches that far.
    #[inline]
    pub fn key<'a>(&self, record: &'a [u8]) -> Option<&'a [u8]> {
        record.get(HEADER_BYTES..HEADER_BYTES + self.key_bytes())
    }

    /// Whether the header passes its own 16-bit check.
    #[inline]
    pub fn is_sound(&self, stamp: Stamp) -> bool {
        (self.checksum ^ stamp.0 ^ mix(self.version, self.lengths)) & HEAD_CHECK == 0
            && self.lengths & 0xf000 == 0
    }
}

/// A record that has passed its checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// The version of the write.
    pub version: Version,
    /// The key.
    pub key: &'a [u8],
    /// The value.
    pub value: &'a [u8],
}

impl<'a> Record<'a> {
    /// The record at the start of `bytes`, if it is whole and was written for this stamp.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8], stamp: Stamp) -> Option<Self> {
        let header = Header::read(bytes).filter(|header| header.is_sound(stamp))?;
        let covered = bytes.get(8..HEADER_BYTES + header.key_bytes() + header.value_bytes())?;
        let (key, value) = covered[HEADER_BYTES - 8..].split_at(header.key_bytes());
        let sound = (xxh3(covered) ^ header.checksum ^ stamp.0) & !HEAD_CHECK == 0;
        sound.then_some(Self { version: header.version(), key, value })
    }
}

/// The key of a record in which one bit of the key or of its length has flipped: the one with which
/// the record passes its checksum. Only keys that `is_plausible` are put to that test.
#[cold]
pub fn recover_key(
    record: &[u8],
    stamp: Stamp,
    is_plausible: impl Fn(&[u8]) -> bool,
) -> Option<Vec<u8>> {
    let key_end = record.len().min(HEADER_BYTES + Header::read(record)?.key_bytes());
    let mut copy = record.to_vec();
    for byte in (16..18).chain(HEADER_BYTES..key_end) {
        for bit in 0..8 {
            copy[byte] = record[byte] ^ 1 << bit;
            if Header::read(&copy)?.key(&copy).is_some_and(&is_plausible)
                && let Some(sound) = Record::parse(&copy, stamp)
            {
                return Some(sound.key.to_vec());
            }
        }
        copy[byte] = record[byte];
    }
    None
}

/// What a walk through a segment finds at one offset.
#[derive(Debug, PartialEq, Eq)]
pub enum Found<'a> {
    /// A sound record, which takes this much room.
    Record(Record<'a>, u32),
    /// Perhaps a record; this many bytes are needed to tell.
    Cut(u32),
    /// No record starts here. One may start [`Address::ALIGN`] bytes on.
    Gap,
}

impl<'a> Found<'a> {
    /// Looks at the start of `bytes`, the first of `left` bytes that the segment has in use.
    #[inline]
    pub fn at(bytes: &'a [u8], left: u32, stamp: Stamp) -> Self {
        let room = match Header::read(bytes) {
            None => Some(MIN_BYTES),
            Some(header) if header.is_sound(stamp) => {
                SizeClass::of(header.key_bytes(), header.value_bytes()).map(SizeClass::bytes)
            }
            Some(_) => None,
        };
        match room.filter(|&room| room <= left) {
            None => Self::Gap,
            Some(room) if room as usize > bytes.len() => Self::Cut(room),
            Some(room) => Record::parse(bytes, stamp).map_or(Self::Gap, |r| Self::Record(r, room)),
        }
    }
}

/// Where the last sound record of a whole segment ends. `stamp` is given an offset.
pub fn end_of_last(segment: &[u8], stamp: impl Fn(u32) -> Stamp) -> u32 {
    let (mut offset, mut end) = (0, 0);
    while let Some(rest) = segment.get(offset as usize..).filter(|rest| !rest.is_empty()) {
        if let Found::Record(_, room) = Found::at(rest, rest.len() as u32, stamp(offset)) {
            offset += room;
            end = offset;
        } else {
            offset += Address::ALIGN;
        }
    }
    end
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Epoch;

    fn stamp(offset: u32, generation: u64) -> Stamp {
        Stamp::new(7, Address(offset.into()), Epoch(generation))
    }

    fn encoded(key: &[u8], value: &[u8], stamp: Stamp) -> Vec<u8> {
        let mut out = vec![0xff; transfer_bytes(key.len(), value.len()) as usize];
        encode(&mut out, key, value, 9.into(), stamp);
        out
    }

    #[test]
    fn each_size_gets_the_smallest_class_that_holds_it() {
        for class in 1..=255 {
            let (below, bytes) = (SizeClass(class - 1).bytes(), SizeClass(class).bytes());
            for size in [(below as usize + 1).max(HEADER_BYTES), bytes as usize] {
                assert_eq!(SizeClass::of(0, size - HEADER_BYTES), Some(SizeClass(class)));
            }
        }
        assert_eq!(SizeClass(255).bytes(), SizeClass::MAX_BYTES);
        assert_eq!(SizeClass::of(1, SizeClass::MAX_BYTES as usize - HEADER_BYTES), None);
        assert_eq!(SizeClass::of(1, usize::MAX), None);
    }

    #[test]
    fn the_extremes_of_key_and_value_come_back() {
        for (key, value) in [(&[1][..], &[][..]), (&[2; MAX_KEY_BYTES], &[3; 70_000])] {
            let bytes = encoded(key, value, stamp(0, 0));
            let record = Record::parse(&bytes, stamp(0, 0));
            assert_eq!(record, Some(Record { version: 9.into(), key, value }));
        }
    }

    #[test]
    fn any_flipped_bit_fails_the_checksum() {
        let bytes = encoded(b"key", b"8 bytes.", stamp(0, 0));
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Record::parse(&damaged, stamp(0, 0)), None, "bit {bit}");
        }
    }

    #[test]
    fn a_key_is_recovered_from_one_flipped_bit_and_is_not_guessed_from_two() {
        let bytes = encoded(b"key", b"8 bytes.", stamp(0, 0));
        for bit in (16 * 8..18 * 8).chain(HEADER_BYTES * 8..(HEADER_BYTES + 3) * 8) {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(recover_key(&damaged, stamp(0, 0), |_| true).unwrap(), b"key", "bit {bit}");
            damaged[30] ^= 1;
            assert_eq!(recover_key(&damaged, stamp(0, 0), |_| true), None, "bit {bit}");
        }
    }

    #[test]
    fn a_record_passes_only_where_and_when_it_was_stamped() {
        let mut bytes = encoded(b"key", b"value", stamp(0, 0));
        assert!(Record::parse(&bytes, stamp(16, 0)).is_none());
        assert!(Record::parse(&bytes, stamp(0, 1)).is_none());
        restamp(&mut bytes, stamp(0, 0), stamp(16, 1));
        assert!(Record::parse(&bytes, stamp(16, 1)).is_some());
    }

    #[test]
    fn the_last_record_is_found_past_a_gap_and_before_stale_bytes() {
        let mut segment = vec![0; 512];
        for (offset, generation) in [(0, 2), (96, 2), (256, 1)] {
            let record = encoded(b"key", b"value", stamp(offset, generation));
            segment[offset as usize..][..record.len()].copy_from_slice(&record);
        }
        assert_eq!(end_of_last(&segment, |offset| stamp(offset, 2)), 128);
        assert_eq!(end_of_last(&segment, |offset| stamp(offset, 3)), 0);
    }
}
