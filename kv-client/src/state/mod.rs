//! What a client remembers: for a whole [`Session`], and in `lane` for one lane. No socket, clock or
//! thread.

mod allocator;
mod blocks;
mod cache;
mod cell;
mod clock;
mod directory;
mod epoch;
mod lane;
mod map;
mod session;
mod suspension;
mod sync;
mod unsettled;

pub(crate) use allocator::{Allocator, Answer};
pub(crate) use blocks::BlockList;
pub(crate) use cache::KeyId;
#[cfg(feature = "cluster")]
pub(crate) use cache::SeenSlot;
pub(crate) use lane::{Allocation, Context, Guess, Reports, SendGarbage, Uses};
#[cfg(feature = "cluster")]
pub use map::MapHold;
pub use session::Session;
pub(crate) use sync::{lock, random};
