//! What an operation keeps of a bulk value from one pinned section to the next.

use fabric::hooks::reached;
use layouts::record::Header;

use super::{read::Reading, write::Writing};

#[derive(Debug, Default)]
pub struct Transfer {
    /// The record that was read, with as much of its body as was needed.
    pub record: Option<(Header, Vec<u8>)>,
    pub(super) reading: Reading,
    pub writing: Writing,
    /// How many of its steps a suspension has cut short.
    pub setbacks: u32,
}

impl Transfer {
    /// Where in the window's values it began to read, if it did.
    pub fn first_place(&self) -> Option<usize> {
        self.reading.first_place
    }

    /// Keeps a record that has been read. What was moved of another version is void.
    pub fn hold(&mut self, header: Header, body: &[u8]) {
        let is_same = self.record.as_ref().is_none_or(|(old, _)| old.version() == header.version());
        if !is_same {
            reached("a held record was replaced");
        }
        // The checksum of a plain record covers its expiry, which can change under one version.
        self.reading.forget_layout(is_same && header.size().is_some());
        self.record = Some((header, body.to_vec()));
    }
}
