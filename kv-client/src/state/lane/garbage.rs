//! One lane's count of the bytes that it has made dead, by segment.
//!
//! The node picks its victims by these counts. They are only hints: a crash loses some, and no wrong
//! count can give a wrong answer.

use layouts::{Geometry, control::DeadBytes};

/// Beyond this many segments, some share a counter and push each other out.
const MOST_COUNTERS: u32 = 1 << 16;

#[derive(Debug)]
pub struct GarbageCounts {
    /// Empty until the first count: a lane that only reads needs none.
    counters: Vec<DeadBytes>,
    pushed_out: Vec<DeadBytes>,
    size: usize,
    bytes: u64,
    /// How many bytes are worth a message.
    worth_sending: u64,
}

impl GarbageCounts {
    pub fn new(geometry: &Geometry) -> Self {
        let segments = (geometry.segments() / 64).clamp(1, 16);
        Self {
            counters: Vec::new(),
            pushed_out: Vec::new(),
            size: geometry.segments().next_power_of_two().min(MOST_COUNTERS) as usize,
            bytes: 0,
            worth_sending: u64::from(segments) * u64::from(geometry.segment_bytes()),
        }
    }

    #[inline]
    pub fn add(&mut self, count: DeadBytes) {
        self.bytes += u64::from(count.bytes);
        match self.counters.get_mut(count.segment.index() & (self.size - 1)) {
            Some(it) if it.segment == count.segment && it.generation == count.generation => {
                it.bytes += count.bytes;
            }
            _ => self.start_counter(count),
        }
    }

    fn start_counter(&mut self, count: DeadBytes) {
        self.counters.resize(self.size, DeadBytes::default());
        let old =
            std::mem::replace(&mut self.counters[count.segment.index() & (self.size - 1)], count);
        if old.segment != count.segment && old.bytes > 0 {
            self.pushed_out.push(old);
        }
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.bytes >= self.worth_sending || self.pushed_out.len() >= MOST_COUNTERS as usize
    }

    /// All that has been counted, if anything has.
    pub fn take(&mut self) -> Option<Vec<DeadBytes>> {
        if std::mem::take(&mut self.bytes) == 0 {
            return None;
        }
        let mut counts = std::mem::take(&mut self.pushed_out);
        for counter in self.counters.iter_mut().filter(|counter| counter.bytes > 0) {
            counts.push(*counter);
            counter.bytes = 0;
        }
        Some(counts)
    }
}
