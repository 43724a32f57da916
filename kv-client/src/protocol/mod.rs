//! The protocol of one node, written once over any lane. It has no socket, clock or thread, so the
//! simulator runs the very code that ships.
//!
//! Each module uses only those above it here. `docs/design.md` traces a GET and a PUT through them.
//!
//! | Module | Job |
//! |---|---|
//! | [`engine`] | Pins a lane's epoch, posts its batches, and steps state machines together. |
//! | [`index`] | Finds a key's slot, reads pages, and rebuilds a page that is full. |
//! | [`large`] | Streams the bytes of values that are too long for a batch. |
//! | [`op`] | A user's call on one key: its rules, its state machine and its CAS. |
//! | [`cleaner`] | The background jobs that the node hands out to get memory back. |
//! | [`inspect`] | Walks over the whole index: scan, audit and export. |

pub mod cleaner;
pub mod engine;
pub mod index;
pub mod inspect;
mod large;
pub mod op;
