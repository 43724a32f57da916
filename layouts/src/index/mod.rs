//! The hash index: a directory of pages, pages of buckets, buckets of slots.

mod bucket;
mod directory;
mod hash;
pub mod page;
mod slot;

pub use bucket::{MAX_BUCKET_SLOTS, Places, Survey};
pub use directory::{Leaf, Link, Node};
pub use hash::KeyHash;
pub use slot::Slot;
