//! How many records a store is loaded with, and the memory that they take.

use layouts::record::SizeClass;

/// The records of a store.
#[derive(Clone, Copy)]
pub struct Data {
    pub records: u64,
    pub value_bytes: u64,
}

impl Data {
    /// About nine in ten of the driver's keys are this long, and none is longer.
    pub const KEY_BYTES: u64 = 23;
    const INDEX_BYTES: u64 = 12;

    pub fn part(self, divisor: u64) -> Self {
        Self { records: self.records / divisor, ..self }
    }

    pub fn record_bytes(self) -> u32 {
        let class = SizeClass::of(Self::KEY_BYTES as usize, self.value_bytes as usize);
        class.expect("the benchmark's values fit in a record").bytes()
    }

    /// The size of a node that these fill to about this percentage.
    pub fn node_bytes(self, percent_full: u64) -> u64 {
        let bytes = self.records * (u64::from(self.record_bytes()) + Self::INDEX_BYTES);
        (bytes * 100 / percent_full).next_multiple_of(2 << 20)
    }

    /// The flag for caches that hold the index, and an address for each of these keys.
    pub fn warm_cache(self) -> String {
        format!("--cache {}", self.records * 96)
    }
}
