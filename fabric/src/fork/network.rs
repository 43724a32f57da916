//! The C library's look-ups of names and interfaces. Each opens a socket of its own for a moment,
//! which a fork must not copy. `clippy.toml` refuses these calls elsewhere.

#![expect(clippy::disallowed_methods)]

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
};

use super::postponed_briefly;

/// The addresses of a `HOST:PORT`, from the system's resolver.
pub fn socket_addresses(name: impl ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
    postponed_briefly(|| name.to_socket_addrs().map(Vec::from_iter))
}

/// The interfaces of this network namespace, once for each of their addresses.
#[cfg(all(feature = "rdma", target_os = "linux"))]
pub(crate) fn interfaces() -> Vec<if_addrs::Interface> {
    super::postponed(if_addrs::get_if_addrs).unwrap_or_default()
}

#[cfg(all(feature = "rdma", target_os = "linux"))]
pub(crate) fn interface_index(name: &str) -> Option<u32> {
    let name = std::ffi::CString::new(name).ok()?;
    // SAFETY: it only reads the name.
    let index = super::postponed(|| unsafe { libc::if_nametoindex(name.as_ptr()) });
    (index != 0).then_some(index)
}
