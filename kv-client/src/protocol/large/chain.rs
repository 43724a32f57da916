//! Buffers that are used as one.

use std::ops::Range;

/// A buffer that can be cut down.
pub trait Buffer: Sized + AsRef<[u8]> {
    fn part(self, range: Range<usize>) -> Self;
}

impl Buffer for &[u8] {
    fn part(self, range: Range<usize>) -> Self {
        &self[range]
    }
}

impl Buffer for &mut [u8] {
    fn part(self, range: Range<usize>) -> Self {
        &mut self[range]
    }
}

/// The parts of some buffers that hold a range of their bytes. None is empty.
pub fn slices<B: Buffer>(
    buffers: impl IntoIterator<Item = B>,
    range: Range<usize>,
) -> impl Iterator<Item = B> {
    let cut = move |next: &mut usize, buffer: B| {
        let (start, end) = (*next, *next + buffer.as_ref().len());
        *next = end;
        let inside = |offset: usize| offset.clamp(start, end) - start;
        (start < range.end).then(|| buffer.part(inside(range.start)..inside(range.end)))
    };
    buffers.into_iter().scan(0, cut).filter(|it| !it.as_ref().is_empty())
}

/// A copy of a range of some buffers' bytes.
pub fn gather(buffers: &[&[u8]], range: Range<usize>) -> Vec<u8> {
    Vec::from_iter(slices(buffers.iter().copied(), range)).concat()
}

/// Copies some bytes into buffers, from an offset on.
pub fn scatter(mut bytes: &[u8], buffers: &mut [&mut [u8]], start: usize) {
    for buffer in slices(buffers.iter_mut().map(|it| &mut **it), start..start + bytes.len()) {
        buffer.copy_from_slice(bytes.split_off(..buffer.len()).expect("the range is that long"));
    }
}
