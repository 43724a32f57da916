//! Today's bindgen under the version that rdma-sys asks for, which panics with libclang 18.

pub use current::*;
