//! What users and every layer speak in. It depends on no other module.

mod call;
mod damage;
mod error;
mod metadata;
mod options;
mod ttl;

pub(crate) use call::{Buffers, Kind, Usage, Value, ValueUse};
pub use call::{Call, OwnedCall};
pub use damage::Damage;
pub use error::Error;
pub use metadata::Metadata;
pub use options::Options;
pub(crate) use ttl::Ttl;
