//! The hash index, from the client's side: a directory of pages, and in each page a key's two buckets.
//!
//! A [`Lookup`] finds one key. It drives a [`Probe`], which reads the buckets and asks the directory
//! when they cannot be trusted alone. The rest works on whole pages.

mod directory;
mod lookup;
mod page;
mod probe;
mod rebuild;

pub use directory::load_directory;
pub(crate) use lookup::{Finding, Lookup, Needs, Source};
pub(crate) use page::{Page, Part, Reading, read_page, read_records};
pub(crate) use probe::{Buckets, Probe, Probed};
pub(crate) use rebuild::{Cause, rebuild};
