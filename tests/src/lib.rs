//! What the whole-system tests and `soak` share: real processes, and the scenarios that run small
//! in the one and at full size in the other. `docs/testing.md` is the manual.

pub mod data;
pub mod fixtures;
pub mod harness;
mod history;
pub mod parsers;
pub mod scenarios;
pub mod workers;

/// The Rust in these pages runs as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/cache.md")]
#[doc = include_str!("../../docs/rust.md")]
struct Pages;
