//! A record of the log.
//!
//! ```text
//! 0          8         16                 18       21
//! | checksum | version | key length - 1,  | body   | expiry? | size? | owner? | key | body | padding
//! |          |         | 4 bits of flags  | length |
//! ```
//!
//! The body is the value, unless the record is [bulk](Size). The checksum's high 48 bits are xxh3
//! of all that follows it, but for a bulk value's own bytes. Its low 16 bits cover what comes before
//! the key, so that a head can be checked without its body, and garbage refused without hashing it.
//! The whole is XORed with the [`Stamp`]. In format 2 its highest byte is the [`Mark`] instead.

mod bulk;
mod class;
mod head;
mod mark;
mod spread;
mod walk;

pub use self::{
    bulk::{LEAST_BLOCKS_BYTES, MAX_VALUE_BYTES, Manifest, Size},
    class::SizeClass,
    head::{Division, Head},
    mark::Mark,
    spread::{Spread, Stored, Summing},
    walk::{Found, sound_records, unnamed_room},
};
pub use crate::xxh3::Sum;
use crate::{Geometry, Moment, Stamp, Version, stamp::mix, xxh3};

/// The size of the header, without its optional words.
pub const HEADER_BYTES: usize = 21;
/// The size of all the optional words.
pub const OPTIONAL_BYTES: usize = 24;
/// The longest key.
pub const MAX_KEY_BYTES: usize = 4096;
/// The least room that a record takes.
pub const MIN_BYTES: u32 = 32;
const HEAD_CHECK: u64 = 0xffff;
const FLAGS: u64 = 0xf000;
const EXPIRES: u64 = 0x1000;
const BULK: u64 = 0x2000;
const OWNED: u64 = 0x4000;

/// How many bytes to transfer for a header and this many more: whole words.
#[inline]
pub fn transfer_bytes(more_bytes: usize) -> u32 {
    (HEADER_BYTES + more_bytes).next_multiple_of(8) as u32
}

/// Makes a copy of a record valid in a new place, and unmarked. A damaged record stays damaged.
#[inline]
pub fn restamp(record: &mut [u8], from: Stamp, to: Stamp) {
    if let Some(checksum) = record.first_chunk_mut::<8>() {
        *checksum =
            ((u64::from_le_bytes(*checksum) ^ from.bits) & !to.mark ^ to.bits).to_le_bytes();
    }
}

/// All of a record that comes before its key. Of one that was read, nothing is known to be true.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    checksum: u64,
    version: u64,
    lengths: u64,
    expiry: Moment,
    size: u64,
    owner: u64,
}

impl Header {
    /// The header of no record.
    pub const NONE: Self =
        Self { checksum: 0, version: 0, lengths: 0, expiry: Moment::NEVER, size: 0, owner: 0 };

    /// The header of a record that has a [`SizeClass`] and a valid key.
    #[inline]
    pub fn new(key_bytes: usize, body_bytes: usize, expiry: Moment, size: Option<Size>) -> Self {
        let flags = if expiry == Moment::NEVER { 0 } else { EXPIRES } | size.map_or(0, |_| BULK);
        let lengths = (key_bytes as u64 - 1) | flags | (body_bytes as u64) << 16;
        Self { lengths, expiry, size: size.map_or(0, Size::to_word), ..Self::NONE }
    }

    /// For a large value whose version is not the one under which its segments were granted.
    pub fn owned_by(self, owner: Version) -> Self {
        Self { lengths: self.lengths | OWNED, owner: owner.into(), ..self }
    }

    /// Reads the header at the start of `bytes`, if they hold three words and all of it.
    #[inline(always)]
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (&[checksum, version, lengths, ..], _) = bytes.as_chunks::<8>() else { return None };
        let mut header = Self {
            checksum: u64::from_le_bytes(checksum),
            version: u64::from_le_bytes(version),
            lengths: u64::from_le_bytes(lengths) & ((1 << 40) - 1),
            ..Self::NONE
        };
        if header.lengths & FLAGS != 0 {
            let mut words = bytes[HEADER_BYTES..].as_chunks().0.iter().copied();
            if header.lengths & EXPIRES != 0 {
                header.expiry = Moment(u64::from_le_bytes(words.next()?));
            }
            if header.lengths & BULK != 0 {
                header.size = u64::from_le_bytes(words.next()?);
            }
            if header.lengths & OWNED != 0 {
                header.owner = u64::from_le_bytes(words.next()?);
            }
        }
        Some(header)
    }

    /// The version of the write.
    #[inline]
    pub fn version(&self) -> Version {
        self.version.into()
    }

    /// The version by which the node knows its whole segments.
    pub fn owner(&self) -> Version {
        if self.lengths & OWNED == 0 { self.version } else { self.owner }.into()
    }

    /// When the key ends.
    #[inline]
    pub fn expiry(&self) -> Moment {
        self.expiry
    }

    /// How the value is divided, if the record is bulk.
    #[inline]
    pub fn size(&self) -> Option<Size> {
        (self.lengths & BULK != 0).then(|| Size::from_word(self.size))
    }

    /// Whether its value has memory outside the record.
    #[inline]
    pub fn is_large(&self) -> bool {
        self.size().is_some_and(Size::is_large)
    }

    /// What the body says, if the record is a head that a client could have written.
    pub fn head<'a>(&self, body: &'a [u8], geometry: &Geometry) -> Option<Head<'a>> {
        self.size().filter(|it| it.is_in_blocks() && self.is_possible(geometry))?;
        let division = Division::of(self.key_bytes(), self.value_bytes(), geometry);
        Head::parse(body, division, self.value_bytes(), geometry)
    }

    /// The length of the value.
    #[inline]
    pub fn value_bytes(&self) -> usize {
        self.size().map_or(self.body_bytes(), |size| size.value_bytes as usize)
    }

    /// Where the key starts.
    #[inline]
    pub fn key_start(&self) -> usize {
        if self.lengths & FLAGS == 0 {
            return HEADER_BYTES;
        }
        // Each nibble of the constant is the count of the bits in its own number.
        HEADER_BYTES + (0x3221_2110 >> (self.lengths >> 10 & 28) & 3) * 8
    }

    /// Where the key ends and the body starts.
    #[inline]
    pub fn key_end(&self) -> usize {
        self.key_start() + self.key_bytes()
    }

    /// Where the bytes that the checksum covers end. A bulk value's own bytes start there.
    #[inline]
    pub fn covered_end(&self) -> usize {
        let manifest_bytes = |size: Size| size.manifest_bytes(self.key_bytes());
        self.key_end()
            + self.size().filter(|it| !it.is_in_blocks()).map_or(self.body_bytes(), manifest_bytes)
    }

    /// Where the body ends.
    #[inline]
    pub fn end(&self) -> usize {
        self.key_end() + self.body_bytes()
    }

    /// The class of its record.
    #[inline]
    pub fn class(&self) -> Option<SizeClass> {
        SizeClass::of(0, self.end() - HEADER_BYTES)
    }

    /// The key, if `record` reaches that far.
    #[inline]
    pub fn key<'a>(&self, record: &'a [u8]) -> Option<&'a [u8]> {
        record.get(self.key_start()..self.key_end())
    }

    /// Whether the header passes its own 16-bit check.
    #[inline(always)]
    pub fn is_sound(&self, stamp: Stamp) -> bool {
        (self.checksum ^ stamp.bits ^ self.check()) & HEAD_CHECK == 0
            && self.lengths & FLAGS & !(EXPIRES | BULK | OWNED) == 0
    }

    /// Its mark, if it [is sound](Self::is_sound).
    #[inline(always)]
    pub fn mark(&self, stamp: Stamp) -> Mark {
        Mark::of(self.checksum, stamp)
    }

    /// Whether a client could have written a record with these lengths.
    pub fn is_possible(&self, geometry: &Geometry) -> bool {
        let (key, value) = (self.key_bytes(), self.value_bytes());
        value <= Size::limit(key, geometry).max(geometry.segment_bytes() as usize)
            && Size::of(key, value, geometry) == self.size()
            && self.size().is_none_or(|size| {
                size.is_in_blocks() || size.body_bytes(key, geometry) == self.body_bytes()
            })
    }

    /// Fills `out` with the record, as far as `body` goes: at least to [`Self::covered_end`]. It
    /// must end within 16 bytes after `body` does.
    #[inline(always)]
    pub fn encode(self, out: &mut [u8], key: &[u8], body: &[u8], version: Version, at: Stamp) {
        let header = self.lay_out(out, key, body, version);
        header.seal(out, xxh3::hash(&out[8..header.covered_end()]), at);
    }

    /// Like [`Self::encode`], but for the checksum, and `body` may end anywhere.
    #[inline(always)]
    pub fn lay_out(mut self, out: &mut [u8], key: &[u8], body: &[u8], version: Version) -> Self {
        self.version = version.into();
        let last_words = out.len() - 16;
        out[last_words..].fill(0);
        out[8..16].copy_from_slice(&self.version.to_le_bytes());
        out[16..24].copy_from_slice(&self.lengths.to_le_bytes());
        if self.lengths & FLAGS != 0 {
            let words = [(EXPIRES, self.expiry.0), (BULK, self.size), (OWNED, self.owner)];
            let present = words.into_iter().filter(|&(flag, _)| self.lengths & flag != 0);
            for (place, (_, word)) in out[HEADER_BYTES..].chunks_exact_mut(8).zip(present) {
                place.copy_from_slice(&word.to_le_bytes());
            }
        }
        let (key_start, key_end) = (self.key_start(), self.key_end());
        out[key_start..key_end].copy_from_slice(key);
        out[key_end..][..body.len()].copy_from_slice(body);
        self
    }

    /// Gives a record that was laid out its checksum. `sum` is of all that follows its first word.
    #[inline(always)]
    pub fn seal(&self, out: &mut [u8], sum: u64, at: Stamp) {
        let checksum = sum & !HEAD_CHECK | self.check() & HEAD_CHECK;
        out[..8].copy_from_slice(&(checksum & !at.mark ^ at.bits).to_le_bytes());
    }

    /// Whether a record that was read was sealed with this sum.
    #[inline(always)]
    pub fn has_sum(&self, sum: u64, at: Stamp) -> bool {
        (sum ^ self.checksum ^ at.bits) & !(HEAD_CHECK | at.mark) == 0
    }

    /// The record as far as `body` goes, without its checksum.
    pub fn front(self, key: &[u8], body: &[u8], version: Version) -> (Self, Vec<u8>) {
        let mut out = vec![0; (self.key_end() + body.len()).next_multiple_of(8)];
        let header = self.lay_out(&mut out, key, body, version);
        out.truncate(self.key_end() + body.len());
        (header, out)
    }

    #[inline]
    fn key_bytes(&self) -> usize {
        (self.lengths & 0xfff) as usize + 1
    }

    #[inline]
    fn body_bytes(&self) -> usize {
        (self.lengths >> 16) as usize
    }

    #[inline(always)]
    fn check(&self) -> u64 {
        let fixed = mix(self.version, self.lengths);
        match self.lengths & FLAGS {
            0 => fixed,
            _ => [self.expiry.0, self.size, self.owner].into_iter().fold(fixed, mix),
        }
    }
}

/// A record that has passed its checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// Its header.
    pub header: Header,
    /// The key.
    pub key: &'a [u8],
    /// The value, or the manifest of a bulk one.
    pub body: &'a [u8],
}

impl<'a> Record<'a> {
    /// The record at the start of `bytes`, if all that its checksum covers is there, and was
    /// written for this stamp.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8], stamp: Stamp) -> Option<Self> {
        let header = Header::read(bytes).filter(|header| header.is_sound(stamp))?;
        let covered = bytes.get(8..header.covered_end())?;
        let (key, body) = covered[header.key_start() - 8..].split_at(header.key_bytes());
        header.has_sum(xxh3::hash(covered), stamp).then_some(Self { header, key, body })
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
    let key =
        Header::read(record).map_or(0..0, |it| it.key_start()..record.len().min(it.key_end()));
    let mut copy = record.to_vec();
    for byte in (16..record.len().min(18)).chain(key) {
        for bit in 0..8 {
            copy[byte] = record[byte] ^ 1 << bit;
            if Header::read(&copy).and_then(|it| it.key(&copy)).is_some_and(&is_plausible)
                && let Some(sound) = Record::parse(&copy, stamp)
            {
                return Some(sound.key.to_vec());
            }
        }
        copy[byte] = record[byte];
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Address, Epoch};

    pub fn stamp(offset: u32, generation: u64) -> Stamp {
        Stamp::new(7, Address(offset.into()), Epoch(generation), false)
    }

    pub fn encoded(key: &[u8], value: &[u8], expiry: Moment, stamp: Stamp) -> Vec<u8> {
        let header = Header::new(key.len(), value.len(), expiry, None);
        let mut out = vec![0xff; header.end().next_multiple_of(8)];
        header.encode(&mut out, key, value, 9.into(), stamp);
        out
    }

    #[test]
    fn the_extremes_of_key_and_value_come_back() {
        for (key, value) in [(&[1][..], &[][..]), (&[2; MAX_KEY_BYTES], &[3; 70_000])] {
            for expiry in [Moment::NEVER, Moment(0), Moment(u64::MAX - 1)] {
                let bytes = encoded(key, value, expiry, stamp(0, 0));
                let Record { header, key: k, body } = Record::parse(&bytes, stamp(0, 0)).unwrap();
                assert_eq!(
                    (header.version(), header.expiry(), k, body),
                    (9.into(), expiry, key, value)
                );
            }
        }
    }

    #[test]
    fn any_flipped_bit_fails_the_checksum_and_one_before_the_key_fails_the_header() {
        for expiry in [Moment::NEVER, Moment(5)] {
            let bytes = encoded(b"key", b"8 bytes.", expiry, stamp(0, 0));
            let header = 8..Header::read(&bytes).unwrap().key_start();
            for bit in 0..bytes.len() * 8 {
                let mut damaged = bytes.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(Record::parse(&damaged, stamp(0, 0)), None, "bit {bit}");
                let is_sound = Header::read(&damaged).is_some_and(|it| it.is_sound(stamp(0, 0)));
                assert!(!is_sound || !header.contains(&(bit / 8)), "bit {bit}");
            }
        }
    }

    #[test]
    fn a_mark_leaves_a_record_sound_and_damage_to_it_reads_as_marked() {
        let [here, there] = [0, 16].map(|at| Stamp::new(7, Address(at), Epoch(1), true));
        let mut bytes = encoded(b"key", b"8 bytes.", Moment::NEVER, here);
        let mark = |bytes: &[u8], at| Record::parse(bytes, at).map(|it| it.header.mark(at));
        assert_eq!(mark(&bytes, here), Some(Mark::Unmarked));
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(mark(&damaged, here), (bit / 8 == 7).then_some(Mark::Marked), "bit {bit}");
        }
        bytes[7] = Mark::Unnamed.byte(here);
        assert_eq!(
            (mark(&bytes, here), unnamed_room(&bytes, here)),
            (Some(Mark::Unnamed), Some(32))
        );
        restamp(&mut bytes, here, there);
        assert_eq!(
            (mark(&bytes, there), unnamed_room(&bytes, there)),
            (Some(Mark::Unmarked), None)
        );
    }

    #[test]
    fn a_large_value_has_an_owner_apart_from_its_version_only_if_it_is_given_one() {
        let size = Size { value_bytes: 1 << 20, segments: 1 };
        for expiry in [Moment::NEVER, Moment(5)] {
            let plain = Header::new(3, size.manifest_bytes(3), expiry, Some(size));
            for (header, owner) in [(plain, 9), (plain.owned_by(4.into()), 4)] {
                let (mut out, manifest) = (vec![0; header.end()], vec![7; size.manifest_bytes(3)]);
                header.encode(&mut out, b"key", &manifest, 9.into(), stamp(0, 0));
                let Record { header, key, .. } = Record::parse(&out, stamp(0, 0)).unwrap();
                assert_eq!((header.version(), header.owner()), (9.into(), owner.into()));
                assert_eq!(
                    (header.expiry(), header.size(), key),
                    (expiry, Some(size), &b"key"[..])
                );
            }
        }
    }

    #[test]
    fn a_key_is_recovered_from_one_flipped_bit_and_is_not_guessed_from_two() {
        let bytes = encoded(b"key", b"8 bytes.", Moment::NEVER, stamp(0, 0));
        for bit in (16 * 8..18 * 8).chain(HEADER_BYTES * 8..(HEADER_BYTES + 3) * 8) {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(recover_key(&damaged, stamp(0, 0), |_| true).unwrap(), b"key", "bit {bit}");
            damaged[30] ^= 1;
            assert_eq!(recover_key(&damaged, stamp(0, 0), |_| true), None, "bit {bit}");
        }
    }

    #[test]
    fn lengths_that_no_client_writes_are_known() {
        let geometry = Geometry::new(crate::Shape::new(1 << 30, 1)).unwrap();
        let size = Size::of(3, 5 << 20, &geometry).unwrap();
        let is_possible =
            |body, size| Header::new(3, body, Moment::NEVER, size).is_possible(&geometry);
        assert!(is_possible(100, None) && is_possible(size.body_bytes(3, &geometry), Some(size)));
        assert!(!is_possible((4 << 20) - 24, None) && !is_possible(0, Some(size)));
        assert!(!is_possible(0, Some(Size { value_bytes: u32::MAX, segments: u32::MAX })));
    }

    #[test]
    fn a_record_passes_only_where_and_when_it_was_stamped() {
        let mut bytes = encoded(b"key", b"value", Moment::NEVER, stamp(0, 0));
        assert!(Record::parse(&bytes, stamp(16, 0)).is_none());
        assert!(Record::parse(&bytes, stamp(0, 1)).is_none());
        restamp(&mut bytes, stamp(0, 0), stamp(16, 1));
        assert!(Record::parse(&bytes, stamp(16, 1)).is_some());
    }
}
