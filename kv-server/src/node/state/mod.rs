//! The parts of a node's state. None of them knows the [`Node`](super::Node) that holds it.

mod allocator;
mod census;
mod large;
mod maps;
mod members;
mod policy;
mod retirements;
mod segments;

pub use self::{
    allocator::{Allocator, LEFT_BY_WHOLE, SEGMENTS_PER_CLEANER, Waiting},
    census::Census,
    large::{LargeValues, Value},
    maps::Maps,
    members::{Assignment, Duty, JobEnd, Member, StalledClient},
    policy::{Age, Eviction, Need, Policy, Urgency, Yield},
    retirements::Retirements,
    segments::{Segment, Segments, State},
};
