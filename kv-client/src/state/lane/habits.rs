//! What one lane has lately seen of its guesses, by which it chooses how much to stake on the next.

/// How often something has happened in about the last 64 chances.
#[derive(Clone, Copy, Debug, Default)]
struct Rate(u32);

impl Rate {
    const ALWAYS: u32 = 1 << 16;

    #[inline(always)]
    fn note(&mut self, has_happened: bool) {
        self.0 = self.0 - self.0.div_ceil(64) + u32::from(has_happened) * (Self::ALWAYS / 64);
    }

    #[inline(always)]
    fn is_below_one_in(self, chances: u32) -> bool {
        self.0 < Self::ALWAYS / chances
    }
}

#[derive(Debug, Default)]
pub struct Habits {
    stale_words: Rate,
    taken_vacancies: Rate,
    writes: Rate,
    skipped_vacancies: u8,
}

impl Habits {
    /// Notes whether a remembered word had been replaced.
    #[inline(always)]
    pub fn note_word(&mut self, is_stale: bool) {
        self.stale_words.note(is_stale);
    }

    /// Whether to read a record without its slot. That saves a verb, and costs a round trip if the
    /// word is stale.
    #[inline(always)]
    pub fn trusts_words(&self) -> bool {
        self.stale_words.is_below_one_in(4)
    }

    /// Notes whether a slot that a copy showed as empty had been taken.
    #[inline(always)]
    pub fn note_vacancy(&mut self, is_taken: bool) {
        self.taken_vacancies.note(is_taken);
    }

    /// Whether to go by such a slot. That saves a round trip, or else wastes one. A few are tried in any
    /// case, to learn when they have become good again.
    #[inline(always)]
    pub fn trusts_vacancy(&mut self) -> bool {
        self.skipped_vacancies = self.skipped_vacancies.wrapping_add(1);
        self.taken_vacancies.is_below_one_in(3) || self.skipped_vacancies.is_multiple_of(32)
    }

    /// Notes whether a call changes its key.
    #[inline(always)]
    pub fn note_call(&mut self, writes: bool) {
        self.writes.note(writes);
    }

    /// Whether a key that is read is likely enough to be written next.
    #[inline(always)]
    pub fn writes_often(&self) -> bool {
        !self.writes.is_below_one_in(8)
    }
}
