//! The native half of the `farkv` package. `farkv/_native.pyi` has its types.

mod borrows;
mod call;
mod connection;
mod errors;
mod interrupt;
mod local;
mod memory;
mod node;
mod parts;
mod prefix;
mod registration;
mod settings;
mod wakeup;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        call::{Call, Metadata},
        connection::{Connection, Keys},
        node::Server,
        registration::Registration,
        wakeup::{Pending, WakeupFd},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
