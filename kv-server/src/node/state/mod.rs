//! The parts of a node's state. None of them knows the [`Node`](super::Node) that holds it.

mod age;
mod allocator;
mod blocks;
mod census;
mod holdings;
mod large;
mod maps;
mod members;
mod pace;
mod policy;
mod retirements;
mod segments;
mod stragglers;
mod suspension;

pub use self::{
    age::{Age, Claim},
    allocator::{Allocator, LEFT_BY_WHOLE, Obstacle, Queue, SEGMENTS_PER_CLEANER, Waiting, Want},
    blocks::{Blocks, Lot},
    census::Census,
    holdings::{Holding, Standing},
    large::{LargeValues, Value},
    maps::Maps,
    members::{Activity, Assignment, Duty, JobEnd, Member, StalledClient},
    policy::{Eviction, Need, Policy, Urgency, Yield},
    retirements::Retirements,
    segments::{Segment, Segments, State},
    stragglers::{Name, Penalty, Stragglers},
    suspension::{Patience, Stage, Suspension},
};
