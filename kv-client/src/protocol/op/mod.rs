//! A user's call on one key.
//!
//! [`attempt_calls`] makes an [`Operation`] for each call of a window. An operation looks its key up,
//! asks [`rules`] what the call does to the record that it found, and makes any change with one CAS,
//! in `commit`. Before all that, [`Merged`] can make one call of several increments on a key.

mod calls;
mod commit;
mod holdup;
mod limits;
mod merge;
mod operation;
mod order;
mod outcome;
mod read_ahead;
pub(crate) mod rules;

pub(crate) use calls::run_alone;
pub use calls::{attempt_calls, run_calls};
pub use holdup::{Holdup, Hurry, OnShortage};
pub use merge::Merged;
pub use operation::Operation;
pub use outcome::{CallResult, Outcome, Sink};
#[cfg(feature = "cluster")]
pub(crate) use {
    calls::{CallMachine, run_machines},
    commit::NewWord,
    limits::check_limits,
    operation::{Obstacle, Stepped},
    order::{Predecessors, Turn},
};
