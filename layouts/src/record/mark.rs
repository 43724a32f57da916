//! The one byte of a record that changes, in format 2: the last of its first word.
//!
//! It is XORed with the stamp, as the checksum is. So a record starts unmarked, and a byte that is
//! damaged reads as marked.

use crate::Stamp;

/// What a record says of the slot that has named it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Mark {
    /// If a slot has ever named it as live, that slot still does.
    Unmarked = 0,
    /// Someone has set out to swap the slot. Only the slot tells whether they did.
    Marked = 0x0f,
    /// No slot names it, and none ever will. No flip of under four bits gives this.
    Unnamed = 0xf0,
}

impl Mark {
    pub(crate) const BITS: u64 = 0xff << 56;

    /// The byte that a record with this stamp holds for it.
    #[inline]
    pub fn byte(self, stamp: Stamp) -> u8 {
        (stamp.bits >> 56) as u8 ^ self as u8
    }

    /// In a format without marks, every record counts as marked.
    #[inline]
    pub(super) fn of(first_word: u64, stamp: Stamp) -> Self {
        match ((first_word ^ stamp.bits) >> 56) as u8 {
            _ if stamp.mark == 0 => Self::Marked,
            byte if byte == Self::Unmarked as u8 => Self::Unmarked,
            byte if byte == Self::Unnamed as u8 => Self::Unnamed,
            _ => Self::Marked,
        }
    }
}
