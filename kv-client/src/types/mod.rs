//! What users and every layer speak in. It depends on no other module.

mod bookmark;
mod call;
mod damage;
mod error;
mod metadata;
mod options;
mod revision;
mod ttl;

pub(crate) use bookmark::Bookmark;
pub(crate) use call::{Buffers, Kind, Usage, Value, ValueUse};
pub use call::{Call, OwnedCall};
pub use damage::Damage;
pub use error::Error;
pub use metadata::Metadata;
pub use options::Options;
pub(crate) use revision::Edit;
pub use revision::Revision;
pub(crate) use ttl::Ttl;
