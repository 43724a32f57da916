//! What a release has stored or sent means the same to every later one.

mod handshake;
#[cfg(target_os = "linux")]
mod stored;
mod wire;
