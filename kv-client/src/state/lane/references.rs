//! The reference bits of CLOCK eviction, as one lane sets them.
//!
//! The node sees no reads. So in a store that evicts, a reader WRITEs one byte for the record that
//! it reads, and the cleaner keeps only the records whose byte is set. The bits are only hints: a
//! wrong one evicts the wrong key, and gives no wrong answer.

use std::sync::Arc;

use layouts::{Address, index::Slot};

use crate::state::session::Session;

/// How many records a lane remembers having referenced.
const RECENT: usize = 4096;

#[derive(Debug)]
pub struct References {
    session: Arc<Session>,
    /// Whether the store evicts, and the session may write to it.
    pub are_kept: bool,
    /// The records whose bits this lane has lately set, so that a hot record costs no verb. Empty
    /// until it is first used.
    recent: Vec<u64>,
}

impl References {
    pub fn new(session: Arc<Session>) -> Self {
        let are_kept = session.may_write && session.geometry.shape().evicts;
        Self { session, are_kept, recent: Vec::new() }
    }

    /// Where a record's reference bit is, and the byte that means "set".
    #[inline]
    pub fn bit(&self, record: Address) -> (Address, u8) {
        self.session
            .geometry
            .reference_bit(record, self.session.generation_at(record).unwrap_or_default())
    }

    /// Notes a read of a slot's record, and says whether its bit must be set. Eviction clears the bit
    /// of a large value in place, where it moves any other record, so that bit is set on every read.
    #[inline]
    pub fn note_read(&mut self, word: Slot) -> bool {
        self.are_kept && word.is_live() && (self.remember(word.address()) || word.is_large())
    }

    /// Says whether the record is new here.
    #[inline]
    fn remember(&mut self, record: Address) -> bool {
        if self.recent.is_empty() {
            self.recent = vec![0; RECENT];
        }
        let name =
            record.to_word() ^ self.session.generation_at(record).unwrap_or_default().0 << 40;
        let index = name.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT.ilog2());
        std::mem::replace(&mut self.recent[index as usize], name) != name
    }

    /// For when a batch has failed, and may not have set its bits.
    pub fn forget(&mut self) {
        self.recent.clear();
    }
}
