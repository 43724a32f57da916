//! The hash index: a directory of pages, pages of buckets, buckets of slots.

mod bucket;
mod directory;
mod hash;
pub mod page;
mod slot;

pub use bucket::{BucketScan, MAX_BUCKET_SLOTS, SlotSet};
pub use directory::{DirectoryWord, Leaf, TrieNode};
pub use hash::KeyHash;
pub use slot::Slot;
