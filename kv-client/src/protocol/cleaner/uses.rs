//! Reads the reference bytes of one record.

use fabric::{Batch, Span};
use layouts::{Address, index::Slot, references::Reference};

use crate::state::{Context, Uses};

#[derive(Clone, Copy, Debug)]
pub struct PostedUses {
    reference: Reference,
    room: u32,
    span: Span,
}

impl PostedUses {
    pub fn post(word: Slot, batch: &mut Batch, cx: &Context) -> Self {
        let reference = cx.references.of(word.address());
        Self {
            reference,
            room: word.class().bytes(),
            span: batch.read(Address(reference.address.0 & !7), 16),
        }
    }

    pub fn absorb(&self, batch: &Batch, cx: &Context) -> Uses {
        let bytes = &batch.data(self.span)[self.reference.address.0 as usize % 8..];
        Uses::of(self.reference, [bytes[0], bytes[1]], self.room, cx.session.tick())
    }

    /// Uses the record's second chance up.
    pub fn clear_read(&self, batch: &mut Batch) {
        batch.touch((self.reference.address, 0));
    }
}
