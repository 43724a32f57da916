//! The records that one lane has lately signed as read, so that a hot one costs no verb.

use layouts::{Address, Epoch};

const ENTRIES: usize = 4096;

/// Empty until it is first used.
#[derive(Debug, Default)]
pub struct Signed(Vec<u64>);

impl Signed {
    /// Notes a record, and says whether it is new here.
    #[inline]
    pub fn insert(&mut self, record: Address, generation: Epoch) -> bool {
        if self.0.is_empty() {
            self.0 = vec![0; ENTRIES];
        }
        let name = record.to_word() ^ generation.0 << 40;
        let index = name.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - ENTRIES.ilog2());
        std::mem::replace(&mut self.0[index as usize], name) != name
    }

    pub fn forget(&mut self) {
        self.0.clear();
    }
}
