//! Finds the records of a segment by their checksums alone.

use super::{HEADER_BYTES, Header, Mark, OPTIONAL_BYTES, Record};
use crate::{Address, Stamp};

/// What a walk through a segment finds at one offset.
#[derive(Debug, PartialEq, Eq)]
pub enum Found<'a> {
    /// A sound record, which takes this much room. A bulk one may go on past the bytes given.
    Record(Record<'a>, u32),
    /// Perhaps a record; this many bytes are needed to tell.
    Cut(u32),
    /// No record starts here. One may start [`Address::ALIGN`] bytes on.
    Gap,
}

impl<'a> Found<'a> {
    /// Looks at the start of `bytes`, the first of `left` bytes that the segment has in use.
    #[inline]
    pub fn at(bytes: &'a [u8], left: u32, stamp: Stamp) -> Self {
        let Some(header) = Header::read(bytes) else {
            let longest = (HEADER_BYTES + OPTIONAL_BYTES) as u32;
            return if bytes.len() < left as usize { Self::Cut(longest) } else { Self::Gap };
        };
        let class = header.is_sound(stamp).then(|| header.class()).flatten();
        let room = class.map(|class| class.bytes());
        match room.filter(|&room| room <= left && header.covered_end() <= header.end()) {
            None => Self::Gap,
            Some(_) if header.covered_end() > bytes.len() => Self::Cut(header.covered_end() as u32),
            Some(room) => Record::parse(bytes, stamp).map_or(Self::Gap, |r| Self::Record(r, room)),
        }
    }
}

/// The room of the record at the start of `bytes`, if its mark says that no slot names it. Its key and
/// its value then need no check.
#[inline(always)]
pub fn unnamed_room(bytes: &[u8], stamp: Stamp) -> Option<u32> {
    let header = Header::read(bytes).filter(|it| it.mark(stamp) == Mark::Unnamed)?;
    header.class().filter(|_| header.is_sound(stamp)).map(|it| it.bytes())
}

/// The offset, header and room of each sound record in a whole segment. `stamp` is given an offset.
pub fn sound_records(
    segment: &[u8],
    stamp: impl Fn(u32) -> Stamp,
) -> impl Iterator<Item = (u32, Header, u32)> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        while let Some(rest) = segment.get(offset as usize..).filter(|rest| !rest.is_empty()) {
            if let Found::Record(record, room) = Found::at(rest, rest.len() as u32, stamp(offset)) {
                offset += room;
                return Some((offset - room, record.header, room));
            }
            offset += Address::ALIGN;
        }
        None
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Moment,
        record::tests::{encoded, stamp},
    };

    #[test]
    fn records_are_found_past_a_gap_and_not_in_stale_bytes() {
        let mut segment = vec![0; 512];
        for (offset, generation) in [(0, 2), (96, 2), (256, 1)] {
            let record = encoded(b"key", b"value", Moment::NEVER, stamp(offset, generation));
            segment[offset as usize..][..record.len()].copy_from_slice(&record);
        }
        let offsets = |generation| -> Vec<_> {
            sound_records(&segment, |offset| stamp(offset, generation)).map(|it| it.0).collect()
        };
        assert_eq!((offsets(2), offsets(3)), (vec![0, 96], vec![]));
    }
}
