//! One word of the index.
//!
//! ```text
//! 63       62        61      60        59..48        47..40       39..0
//! | frozen | deleted | blind | large   | fingerprint | size class | address / 16 |
//! ```
//!
//! A slot that names a record has a fingerprint other than zero. Without one it is empty, or, with
//! `deleted` set, dead.

use std::fmt;

use crate::{Address, record::SizeClass};

const FROZEN: u64 = 1 << 63;
const DELETED: u64 = 1 << 62;
const BLIND: u64 = 1 << 61;
const LARGE: u64 = 1 << 60;

/// The word in a slot.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Slot(pub u64);

impl Slot {
    /// Never used in this page.
    pub const EMPTY: Self = Self(0);
    /// Used up: belongs to no key, and never will in this page.
    pub const DEAD: Self = Self(DELETED);
    pub(crate) const FINGERPRINT_BITS: u8 = 12;
    pub(crate) const FINGERPRINT_MASK: u16 = (1 << Self::FINGERPRINT_BITS) - 1;

    /// A live slot that names a record.
    #[inline]
    pub fn new(address: Address, class: SizeClass, fingerprint: u16) -> Self {
        Self(address.to_word() | u64::from(class.0) << 40 | u64::from(fingerprint) << 48)
    }

    /// Where the record is.
    #[inline]
    pub fn address(self) -> Address {
        Address::in_word(self.0)
    }

    /// The room that the record takes.
    #[inline]
    pub fn class(self) -> SizeClass {
        SizeClass((self.0 >> 40) as u8)
    }

    /// Some bits of the key's hash.
    #[inline]
    pub fn fingerprint(self) -> u16 {
        self.tag() & Self::FINGERPRINT_MASK
    }

    /// The flags and the fingerprint.
    #[inline]
    pub(crate) fn tag(self) -> u16 {
        (self.0 >> 48) as u16
    }

    /// Whether it is live or deleted, frozen or not.
    #[inline]
    pub fn names_record(self) -> bool {
        self.fingerprint() != 0
    }

    /// Whether its key is present, frozen or not.
    #[inline]
    pub fn is_live(self) -> bool {
        self.names_record() && self.0 & DELETED == 0
    }

    /// Whether no key has used it, frozen or not.
    #[inline]
    pub fn is_unused(self) -> bool {
        self.thawed().tag() == 0
    }

    /// Whether its page is being, or has been, replaced.
    #[inline]
    pub fn is_frozen(self) -> bool {
        self.0 & FROZEN != 0
    }

    /// Whether a plain PUT set it.
    #[inline]
    pub fn is_blind(self) -> bool {
        self.0 & BLIND != 0
    }

    /// Whether its value has blocks or whole segments, which the node must be told of when it dies.
    #[inline]
    pub fn is_large(self) -> bool {
        self.0 & LARGE != 0
    }

    /// This word for a value that has those, or does not.
    #[inline]
    pub fn large(self, is_large: bool) -> Self {
        Self(self.0 | if is_large { LARGE } else { 0 })
    }

    /// This word as a plain PUT sets it.
    #[inline]
    pub fn blind(self) -> Self {
        Self(self.0 | BLIND)
    }

    /// This word after a delete.
    #[inline]
    pub fn deleted(self) -> Self {
        Self(self.0 | DELETED)
    }

    /// This word for ever.
    #[inline]
    pub fn frozen(self) -> Self {
        Self(self.0 | FROZEN)
    }

    /// This word as the next page holds it.
    #[inline]
    pub fn thawed(self) -> Self {
        Self(self.0 & !FROZEN)
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Slot({:#018x})", self.0)
    }
}
