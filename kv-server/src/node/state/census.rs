//! The progress of a census.

use std::time::Duration;

use layouts::SegmentId;

use super::segments::Segment;

/// A count under way.
#[derive(Debug)]
pub struct Census {
    pub began: Duration,
    pub losses: u64,
    /// The segments in doubt, as they were when it began.
    pub sealed: Vec<(SegmentId, Segment)>,
    pub live: Vec<u32>,
    /// The lowest hash that is not yet counted.
    pub cursor: u64,
    /// After a client could not finish a slice, when to try again.
    pub rests_until: Duration,
}
