//! How lanes are offered and opened, and the hazard pointers by which an `shm` lane is fenced.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{SegmentId, control::Ticket, rdma, region::HAZARD_BYTES};

/// The transports that a node serves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offers {
    /// Whether it carries out batches sent over TCP.
    pub tcp: bool,
    /// The abstract Unix socket that takes each [`ShmRequest`]. No two nodes have the same.
    pub shm: Option<String>,
    /// The port on which it serves RDMA.
    pub rdma: Option<rdma::Offer>,
}

/// The kind of lane that a client asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LaneRequest {
    /// This connection becomes the lane. The answer is `()`, and [`crate::tcp`] follows.
    Tcp,
    /// The answer is an [`rdma::Endpoint`], or for a managed address an [`rdma::Rendezvous`]. The
    /// lane lasts while this connection stays open.
    Rdma(rdma::Request),
    /// Like `Tcp`, for the compare-and-swaps of an `rdma` lane that has none.
    Swaps,
    /// On a Unix socket, what the `shm` socket would be asked.
    ShmRegion,
    /// Likewise.
    ShmLane,
    /// Like `Rdma`, in a partition and at a service level.
    RdmaOfClass(rdma::Request, rdma::LinkClass),
}

/// The only frame that a client sends on a connection to the `shm` socket. An answer that is no
/// refusal comes with a file descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ShmRequest {
    /// Answered with a zero, and the region's file opened as the client may use it.
    Region(Ticket),
    /// Answered with a lane's number as a `u32`, and a file that the client must keep open for as
    /// long as it may touch that lane's hazard pointers.
    Lane(Ticket),
}

/// The words of an `shm` lane's hazard pointers.
///
/// A fenced lane keeps its mapping, so a stalled batch could change a segment after its reuse. The
/// lane therefore lists here the segments that the batch may touch, and the node reuses no listed
/// segment (I5). `fabric::HazardPointers` has the order of the loads and stores.
///
/// ```text
/// | revoked | count | pointer 0 | pointer 1 | ... | pointer 13 |
/// ```
#[derive(Debug)]
pub struct HazardWords;

impl HazardWords {
    /// The number of words for one lane.
    pub const ALL: usize = HAZARD_BYTES as usize / 8;
    /// The revoked flag: 1 once the node has fenced the lane, 2 while it is suspended, and otherwise 0.
    pub const REVOKED: usize = 0;
    /// How many hazard pointers are published. Zero between batches.
    pub const COUNT: usize = 1;
    /// The first [`HazardPointer`]. The other pointers follow.
    pub const FIRST: usize = 2;
    /// The most hazard pointers that can be published at once.
    pub const CAPACITY: usize = Self::ALL - Self::FIRST;
}

/// A run of segments that a batch may change, or that a word of its CAS points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HazardPointer(pub u64);

impl HazardPointer {
    /// The run from `first` to `last`, both included.
    #[inline]
    pub fn new(first: SegmentId, last: SegmentId) -> Self {
        Self(u64::from(first.0) | u64::from(last.0) << 32)
    }

    /// The numbers of the segments. A client wrote them, so the region need not have such segments.
    pub fn segments(self) -> RangeInclusive<u32> {
        self.0 as u32..=(self.0 >> 32) as u32
    }
}
