//! Lets an increment win against a client that increments the same key in a tight loop.
//!
//! That client swaps the slot every two round trips. An increment that has lost also needs two, to read
//! the winner's record and to swap, so it would lose for ever. But that client's next records follow
//! its last one in its segment. So a contended increment READs those along with its CAS. If the CAS
//! returns a word that names one of them, its next CAS follows after one round trip.
//!
//! The hazard: the READ may have run before the record was written, or while it was. Only the record's
//! checksum shows that it did not. With its stamp, that also rules out an earlier use of the segment.

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    index::Slot,
    record::{Header, Record},
};

use crate::state::Context;

/// How many records are read, in no more than so many bytes.
const RECORDS: u32 = 8;
const MOST_BYTES: u32 = 4096;

/// READs what follows the record that a word names.
#[cold]
pub fn post(word: Slot, batch: &mut Batch, cx: &Context) -> Span {
    let (start, size) = (word.address(), word.class().bytes());
    let fits = |&bytes: &u32| {
        bytes <= MOST_BYTES && cx.geometry.segment_holding(start, size + bytes).is_some()
    };
    let bytes = (1..=RECORDS).rev().filter(|_| word.is_live()).map(|it| it * size).find(fits);
    bytes.map_or(Span::NONE, |bytes| batch.read(start + size, bytes))
}

/// The record that `found` names, if it was read whole in the `span` that was posted for `word`.
#[cold]
pub fn record<'a>(
    (word, span): (Slot, Span),
    found: Slot,
    batch: &'a Batch,
    cx: &Context,
) -> Option<Record<'a>> {
    (span != Span::NONE && found.is_live() && !found.is_frozen()).then_some(())?;
    let offset = found.address().0.checked_sub((word.address() + word.class().bytes()).0)?;
    let bytes = batch.data(span).get(usize::try_from(offset).ok()?..)?;
    let mut record = Record::parse(bytes, cx.view.stamp(found.address())?);
    if planted(Mistake::TrustReadAhead) {
        let header = Header::read(bytes)?;
        record = Some(Record {
            header,
            key: header.key(bytes)?,
            body: bytes.get(header.key_end()..header.end())?,
        });
    }
    record.inspect(|_| reached("an increment had read its winner's record ahead"))
}
