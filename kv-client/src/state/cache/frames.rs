//! The memory of the page copies: equal **frames**, which threads read with no lock.
//!
//! A frame's first word is a sequence lock. It has a number that no other filling of any frame has,
//! and a reader that finds the same number before and after its loads has read one filling. A writer
//! holds the lowest bit. One that changes single words leaves the number, so it fails no reader.

use std::{
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
        fence,
    },
    thread,
};

use layouts::{Address, Epoch};

use super::arena::Arena;

/// A cache line, so that buckets start at one too.
const HEADER_WORDS: usize = 8;
const STATE: usize = 0;
const PAGE: usize = 1;
const EPOCH: usize = 2;
const LOCKED: u64 = 1;

/// What a frame holds a copy of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub page: Address,
    /// The epoch from which its words count their ages.
    pub epoch: Epoch,
}

#[derive(Debug)]
pub struct Frames {
    words: Arena,
    frame_words: usize,
    fillings: AtomicU64,
}

impl Frames {
    /// The size of a frame for so many slots.
    pub fn bytes_for(slots: u32) -> usize {
        8 * (HEADER_WORDS + slots as usize)
    }

    pub fn new(count: usize, slots: u32) -> Option<Self> {
        let frame_words = HEADER_WORDS + slots as usize;
        Some(Self { words: Arena::new(count * frame_words)?, frame_words, fillings: 1.into() })
    }

    #[inline(always)]
    pub fn get(&self, number: usize) -> Frame<'_> {
        let words = &self.words[number * self.frame_words..][..self.frame_words];
        let (header, slots) = words.split_first_chunk().expect("a frame has a header");
        Frame { header, slots }
    }

    /// Has `fill` store every slot of a frame that is locked. No reader sees it half done.
    pub fn refill(&self, frame: &mut Locked<'_>, label: Label, fill: impl FnOnce(&[AtomicU64])) {
        frame.empty();
        fill(frame.slots());
        frame.frame.header[PAGE].store(label.page.0, Relaxed);
        frame.frame.header[EPOCH].store(label.epoch.0, Relaxed);
        frame.state = self.fillings.fetch_add(1, Relaxed) << 1;
    }

    /// Empties the last frames that are in use, and gives their memory back. Nobody may fill one of them,
    /// or a later one, meanwhile.
    pub fn release(&self, numbers: std::ops::Range<usize>) {
        for number in numbers.clone() {
            loop {
                match self.get(number).lock() {
                    Some(mut frame) => break frame.empty(),
                    None => thread::yield_now(),
                }
            }
        }
        // What earlier steps left of a page goes too.
        let end = self.words.len().min(numbers.end * self.frame_words + (64 << 10) / 8);
        fabric::release_heap(&self.words[numbers.start * self.frame_words..end]);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    header: &'a [AtomicU64; HEADER_WORDS],
    pub slots: &'a [AtomicU64],
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn prefetch_header(self) {
        fabric::prefetch(self.header);
    }

    /// Has `load` take some slots. Returns the label of the one filling that they are from, if they are.
    #[inline(always)]
    pub fn read(self, load: impl FnOnce(&[AtomicU64])) -> Option<Label> {
        let before = self.header[STATE].load(Acquire) & !LOCKED;
        let label = self.label();
        load(self.slots);
        fence(Acquire);
        (before != 0 && self.header[STATE].load(Relaxed) & !LOCKED == before).then_some(label)
    }

    #[inline(always)]
    fn label(self) -> Label {
        let word = |index: usize| self.header[index].load(Relaxed);
        Label { page: Address(word(PAGE)), epoch: Epoch(word(EPOCH)) }
    }

    /// None if another thread has it. Nobody waits, since a copy need not be up to date.
    #[inline]
    pub fn lock(self) -> Option<Locked<'a>> {
        self.lock_at(self.header[STATE].load(Relaxed) & !LOCKED)
    }

    /// Likewise, and none if it is empty. So it never locks a frame that is being released.
    #[inline]
    pub fn lock_filled(self) -> Option<Locked<'a>> {
        self.lock_at(Some(self.header[STATE].load(Relaxed) & !LOCKED).filter(|&it| it != 0)?)
    }

    #[inline]
    fn lock_at(self, state: u64) -> Option<Locked<'a>> {
        self.header[STATE].compare_exchange(state, state | LOCKED, Acquire, Relaxed).ok()?;
        Some(Locked { frame: self, state })
    }
}

#[derive(Debug)]
pub struct Locked<'a> {
    frame: Frame<'a>,
    /// What its first word will be.
    state: u64,
}

impl<'a> Locked<'a> {
    #[inline]
    pub fn label(&self) -> Label {
        self.frame.label()
    }

    #[inline]
    pub fn slots(&self) -> &'a [AtomicU64] {
        self.frame.slots
    }

    pub fn empty(&mut self) {
        self.state = 0;
        self.frame.header[STATE].store(LOCKED, Relaxed);
        // A reader that loads any later store also finds the number gone.
        fence(Release);
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.frame.header[STATE].store(self.state, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_never_mixes_two_fillings() {
        let frames = Frames::new(1, 64).unwrap();
        let fill = |number| {
            let label = Label { page: Address(number), epoch: Epoch(number) };
            let store = |all: &[AtomicU64]| all.iter().for_each(|it| it.store(number, Relaxed));
            if let Some(mut frame) = frames.get(0).lock() {
                frames.refill(&mut frame, label, store);
            }
        };
        let read = || {
            let mut words = Vec::new();
            let label =
                frames.get(0).read(|all| words.extend(all.iter().map(|it| it.load(Relaxed))));
            label.inspect(|it| {
                assert!(words.iter().all(|&word| word == it.epoch.0 && word == it.page.0))
            })
        };
        thread::scope(|scope| {
            for thread in 1..3 {
                scope.spawn(move || (thread..200_000).step_by(2).for_each(fill));
            }
            (0..100_000).for_each(|_| _ = read());
        });
        assert!(read().is_some());
        frames.release(0..1);
        assert!(read().is_none() && frames.get(0).lock_filled().is_none());
    }
}
