//! Lanes for clients with no card: the node carries out each batch, on a thread for each lane.

mod host;
mod lane;
mod request;
mod responder;
mod spinner;

use std::io;

pub(crate) use host::TcpHost;
pub(crate) use lane::TcpLane;
use layouts::Address;
pub use request::Plan;

use crate::Region;

/// The one agent that does the atomics on a region: the CPU, or the card if the node serves RDMA.
pub(crate) trait Atomics: Send + Sync {
    /// Runs a compare-and-swap on a word of the region, after every store that this thread has
    /// made, and returns the word that was there. A fence waits for this call, so once it has
    /// returned, even with an error, the swap must have happened or never happen.
    fn cas(&self, address: Address, expected: u64, new: u64) -> io::Result<u64>;
}

impl Atomics for Region {
    fn cas(&self, address: Address, expected: u64, new: u64) -> io::Result<u64> {
        Region::cas(self, address, expected, new).map_err(io::Error::other)
    }
}
