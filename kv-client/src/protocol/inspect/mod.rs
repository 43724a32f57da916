//! Walks over the whole index while others work. Each page is read in a pinned section of its own, so
//! a slow consumer holds back no memory.

mod audit;
mod export;
mod scan;

pub use audit::{Audit, Depth, audit_page};
pub(crate) use export::{Export, export_page};
pub use scan::scan_page;
