//! The native half of the `farkv` package. `farkv/_native.pyi` has its types.

mod bell;
mod call;
mod connection;
mod errors;
mod local;
mod memory;
mod node;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        bell::{Bell, Pending},
        call::{Call, Metadata},
        connection::{Connection, Keys, Registration},
        node::Node,
    };
}
