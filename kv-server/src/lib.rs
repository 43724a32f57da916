//! The FarKV memory node, to run inside a test or an application.
//!
//! ```
//! use kv_server::{Config, Server};
//!
//! let server = Server::start(Config::new(64 << 20).listen("127.0.0.1:0"))?;
//! println!("serving at {}", server.address());
//! # Ok::<(), kv_server::Error>(())
//! ```

#[cfg(feature = "cluster")]
mod cluster;
mod config;
mod error;
#[cfg(feature = "simulation")]
pub mod node;
#[cfg(not(feature = "simulation"))]
mod node;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod program;
mod runtime;
mod storage;

pub use config::{Atomics, Config, Durability, WhenFull};
pub use error::Error;
pub use fabric::{GidChoice, Transport, control::Token};
pub use layouts::{Format, UnknownFormat};
pub use runtime::Server;
#[cfg(feature = "simulation")]
pub use storage::Ending;
pub use storage::{Audit, Origin};
