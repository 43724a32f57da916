//! The operations, each written once over any lane. No socket, clock or thread.
//!
//! GET, the writes and the cleaner's moves are small state machines, and one loop steps a window
//! of them, one batch a round. Rarer work is `async fn`. The blocking calls and the simulator both
//! drive this code.

mod audit;
mod bulk;
mod calls;
mod clean;
mod export;
mod flush;
mod glance;
mod jobs;
mod lookup;
mod moves;
mod operation;
mod outcome;
mod path;
mod probe;
mod rebuild;
mod replica;
mod scan;
mod stream;
mod swap;
mod sweep;
mod verify;
mod walk;
mod window;
mod worker;

pub use audit::Survey;
pub use export::Export;
pub use outcome::{Ending, Outcome, Sink};
pub use window::WINDOW;
pub use worker::{Conduit, Stop, Worker};
#[cfg(feature = "cluster")]
pub(crate) use {
    calls::read_after,
    operation::{absent, add},
    replica::{Place, Sighting, Terms},
    window::members,
};
