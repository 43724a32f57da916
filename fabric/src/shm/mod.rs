//! Lanes for clients on the node's host, which map the region and use loads and CPU atomics.
//!
//! The node takes part only to pass the region's file and to lend each lane its
//! [`crate::HazardPointers`].

mod host;
mod lane;
mod lender;
mod socket;

pub(crate) use host::ShmHost;
pub(crate) use lane::{ShmConnector, ShmLane};
pub(crate) use lender::Lender;
