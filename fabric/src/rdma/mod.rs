//! Lanes over reliable queue pairs. The node's card does all the work, unless it has no atomics.
//!
//! Only iWARP needs the connection manager. The node's offer names its port, and each lane's two ends learn
//! of each other over TCP, so the node's address need have nothing to do with its card.

mod barrier;
mod card;
mod choice;
mod client_lane;
mod connector;
mod device;
mod devices;
mod diagnosis;
mod dialler;
mod error;
mod host;
mod keeper;
mod lane;
mod loopback;
mod node_swaps;
mod numa;
mod pinned_areas;
mod ports;
mod proof;
mod requests;
mod send_queue;
mod served_lanes;
mod served_port;
mod spread;
mod stripes;
mod verbs;

pub(crate) use client_lane::ClientLane;
pub(crate) use connector::RdmaConnector;
pub(crate) use devices::HeldDevices;
pub(crate) use diagnosis::{diagnose, usable_devices};
pub(crate) use error::Error;
pub(crate) use host::RdmaHost;
pub(crate) use lane::RdmaLane;
pub(crate) use numa::NearCard;
pub(crate) use pinned_areas::Pins;
pub(crate) use stripes::Stripes;
pub(crate) use verbs::release_inherited_mappings;
