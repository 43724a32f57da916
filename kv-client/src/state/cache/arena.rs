//! Memory that a cache fills from the front.

use std::{ops::Deref, sync::atomic::AtomicU64};

use zerocopy::FromZeros;

/// So much stays on small pages, so that a client which makes few calls touches little memory.
const SMALL_PAGED_BYTES: usize = 2 << 20;
const LINE_WORDS: usize = 8;

/// Words that start at a cache line. The system zeroes them as they are first touched.
#[derive(Debug)]
pub struct Arena {
    words: Box<[AtomicU64]>,
    first: usize,
}

impl Arena {
    /// None if the address space cannot be had.
    pub fn new(count: usize) -> Option<Self> {
        let words =
            <[AtomicU64]>::new_box_zeroed_with_elems(count.checked_add(LINE_WORDS)?).ok()?;
        words.get(SMALL_PAGED_BYTES / 8..).inspect(|rest| fabric::prefer_huge_pages(rest));
        Some(Self { first: words.as_ptr().align_offset(8 * LINE_WORDS).min(LINE_WORDS), words })
    }
}

impl Deref for Arena {
    type Target = [AtomicU64];

    #[inline(always)]
    fn deref(&self) -> &[AtomicU64] {
        &self.words[self.first..]
    }
}
