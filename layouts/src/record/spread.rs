//! Where the bytes of a value lie in the region, and which of them each checksum covers.

use std::ops::Range;

use super::{Division, Head, Header, Manifest, Size, Sum};
use crate::{Address, Geometry, xxh3};

/// Offsets count from the first byte that it holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spread {
    /// The offsets that each extent holds, and its address.
    extents: Vec<(Range<usize>, Address)>,
    /// The offset at which each checksum ends.
    ends: Vec<usize>,
}

impl Spread {
    /// `ends` must rise, and stay within the extents.
    pub fn new(
        extents: impl IntoIterator<Item = (Address, u32)>,
        ends: impl IntoIterator<Item = usize>,
    ) -> Self {
        let with_offsets = |end: &mut usize, (address, bytes): (Address, u32)| {
            *end += bytes as usize;
            Some((*end - bytes as usize..*end, address))
        };
        let extents = extents.into_iter().filter(|it| it.1 > 0).scan(0, with_offsets).collect();
        Self { extents, ends: ends.into_iter().collect() }
    }

    /// Under one checksum.
    pub fn whole(extents: impl IntoIterator<Item = (Address, u32)>) -> Self {
        let mut this = Self::new(extents, []);
        this.ends.extend(this.extents.last().map(|it| it.0.end));
        this
    }

    /// How many bytes it holds.
    pub fn bytes(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// How many checksums it has.
    pub fn checks(&self) -> usize {
        self.ends.len()
    }

    /// The number of the checksum that covers an offset.
    pub fn check_at(&self, offset: usize) -> usize {
        self.ends.partition_point(|&end| end <= offset)
    }

    /// What must be read to check those bytes of a range that it holds.
    pub fn covering(&self, range: Range<usize>) -> Range<usize> {
        let end = range.end.min(self.bytes());
        if range.start >= end {
            return 0..0;
        }
        let start = self.check_at(range.start).checked_sub(1).map_or(0, |it| self.ends[it]);
        start..self.ends[self.check_at(end - 1)]
    }

    /// Where the bytes of a range are, in order.
    pub fn extents(&self, range: Range<usize>) -> impl Iterator<Item = (Address, u32)> {
        let first = self.extents.partition_point(|it| it.0.end <= range.start);
        self.extents[first..].iter().map_while(move |(own, address)| {
            let (start, end) = (own.start.max(range.start), own.end.min(range.end));
            (start < end).then(|| (*address + (start - own.start) as u32, (end - start) as u32))
        })
    }
}

/// Makes the checksums of a [`Spread`] from its bytes, which come in order and in any stretches.
#[derive(Clone, Debug, Default)]
pub struct Summing {
    /// The offset of the next byte.
    pub at: usize,
    /// Of the checksum that is under way.
    pub partial: Option<Sum>,
}

impl Summing {
    /// Takes the next bytes, and adds each checksum that they complete to `sums`.
    pub fn add(&mut self, mut bytes: &[u8], spread: &Spread, sums: &mut Vec<u64>) {
        while !bytes.is_empty() {
            let (end, own) = (spread.ends[spread.check_at(self.at)], bytes);
            let own = &own[..own.len().min(end - self.at)];
            (self.at, bytes) = (self.at + own.len(), &bytes[own.len()..]);
            if self.at == end && self.partial.is_none() {
                sums.push(xxh3::hash(own));
                continue;
            }
            self.partial.get_or_insert_default().add(own);
            sums.extend(self.partial.take_if(|_| self.at == end).map(|it| it.finish()));
        }
    }
}

/// A bulk value, as its record describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored<'a> {
    /// All but the remainder.
    pub spread: Spread,
    /// What its checksums must come to.
    pub sums: Vec<u64>,
    /// The end of the value, which the record's own checksum covers.
    pub remainder: &'a [u8],
}

impl<'a> Stored<'a> {
    /// From a sound record at an address, unless no client could have written that.
    pub fn parse(
        header: &Header,
        body: &'a [u8],
        address: Address,
        geometry: &Geometry,
    ) -> Option<Self> {
        let (size, key_bytes) = (header.size()?, header.key_bytes());
        if size.is_in_blocks() {
            let Head { runs, sums, remainder } = header.head(body, geometry)?;
            let division = Division::of(key_bytes, header.value_bytes(), geometry);
            return Some(Self { spread: division.spread(&runs, geometry), sums, remainder });
        }
        let Manifest { front_sum, rest_sum, segments } =
            Manifest::parse(body, key_bytes, size, geometry)?;
        let (Size { value_bytes, .. }, front_bytes) = (size, size.front_bytes(geometry));
        let front = (address + header.covered_end() as u32, front_bytes);
        let front_check = (front_bytes > 0).then_some((front_bytes as usize, front_sum));
        let rest_check = (value_bytes > front_bytes).then_some((value_bytes as usize, rest_sum));
        let (ends, sums): (Vec<_>, _) = front_check.into_iter().chain(rest_check).unzip();
        let extents = [front].into_iter().chain(size.shares(&segments, *geometry));
        Some(Self { spread: Spread::new(extents, ends), sums, remainder: &[] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_needs_only_the_checksums_that_it_overlaps_however_its_bytes_come() {
        let extents = [(Address(1000), 64), (Address(0), 0), (Address(2000), 64)];
        let (spread, value) = (Spread::new(extents, [50, 100, 110]), Vec::from_iter(0..110));
        let ranges = [0..1, 49..51, 50..100, 109..500, 110..500, 7..7];
        assert_eq!(
            ranges.map(|it| spread.covering(it)),
            [0..50, 0..100, 50..100, 100..110, 0..0, 0..0]
        );
        let parts = Vec::from_iter(spread.extents(50..100));
        assert_eq!(parts, [(Address(1050), 14), (Address(2000), 36)]);
        for stretch in 1..=110 {
            let (mut summing, mut sums) = (Summing::default(), Vec::new());
            value.chunks(stretch).for_each(|it| summing.add(it, &spread, &mut sums));
            assert_eq!(sums, [0..50, 50..100, 100..110].map(|it| xxh3::hash(&value[it])));
        }
    }
}
