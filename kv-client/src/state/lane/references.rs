//! The reference bytes of CLOCK eviction, as one lane sets and reads them.
//!
//! The node sees no reads. So in a store that evicts, a reader WRITEs one byte for the record that
//! it reads, and the cleaner keeps only the records whose byte is set. The bytes are only hints: a
//! wrong one evicts the wrong key, and gives no wrong answer.

use std::sync::Arc;

use fabric::Batch;
use layouts::{
    Address,
    index::Slot,
    references::{Reference, TOUCHABLE_BYTES, Tick},
};

use crate::{state::session::Session, types::Usage};

/// How many records a lane remembers having referenced.
const RECENT: usize = 4096;

/// What a record's reference bytes say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Uses {
    pub is_read: bool,
    /// When it was touched, if that still protects it.
    pub touched: Option<Tick>,
}

impl Uses {
    /// From the two bytes of a record that takes this much room.
    #[inline]
    pub fn of(
        reference: Reference,
        [first, second]: [u8; 2],
        room: u32,
        now: Option<Tick>,
    ) -> Self {
        let touched = reference.tick_of(second).filter(|_| room >= TOUCHABLE_BYTES);
        let touched = touched.filter(|it| now.is_some_and(|now| it.is_recent(now)));
        Self { is_read: first == reference.read, touched }
    }

    /// Whether eviction keeps the record.
    #[inline]
    pub fn is_any(self) -> bool {
        self.is_read || self.touched.is_some()
    }

    /// Gives them to a copy of the record.
    pub fn carry_to(self, copy: Reference, batch: &mut Batch) {
        let read = self.is_read.then(|| copy.as_read());
        read.into_iter()
            .chain(self.touched.map(|it| copy.as_touched(it)))
            .for_each(|it| batch.touch(it));
    }
}

#[derive(Debug)]
pub struct References {
    session: Arc<Session>,
    /// Whether the store evicts, and the session may write to it.
    pub are_kept: bool,
    /// The records whose bytes this lane has lately set, so that a hot record costs no verb. Empty
    /// until it is first used.
    recent: Vec<u64>,
}

impl References {
    pub fn new(session: Arc<Session>) -> Self {
        let are_kept = session.may_write && session.geometry.shape().evicts;
        Self { session, are_kept, recent: Vec::new() }
    }

    /// Those of the record at an address.
    #[inline]
    pub fn of(&self, record: Address) -> Reference {
        let generation = self.session.generation_at(record).unwrap_or_default();
        Reference::of(record, generation, &self.session.geometry)
    }

    /// Tells `set` of each byte that a use of a slot's record sets.
    #[inline(always)]
    pub fn set(&self, usage: Usage, word: Slot, mut set: impl FnMut((Address, u8))) {
        if usage != Usage::None {
            let reference = self.of(word.address());
            set(reference.as_read());
            if usage == Usage::Touch && word.class().bytes() >= TOUCHABLE_BYTES {
                self.session.tick().into_iter().for_each(|it| set(reference.as_touched(it)));
            }
        }
    }

    /// Posts those bytes, unless this lane has lately done so. Eviction clears the byte of a large value at
    /// any time, and does not move its record, so that byte is set on every read.
    #[inline(always)]
    pub fn post(&mut self, usage: Usage, word: Slot, batch: &mut Batch) {
        if self.are_kept
            && usage != Usage::None
            && word.is_live()
            && (self.remember(word.address()) || word.is_large() || usage == Usage::Touch)
        {
            self.set(usage, word, |it| batch.touch(it));
        }
    }

    /// Says whether the record is new here. Each is new again at each tick, since its segment may have
    /// been spared and its bytes cleared.
    #[inline]
    fn remember(&mut self, record: Address) -> bool {
        if self.recent.is_empty() {
            self.recent = vec![0; RECENT];
        }
        let generation = self.session.generation_at(record).unwrap_or_default().0;
        let name = record.to_word() ^ generation << 40;
        let index = name.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT.ilog2());
        let name = name ^ u64::from(self.session.tick().unwrap_or_default().0) << 56;
        std::mem::replace(&mut self.recent[index as usize], name) != name
    }

    /// For when a batch has failed, and may not have set its bytes.
    pub fn forget(&mut self) {
        self.recent.clear();
    }
}
