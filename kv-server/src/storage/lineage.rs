//! What the way in which a store's last node ended says of the store.

use fabric::hooks::{Mistake, planted};
use layouts::region::Lineage;

/// How a region shows its last node to have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The node stopped or died, and the region is as the node left it.
    Final,
    /// The region lacks writes: it was copied while the node ran, or was not saved whole.
    Incomplete,
    /// The region is whole, but could be such a copy: the node set no death mark, or lost its power.
    Unknown,
}

impl Ending {
    /// The lineage that the next node starts with. `unused` is an identity that no node has had.
    pub fn apply(self, lineage: Lineage, unused: u64) -> Lineage {
        match self {
            Self::Final => lineage,
            Self::Incomplete if planted(Mistake::TrustRunningCopy) => lineage,
            Self::Incomplete => Lineage { identity: unused, successor: None, ..lineage },
            Self::Unknown => Lineage { is_proven: false, ..lineage },
        }
    }
}
