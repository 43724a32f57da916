//! Rendezvous hashing, weighted by size: a node that comes or goes moves only its own share.

use layouts::xxh3;

use crate::Map;

/// Ranks the nodes of a map that are up.
pub struct Ranking {
    /// A node is known by its address here, so that one which replaces it takes the same share.
    nodes: Vec<(u16, u64, f64, bool)>,
}

impl Ranking {
    pub fn new(map: &Map) -> Self {
        let nodes = (0..).zip(&map.nodes).filter(|(_, it)| it.is_up).map(|(index, it)| {
            let name = xxh3::hash_key(it.address.as_bytes(), map.seed);
            (index, name, it.bytes as f64, it.is_draining)
        });
        Self { nodes: nodes.collect() }
    }

    /// All of them for one partition, the best first, and those that are draining last.
    pub fn of(&self, partition: usize) -> Vec<u16> {
        let cost = |&(index, name, weight, is_draining): &(u16, u64, f64, bool)| {
            let hash = xxh3::hash_key(&(partition as u64).to_le_bytes(), name);
            let unit = ((hash >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
            // The bits of positive floats are in the order of the floats.
            (is_draining, (-unit.ln() / weight).to_bits(), index)
        };
        let mut costs: Vec<_> = self.nodes.iter().map(cost).collect();
        costs.sort_unstable();
        costs.into_iter().map(|it| it.2).collect()
    }
}
