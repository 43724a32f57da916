//! Moves the bytes of **bulk** values, which no batch need hold.
//!
//! Such a value has blocks in format 2. In format 1 it has a front in its record, and may have whole
//! segments too. A plain value of registered memory is moved in the same way, to save its copy.
//!
//! The values of a window move together, one **step** of bounded size at a time. A transfer can take longer
//! than a lease, and its pin would get the client fenced. So it pauses between steps when the node is
//! waiting. The operation then looks its key up again, and a read goes on only if the key still has the same
//! version, since the memory may otherwise be reused.

mod chain;
mod copy;
mod read;
mod step;
mod transfer;
mod write;

pub use chain::scatter;
pub use copy::{copy, read_into};
pub use read::{Progress, Reader, read_step};
pub use step::Step;
pub use transfer::Transfer;
pub use write::{Lack, Memory, Staged, write_owners};
