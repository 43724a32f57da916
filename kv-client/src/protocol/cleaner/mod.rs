//! Log cleaning and eviction. Clients do both, on a background lane, so that the node's CPU stays idle.

mod chunk;
mod jobs;
mod large_values;
mod relocation;
mod sweep;
mod victim;

pub use jobs::serve_jobs;
