//! How lanes are offered and opened.

use serde::{Deserialize, Serialize};

/// The transports that a node serves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offers {
    /// Whether it carries out batches sent over TCP.
    pub tcp: bool,
}

/// The kind of lane that a client asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LaneRequest {
    /// This connection becomes the lane.
    Tcp,
}
