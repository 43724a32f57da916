//! What a region records of its place in a cluster, so that an old copy cannot pass for the store.
//!
//! ```text
//! 192          200         208        216            224           232   1024         2048
//! | death mark | successor | is bound | cluster seed | last served |     | partitions |
//! ```
//!
//! A node that knows none of this leaves these bytes alone, and clears the flags of [`Status`] that
//! vouch for them.

use super::{Status, TIME_ADDRESS};
use crate::{Address, Moment};

const WORDS_ADDRESS: Address = Address(200);
const PARTITIONS_ADDRESS: Address = Address(1024);

/// A set of a cluster's partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partitions([u8; Self::CAPACITY / 8]);

impl Partitions {
    /// The most that a cluster may have.
    pub const CAPACITY: usize = 8192;

    /// Whether it has a partition.
    pub fn contains(&self, partition: usize) -> bool {
        self.0.get(partition / 8).is_some_and(|it| it >> (partition % 8) & 1 == 1)
    }
}

impl FromIterator<usize> for Partitions {
    fn from_iter<T: IntoIterator<Item = usize>>(partitions: T) -> Self {
        let mut bits = [0; Self::CAPACITY / 8];
        for partition in partitions.into_iter().filter(|&it| it < Self::CAPACITY) {
            bits[partition / 8] |= 1 << (partition % 8);
        }
        Self(bits)
    }
}

/// Which node of which cluster a store last was. Each start of a node has a new identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lineage {
    /// The last node whose every write the store has. It is one that no map has if writes may be lost.
    pub identity: u64,
    /// A node that was taking that one's place in the map, and may have done so.
    pub successor: Option<u64>,
    /// The seed of the map, which is drawn when a cluster is made. None until the store has joined one.
    pub cluster_seed: Option<u64>,
    /// Whether the store is known to be as that node left it, and not a copy from earlier in its life.
    pub is_proven: bool,
    /// The partitions that the node was a member of.
    pub partitions: Partitions,
    /// The latest time that a node had told its clients when the lineage was first recorded. A node
    /// that only waits for a cluster moves the region's own time on, and leaves this one.
    pub last_served: Moment,
}

impl Lineage {
    /// The word that the kernel marks when the node's process ends.
    pub const DEATH_MARK_ADDRESS: Address = Address(192);

    /// That of an empty store.
    pub fn new(identity: u64) -> Self {
        let partitions = Partitions::from_iter([]);
        Self {
            identity,
            successor: None,
            cluster_seed: None,
            is_proven: true,
            partitions,
            last_served: Moment(0),
        }
    }

    /// Reads a whole header. Returns also the word at [`Self::DEATH_MARK_ADDRESS`].
    pub fn parse(header: &[u8], status: Status) -> Option<(Self, u64)> {
        let from = |address: Address| header.get(address.0 as usize..);
        let words = from(Self::DEATH_MARK_ADDRESS)?.as_chunks().0.first_chunk()?;
        let [death_mark, successor, is_bound, seed, last_served] = words.map(u64::from_le_bytes);
        let time = u64::from_le_bytes(*from(TIME_ADDRESS)?.first_chunk()?);
        let this = Self {
            identity: status.identity,
            successor: (successor != 0).then_some(successor),
            cluster_seed: (is_bound != 0).then_some(seed),
            is_proven: status.is_proven,
            partitions: Partitions(*from(PARTITIONS_ADDRESS)?.first_chunk()?),
            last_served: Moment(if last_served == 0 { time } else { last_served }),
        };
        Some((this, death_mark))
    }

    /// What to write where, for the part that is not in the [`Status`].
    pub fn encode(&self) -> [(Address, Vec<u8>); 3] {
        let (successor, seed) = (self.successor.unwrap_or(0), self.cluster_seed);
        [
            // The seed goes first, so that a node which dies here is not bound to a seed of zero.
            (
                WORDS_ADDRESS + 16,
                [seed.unwrap_or(0), self.last_served.0].map(u64::to_le_bytes).concat(),
            ),
            (WORDS_ADDRESS, [successor, seed.is_some().into()].map(u64::to_le_bytes).concat()),
            (PARTITIONS_ADDRESS, self.partitions.0.to_vec()),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lineage_comes_back_and_a_header_of_zeros_is_bound_to_no_cluster() {
        let (mut header, status) = ([0; 4096], Status { identity: 7, ..Status::default() });
        let unbound = Lineage { is_proven: false, ..Lineage::new(7) };
        assert_eq!(Lineage::parse(&header, status), Some((unbound.clone(), 0)));
        let partitions = Partitions::from_iter([0, 9, 8191]);
        assert_eq!(Vec::from_iter((0..9000).filter(|&it| partitions.contains(it))), [0, 9, 8191]);
        let bound = Lineage { successor: Some(8), cluster_seed: Some(0), partitions, ..unbound };
        let bound = Lineage { last_served: Moment(5), ..bound };
        header[TIME_ADDRESS.0 as usize] = 6;
        for (address, bytes) in bound.encode() {
            header[address.0 as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
        assert_eq!(Lineage::parse(&header, status), Some((bound, 0)));
        assert_eq!(Lineage::parse(&header[..2047], status), None);
    }
}
