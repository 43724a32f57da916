//! Lanes over reliable queue pairs. The node's card does all the work, unless it has no atomics.
//!
//! Only iWARP needs the connection manager. The node's offer names its port, and each lane's two ends learn
//! of each other over TCP, so the node's address need have nothing to do with its card.

mod card;
mod choice;
mod client_lane;
mod connector;
mod diagnosis;
mod error;
mod host;
mod lane;
mod loopback;
mod ports;
mod requests;
mod send_queue;
mod verbs;

pub(crate) use client_lane::ClientLane;
pub(crate) use connector::RdmaConnector;
pub(crate) use diagnosis::diagnose;
pub(crate) use error::Error;
pub(crate) use host::RdmaHost;
pub(crate) use lane::RdmaLane;
pub(crate) use verbs::{Registration, release_inherited_mappings};
