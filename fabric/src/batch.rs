//! A list of verbs and the memory for their data, used again round after round.

use std::{
    ops::{Add, AddAssign, Range, Sub},
    sync::atomic::{AtomicU64, Ordering},
};

use layouts::Address;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Where in a batch's buffer a verb's data is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// A multiple of 16.
    pub offset: u32,
    /// A multiple of 8, and not zero.
    pub bytes: u32,
}

impl Span {
    /// Stands in for a span until a verb gives one.
    pub const NONE: Self = Self { offset: 0, bytes: 0 };

    /// The span as a range of the buffer.
    #[inline]
    pub fn range(self) -> Range<usize> {
        self.offset as usize..self.offset as usize + self.bytes as usize
    }
}

/// One request. Every address is a multiple of 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Verb {
    /// Copies from the region into the span.
    Read { address: Address, span: Span },
    /// Copies the span into the region.
    Write { address: Address, span: Span },
    /// Sets the last byte of a word, by a WRITE of that byte alone.
    Mark { address: Address, byte: u8 },
    /// Sets a word if it is as expected. The span gets the word that was there.
    Cas { address: Address, span: Span, expected: u64, new: u64 },
}

impl Verb {
    /// Whether it is a compare-and-swap.
    #[inline]
    pub fn is_swap(&self) -> bool {
        matches!(self, Self::Cas { .. })
    }

    /// Whether it is a WRITE, of a span or of a mark.
    #[inline]
    pub fn is_write(&self) -> bool {
        matches!(self, Self::Write { .. } | Self::Mark { .. })
    }

    /// The first word of the region that it touches, and where its data is. Of a mark's span, only
    /// the length means anything.
    #[inline]
    pub fn target(&self) -> (Address, Span) {
        match *self {
            Self::Read { address, span }
            | Self::Write { address, span }
            | Self::Cas { address, span, .. } => (address, span),
            Self::Mark { address, .. } => (address, Span { offset: 0, bytes: 8 }),
        }
    }
}

/// A WRITE of one byte that is only a hint. It may land in any order, and even after a fence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Touch {
    /// Any byte of the region.
    pub address: Address,
    /// What it is set to.
    pub byte: u8,
}

/// What some work cost at the transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cost {
    /// Batches waited for.
    pub round_trips: u64,
    /// READs, WRITEs and compare-and-swaps.
    pub verbs: u64,
    /// Bytes read and written, with 8 for each compare-and-swap, mark or touch.
    pub bytes: u64,
}

impl Cost {
    #[doc(hidden)]
    #[inline]
    pub const fn new(round_trips: u64, verbs: u64, bytes: u64) -> Self {
        Self { round_trips, verbs, bytes }
    }

    /// One round trip and nothing in it.
    #[doc(hidden)]
    pub const TRIP: Self = Self::new(1, 0, 0);
}

impl Add for Cost {
    type Output = Self;

    #[inline]
    fn add(mut self, other: Self) -> Self {
        self += other;
        self
    }
}

impl AddAssign for Cost {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.round_trips += other.round_trips;
        self.verbs += other.verbs;
        self.bytes += other.bytes;
    }
}

impl Sub for Cost {
    type Output = Self;

    #[inline]
    fn sub(self, earlier: Self) -> Self {
        Self {
            round_trips: self.round_trips - earlier.round_trips,
            verbs: self.verbs - earlier.verbs,
            bytes: self.bytes - earlier.bytes,
        }
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// The verbs of one round trip.
#[derive(Debug, Default)]
pub struct Batch {
    verbs: Vec<Verb>,
    touches: Vec<Touch>,
    buffer: Box<[Line]>,
    buffer_id: u64,
    used: u32,
    data_bytes: u32,
    changes_region: bool,
    appended: Appended,
    /// Where the buffer holds each byte from 0 to 255, once a card has needed those.
    every_byte: Option<u32>,
}

/// The WRITE that [`Batch::append`] added or extended last.
#[derive(Clone, Copy, Debug, Default)]
struct Appended {
    verb: u32,
    /// Where it ends in the region.
    end: Address,
    /// How much of the buffer after its span is kept for it.
    room: u32,
}

impl Batch {
    /// The most verbs that a transport has to accept in one batch.
    pub const MAX_VERBS: usize = 4096;
    /// The most data that a transport has to accept in one batch.
    pub const MAX_BYTES: usize = 6 << 20;

    /// The room that is kept for the appends that follow a second.
    const APPEND_BYTES: u32 = 12 << 10;

    /// Whether to stop adding work. Until then there is room for a largest record and 64 verbs.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.used >= 1 << 20 || self.verbs.len() + self.touches.len() >= Self::MAX_VERBS / 2
    }

    /// Forgets all verbs and results, and keeps the memory.
    #[inline]
    pub fn clear(&mut self) {
        self.verbs.clear();
        self.touches.clear();
        (self.used, self.data_bytes, self.changes_region) = (0, 0, false);
        (self.appended.end, self.every_byte) = (Address(0), None);
    }

    /// Adds a READ.
    #[inline]
    pub fn read(&mut self, address: Address, bytes: u32) -> Span {
        let span = self.reserve(bytes);
        self.verbs.push(Verb::Read { address, span });
        span
    }

    /// Adds a WRITE, and returns its data for the caller to fill, every byte.
    #[inline]
    pub fn write(&mut self, address: Address, bytes: u32) -> &mut [u8] {
        let span = self.reserve(bytes);
        self.verbs.push(Verb::Write { address, span });
        self.changes_region = true;
        &mut self.buffer.as_mut_bytes()[span.range()]
    }

    /// Like [`Self::write`], for a multiple of 16 bytes. Appends that follow one another in the region
    /// share a WRITE, so these bytes may land before verbs that were added earlier.
    #[inline]
    pub fn append(&mut self, address: Address, bytes: u32) -> &mut [u8] {
        let Appended { verb, end, room } = self.appended;
        self.appended.end = address + bytes;
        if end != address || room < bytes {
            // The first keeps no room, so that a single call uses only the start of the buffer.
            let room = if end == address { Self::APPEND_BYTES.min(63 * bytes) } else { 0 };
            let span = Span { bytes, ..self.reserve(bytes + room) };
            (self.appended.verb, self.appended.room) = (self.verbs.len() as u32, room);
            self.verbs.push(Verb::Write { address, span });
            (self.data_bytes, self.changes_region) = (self.data_bytes - room, true);
            return &mut self.buffer.as_mut_bytes()[span.range()];
        }
        let Verb::Write { span, .. } = &mut self.verbs[verb as usize] else {
            unreachable!("an append is a WRITE")
        };
        span.bytes += bytes;
        (self.appended.room, self.data_bytes) = (room - bytes, self.data_bytes + bytes);
        &mut self.buffer.as_mut_bytes()[span.range().end - bytes as usize..span.range().end]
    }

    /// Adds a mark.
    #[inline]
    pub fn mark(&mut self, address: Address, byte: u8) {
        self.verbs.push(Verb::Mark { address, byte });
        (self.data_bytes, self.changes_region) = (self.data_bytes + 8, true);
    }

    /// Adds a compare-and-swap.
    #[inline]
    pub fn cas(&mut self, address: Address, expected: u64, new: u64) -> Span {
        let span = self.reserve(8);
        self.verbs.push(Verb::Cas { address, span, expected, new });
        self.changes_region = true;
        span
    }

    /// Adds a touch, which does not count as a change to the region.
    pub fn touch(&mut self, (address, byte): (Address, u8)) {
        self.touches.push(Touch { address, byte });
        self.data_bytes += 8;
    }

    /// For a card, which sends marks and touches from registered memory: an offset in the buffer at
    /// which each byte from 0 to 255 follows in order, if the batch has either.
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    #[inline]
    pub(crate) fn every_byte(&mut self) -> u32 {
        let has_marks = || self.verbs.iter().any(|it| matches!(it, Verb::Mark { .. }));
        if self.every_byte.is_none()
            && (!self.touches.is_empty() || self.changes_region && has_marks())
        {
            let span = self.reserve(256);
            (0..=u8::MAX)
                .zip(&mut self.buffer.as_mut_bytes()[span.range()])
                .for_each(|it| *it.1 = it.0);
            (self.data_bytes, self.every_byte) = (self.data_bytes - 256, Some(span.offset));
        }
        self.every_byte.unwrap_or(0)
    }

    /// The touches.
    #[inline]
    pub fn touches(&self) -> &[Touch] {
        &self.touches
    }

    /// What a READ got.
    #[inline]
    pub fn data(&self, span: Span) -> &[u8] {
        &self.buffer.as_bytes()[span.range()]
    }

    /// The word that a compare-and-swap found, or the first that a READ got.
    #[inline]
    pub fn word(&self, span: Span) -> u64 {
        u64::from_le_bytes(*self.data(span).first_chunk().expect("a span holds a word"))
    }

    /// The verbs, in order.
    #[inline]
    pub fn verbs(&self) -> &[Verb] {
        &self.verbs
    }

    /// Has it carry out other verbs on the same data, so that a batch can be run in parts.
    ///
    /// # Panics
    /// If a span does not lie in its buffer, or one of a compare-and-swap is not one word. A card
    /// is given each span as a bare address, and would reach whatever memory is there.
    pub fn set_verbs(&mut self, verbs: impl IntoIterator<Item = Verb>) {
        self.verbs.clear();
        self.appended.end = Address(0);
        for verb in verbs {
            let (_, span) = verb.target();
            let is_cas = matches!(verb, Verb::Cas { .. });
            let is_inside = u64::from(span.offset) + u64::from(span.bytes) <= self.buffer_bytes();
            assert!(is_inside && (!is_cas || span.bytes == 8), "{verb:?} is not of this batch");
            self.verbs.push(verb);
        }
        self.changes_region = self.verbs.iter().any(|it| !matches!(it, Verb::Read { .. }));
    }

    /// Makes the last `count` compare-and-swaps look as if they had lost, since they were refused.
    #[cold]
    pub fn refuse_last_swaps(&mut self, count: usize) {
        let swaps = self.verbs.iter().rev().filter_map(|verb| match *verb {
            Verb::Cas { span, expected, .. } => Some((span, !expected)),
            _ => None,
        });
        for (span, found) in swaps.take(count) {
            self.buffer.as_mut_bytes()[span.range()].copy_from_slice(&found.to_le_bytes());
        }
    }

    /// Whether it has a WRITE or a compare-and-swap.
    #[inline]
    pub fn changes_region(&self) -> bool {
        self.changes_region
    }

    /// For a transport: the verbs, and the whole buffer that their spans lie in.
    #[inline]
    pub fn parts(&mut self) -> (&[Verb], &mut [u8]) {
        (&self.verbs, self.buffer.as_mut_bytes())
    }

    /// Differs between any two buffers that this process has had, so that a transport can tell
    /// whether the one that it registered is still this batch's.
    #[inline]
    pub fn buffer_id(&self) -> u64 {
        self.buffer_id
    }

    /// The verbs and bytes added so far, and no round trip.
    #[inline]
    pub fn cost(&self) -> Cost {
        let verbs = (self.verbs.len() + self.touches.len()) as u64;
        Cost { round_trips: 0, verbs, bytes: self.data_bytes.into() }
    }

    #[inline]
    fn reserve(&mut self, bytes: u32) -> Span {
        debug_assert!(bytes != 0 && bytes.is_multiple_of(8));
        let span = Span { offset: self.used, bytes };
        // In 32 bits the sum could wrap, and leave a span beyond the buffer.
        let end = u64::from(self.used) + ((u64::from(bytes) + 15) & !15);
        if end > self.buffer_bytes() {
            self.grow(end);
        }
        self.used = end as u32;
        self.data_bytes += bytes;
        span
    }

    #[inline]
    fn buffer_bytes(&self) -> u64 {
        size_of_val(&*self.buffer) as u64
    }

    /// How much of the buffer its verbs use.
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    #[inline]
    pub(crate) fn used(&self) -> u32 {
        self.used
    }

    /// A card pins that much, so beyond a megabyte it is no more than it must be.
    pub(crate) fn buffer_bytes_for(needed: u64) -> usize {
        let needed = needed as usize;
        needed.next_power_of_two().min(needed.next_multiple_of(1 << 20)).max(4096)
    }

    #[cold]
    fn grow(&mut self, needed: u64) {
        static BUFFERS: AtomicU64 = AtomicU64::new(1);
        assert!(needed <= 1 << 30, "a batch cannot hold {needed} bytes");
        let bytes = Self::buffer_bytes_for(needed);
        let mut lines = std::mem::take(&mut self.buffer).into_vec();
        lines.resize(bytes / size_of::<Line>(), Line([0; 64]));
        self.buffer = lines.into_boxed_slice();
        self.buffer_id = BUFFERS.fetch_add(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    #[test]
    fn no_verb_gets_in_whose_span_is_beyond_the_buffer() {
        let (address, span) = (Address(0), |offset, bytes| Span { offset, bytes });
        for verb in [
            Verb::Write { address, span: span(4096, 8) },
            Verb::Read { address, span: span(u32::MAX - 15, 32) },
            Verb::Cas { address, span: span(4096, 0), expected: 0, new: 1 },
        ] {
            let mut batch = Batch::default();
            batch.read(address, 8);
            assert!(
                catch_unwind(AssertUnwindSafe(|| batch.set_verbs([verb]))).is_err(),
                "{verb:?}"
            );
            assert!(!batch.verbs().contains(&verb));
        }
    }

    #[test]
    #[should_panic = "a batch cannot hold"]
    fn a_length_that_would_wrap_is_refused() {
        Batch::default().read(Address(0), u32::MAX - 7);
    }

    #[test]
    fn growing_keeps_the_data_and_changes_the_buffers_identity() {
        let mut batch = Batch::default();
        batch.write(Address(8), 8).copy_from_slice(b"kept....");
        let small = batch.buffer_id();
        batch.read(Address(64), 1 << 20);
        assert_ne!(batch.buffer_id(), small);
        assert_eq!(batch.data(Span { offset: 0, bytes: 8 }), b"kept....");
        assert_eq!(batch.cost(), Cost { round_trips: 0, verbs: 2, bytes: 8 + (1 << 20) });
        assert!(batch.is_full());
    }
}
