//! A set of the machines of one window is a `u64`, with a bit for each.

/// The most calls that a lane has in flight.
pub const WINDOW: usize = u64::BITS as usize;

/// The set of the first `count` machines.
#[inline]
pub fn first(count: usize) -> u64 {
    u64::MAX.unbounded_shr((WINDOW - count) as u32)
}

/// The indices in a set, lowest first.
#[inline]
pub fn indices(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(index)
    })
}
