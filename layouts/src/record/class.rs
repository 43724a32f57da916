//! The room that a record takes.

use super::HEADER_BYTES;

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

#[cfg(test)]
mod tests {
    use super::*;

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
}
