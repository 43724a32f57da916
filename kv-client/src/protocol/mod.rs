//! The operations, each written once over any lane. No socket, clock or thread.
//!
//! GET, the writes and the cleaner's moves are small state machines, and one loop steps a window
//! of them, one batch a round. Rarer work is `async fn`. The blocking calls and the simulator both
//! drive this code.

mod audit;
mod calls;
mod clean;
mod glance;
mod jobs;
mod lookup;
mod operation;
mod path;
mod probe;
mod rebuild;
mod sweep;
mod walk;
mod window;
mod worker;

pub use audit::{Damage, Survey};
pub use calls::{Ending, Outcome};
pub use window::WINDOW;
pub use worker::{Conduit, Stop, Worker};
