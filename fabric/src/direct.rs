//! A copy between the region and the caller's own buffers, with no batch in between.

use std::ops::Range;

use layouts::Address;

/// Some ranges of the region, and buffers that are as long in all. Both may be cut anywhere.
#[derive(Debug)]
pub struct Direct<'a, 'b> {
    /// The address and length of each range. Each lies within one segment.
    pub extents: &'a [(Address, u32)],
    /// The caller's side.
    pub buffers: Buffers<'a, 'b>,
    /// Whether the caller has just written to the buffers, so that they are in the CPU's cache.
    pub is_cached: bool,
}

/// The caller's side of a [`Direct`]. No buffer is empty.
#[derive(Debug)]
pub enum Buffers<'a, 'b> {
    /// These are filled in order.
    Read(&'a mut [&'b mut [u8]]),
    /// These are stored in order.
    Write(&'a [&'b [u8]]),
}

/// Is shown all the bytes of a copy in order, while later ones are on their way. Those of a READ have
/// arrived.
pub type Watcher<'a> = dyn FnMut(&[u8]) + 'a;

/// A part of a copy that lies within one extent and one buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Where it is in the region.
    pub address: Address,
    /// The number of its buffer.
    pub buffer: usize,
    /// Where it is in that.
    pub range: Range<usize>,
}

impl<'a, 'b> Direct<'a, 'b> {
    /// The most extents that a transport has to accept.
    pub const MAX_EXTENTS: usize = 2048;

    /// One whose buffers are not known to be in the CPU's cache.
    pub fn new(extents: &'a [(Address, u32)], buffers: Buffers<'a, 'b>) -> Self {
        Self { extents, buffers, is_cached: false }
    }

    /// Whether it changes the region.
    pub fn writes(&self) -> bool {
        matches!(self.buffers, Buffers::Write(_))
    }

    /// How many bytes it moves.
    pub fn bytes(&self) -> usize {
        self.extents.iter().map(|it| it.1 as usize).sum()
    }

    /// The buffers, in order.
    pub fn buffers(&self) -> impl Iterator<Item = &[u8]> {
        let (read, written) = match &self.buffers {
            Buffers::Read(buffers) => (&**buffers, &[][..]),
            Buffers::Write(buffers) => (&[][..], *buffers),
        };
        read.iter().map(|it| &**it).chain(written.iter().copied())
    }

    /// One of them.
    pub fn buffer(&self, number: usize) -> &[u8] {
        match &self.buffers {
            Buffers::Read(buffers) => buffers[number],
            Buffers::Write(buffers) => buffers[number],
        }
    }

    /// Cuts it into pieces of at most `most_bytes`, in order.
    ///
    /// # Panics
    /// If the buffers are shorter than the extents.
    pub fn pieces(&self, most_bytes: usize) -> Vec<Piece> {
        let (mut pieces, mut buffer, mut start) = (Vec::new(), 0, 0);
        for &(mut address, mut left) in self.extents {
            while left > 0 {
                while start == self.buffer(buffer).len() {
                    (buffer, start) = (buffer + 1, 0);
                }
                let bytes = most_bytes.min(left as usize).min(self.buffer(buffer).len() - start);
                pieces.push(Piece { address, buffer, range: start..start + bytes });
                (address, left, start) =
                    (address + bytes as u32, left - bytes as u32, start + bytes);
            }
        }
        pieces
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_ends_with_its_extent_its_buffer_or_the_limit() {
        let extents = &[(Address(100), 5), (Address(200), 9)];
        let direct = Direct::new(extents, Buffers::Write(&[&[0; 3], &[0; 11]]));
        let pieces = direct.pieces(8).into_iter().map(|it| (it.address.0, it.buffer, it.range));
        let expected = [(100, 0, 0..3), (103, 1, 0..2), (200, 1, 2..10), (208, 1, 10..11)];
        assert_eq!(Vec::from_iter(pieces), expected);
    }
}
