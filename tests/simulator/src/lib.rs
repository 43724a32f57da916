//! Runs the shipped client and node on one thread, in virtual time, on a fabric that does the worst
//! that a lane may. One seed decides a whole run. Without the `simulation` feature this is empty.

#![cfg(feature = "simulation")]

mod audit;
mod calls;
mod card;
mod client;
mod cluster;
#[cfg(doctest)]
mod compile_checks;
mod connection;
mod executor;
mod flight;
mod history;
mod host;
mod lane;
mod link;
mod model;
mod plan;
mod power;
mod record;
mod restart;
mod run;
mod workload;
mod world;

pub use fabric::hooks::Mistake;
pub use run::{CLUSTER_MISTAKES, Failure, MISTAKES, Report, Run};
