//! Moves the bytes of a **bulk** value, one above 128 KiB, which no batch need hold.
//!
//! Such a value is a front, which lies in its record, and if the value is **large** some whole
//! segments too. The record's manifest lists those, and has the checksums of both parts.
//!
//! A transfer can take longer than a lease, and its pin would get the client fenced. So it pauses
//! between segments when the node is waiting. The operation then looks its key up again, and a read
//! goes on only if the key still has the same version, since the segments may otherwise be reused.

mod read;
mod stream;
mod transfer;
mod write;

pub use read::{Destination, Layout};
pub use stream::read_into;
pub use transfer::{Progress, Transfer};
pub use write::{write_record, write_segments};
