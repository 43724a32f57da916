//! What an operation keeps of a bulk value from one pinned section to the next.

use fabric::hooks::reached;
use layouts::{
    control::WholeGrant,
    record::{Header, Sum},
};

/// How far a transfer got in one section.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    /// The section must end before it can go on.
    Paused,
}

#[derive(Debug, Default)]
pub struct Transfer {
    /// The record that was read, with as much of its body as was needed.
    pub record: Option<(Header, Vec<u8>)>,
    /// The segments that are written, until a slot has named them.
    pub grant: Option<WholeGrant>,
    /// How many segments have been moved. For a read, the front counts as the first.
    pub(super) pieces_done: usize,
    /// The checksum of the whole segments so far.
    pub(super) rest_sum: Sum,
    /// While a read is paused: the bytes so far, unless they are in the caller's buffers.
    pub(super) partial_value: Vec<u8>,
}

impl Transfer {
    /// Keeps a record that has been read. What was moved of another version is void.
    pub fn hold(&mut self, header: Header, body: &[u8]) {
        if self.record.as_ref().is_some_and(|(old, _)| old.version() != header.version()) {
            reached("a held record was replaced");
            *self = Self::default();
        }
        self.record = Some((header, body.to_vec()));
    }
}
