//! The transport that a session uses, and why.

use fabric::Transport;

#[derive(Clone, Debug)]
pub struct Choice {
    pub transport: Transport,
    pub reason: String,
}
