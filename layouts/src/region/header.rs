//! What a region says of itself.
//!
//! ```text
//! 0       8         12      48     64       120
//! | magic | version | shape | xxh3 | status |
//! ```

use crate::{Address, Format, Geometry, GeometryError, Shape, xxh3};

const MAGIC: [u8; 8] = *b"FarKVreg";
const COVERED_BYTES: usize = 48;

/// Bytes that are not the header of a store that this build can open.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum HeaderError {
    #[error("it is not a FarKV region")]
    NotARegion,
    #[error("it has format {0}, and this build knows formats up to {newest}; use a newer one", newest = Format::NEWEST)]
    Newer(u32),
    #[error("its header is damaged")]
    Damaged,
    #[error(transparent)]
    Impossible(#[from] GeometryError),
}

/// The header of a store.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// Its layout.
    pub geometry: Geometry,
    /// How its last node left it.
    pub status: Status,
}

impl Header {
    /// The first bytes of a region that is being formatted, and so holds nothing.
    pub const UNFINISHED: [u8; 8] = *b"FarKVnew";

    /// Reads the first bytes of a region.
    pub fn parse(bytes: &[u8]) -> Result<Self, HeaderError> {
        bytes.starts_with(&MAGIC).then_some(()).ok_or(HeaderError::NotARegion)?;
        let words: &[[u8; 8]; 15] =
            bytes.as_chunks().0.first_chunk().ok_or(HeaderError::Damaged)?;
        let [_, first, region_bytes, seed, sizes, evicts, sum, _, status @ ..] =
            words.map(u64::from_le_bytes);
        if first as u32 > Format::NEWEST as u32 {
            return Err(HeaderError::Newer(first as u32));
        }
        (sum == xxh3::hash(&bytes[..COVERED_BYTES])).then_some(()).ok_or(HeaderError::Damaged)?;
        let [.., buckets, bucket_slots, fingerprint_bits, depth_cap] = first.to_le_bytes();
        let geometry = Geometry::new(Shape {
            region_bytes,
            seed,
            segment_bytes: sizes as u32,
            lanes: (sizes >> 32) as u32,
            buckets,
            bucket_slots,
            fingerprint_bits,
            depth_cap,
            evicts: evicts != 0,
            format: Format::from_number(first as u32).ok_or(HeaderError::Damaged)?,
        })?;
        Ok(Self { geometry, status: Status::from_words(status) })
    }
}

/// The magic number goes last.
pub(super) fn write(shape: &Shape, write: &mut impl FnMut(Address, &[u8])) {
    let covered = [
        &MAGIC[..],
        &(shape.format as u32).to_le_bytes(),
        &[shape.buckets, shape.bucket_slots, shape.fingerprint_bits, shape.depth_cap],
        &shape.region_bytes.to_le_bytes(),
        &shape.seed.to_le_bytes(),
        &shape.segment_bytes.to_le_bytes(),
        &shape.lanes.to_le_bytes(),
        &u64::from(shape.evicts).to_le_bytes(),
    ]
    .concat();
    write(Address(8), &[&covered[8..], &xxh3::hash(&covered).to_le_bytes()].concat());
    write(Address(0), &MAGIC);
}

/// What the next node must know of the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// It has not stopped cleanly, so some of the region may only have been in a cache.
    pub is_in_use: bool,
    /// Its clients flushed every write.
    pub flushes: bool,
    /// It was loading a snapshot, and served nobody.
    pub is_loading: bool,
    /// The region was put on huge pages.
    pub has_huge_pages: bool,
    /// It kept a snapshot, and has served since it loaded or wrote that.
    pub is_past_snapshot: bool,
    /// It armed the [death mark](super::Lineage::DEATH_MARK_ADDRESS).
    pub has_death_mark: bool,
    /// See [`Lineage::is_proven`](super::Lineage::is_proven).
    pub is_proven: bool,
    /// The kernel's name for the boot of its host.
    pub boot: u128,
    /// Its process id, and when in that boot the process started.
    pub process: (u64, u64),
    /// A hash of the name of the cluster that the store was made for, or zero.
    pub cluster: u64,
    /// See [`Lineage::identity`](super::Lineage::identity).
    pub identity: u64,
}

impl Status {
    /// Where it is.
    pub const ADDRESS: Address = Address(64);

    /// Its bytes.
    pub fn encode(self) -> Vec<u8> {
        let Self { is_in_use, flushes, is_loading, has_huge_pages, is_past_snapshot, .. } = self;
        let flags = [
            is_in_use,
            flushes,
            is_loading,
            has_huge_pages,
            is_past_snapshot,
            self.has_death_mark,
            self.is_proven,
        ];
        let flags = (0..).zip(flags).map(|(bit, it)| u64::from(it) << bit).sum();
        let Self { boot, process: (id, start), cluster, identity, .. } = self;
        let words = [flags, boot as u64, (boot >> 64) as u64, id, start, cluster, identity];
        words.map(u64::to_le_bytes).concat()
    }

    fn from_words([flags, low, high, id, start, cluster, identity]: [u64; 7]) -> Self {
        let [
            is_in_use,
            flushes,
            is_loading,
            has_huge_pages,
            is_past_snapshot,
            has_death_mark,
            is_proven,
        ] = [1, 2, 4, 8, 16, 32, 64].map(|it| flags & it != 0);
        let boot = u128::from(low) | u128::from(high) << 64;
        Self {
            is_in_use,
            flushes,
            is_loading,
            has_huge_pages,
            is_past_snapshot,
            has_death_mark,
            is_proven,
            boot,
            process: (id, start),
            cluster,
            identity,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_comes_back_and_no_flipped_bit_of_its_shape_passes() {
        let (shape, mut bytes) = (Shape { evicts: true, ..Shape::new(1 << 30, 7) }, [0; 120]);
        write(&shape, &mut |at, data| bytes[at.0 as usize..][..data.len()].copy_from_slice(data));
        let status = Status {
            flushes: true,
            is_proven: true,
            boot: u128::MAX - 1,
            process: (3, 4),
            cluster: 5,
            identity: 6,
            ..Status::default()
        };
        bytes[64..].copy_from_slice(&status.encode());
        let header = Header::parse(&bytes).unwrap();
        assert_eq!((*header.geometry.shape(), header.status), (shape, status));
        for bit in 0..56 * 8 {
            let mut damaged = bytes;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Header::parse(&damaged).is_err(), "bit {bit}");
        }
        assert!((0..120).all(|cut| Header::parse(&bytes[..cut]).is_err()));
    }
}
