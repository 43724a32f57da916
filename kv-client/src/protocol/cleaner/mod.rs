//! Log cleaning and eviction. Clients do both, on a background lane, so that the node's CPU stays idle.

mod blocks;
mod chunk;
mod jobs;
mod large_values;
mod relocation;
mod sparing;
mod sweep;
mod uses;
mod victim;

pub use jobs::serve_jobs;
