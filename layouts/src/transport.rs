//! The names of the transports.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// A way for a client's verbs to reach the region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// Reliable queue pairs, on RoCE, InfiniBand or iWARP.
    Rdma,
    /// A mapping of the region, on the node's host.
    Shm,
    /// Batches that the node carries out for the client.
    Tcp,
}

impl Transport {
    /// Every transport, the best first.
    pub const ALL: &[Self] = &[Self::Rdma, Self::Shm, Self::Tcp];

    /// Its name, as flags and reports spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rdma => "rdma",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Text that names no transport.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a transport; use rdma, shm or tcp")]
pub struct UnknownTransport(String);

impl FromStr for Transport {
    type Err = UnknownTransport;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = Self::ALL.iter().copied().find(|transport| transport.name() == text);
        named.ok_or_else(|| UnknownTransport(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_parses_back_and_other_text_is_quoted_in_the_error() {
        for &transport in Transport::ALL {
            assert_eq!(transport.to_string().parse(), Ok(transport));
        }
        let error = "u\ndp".parse::<Transport>().unwrap_err();
        assert_eq!(error.to_string(), r#""u\ndp" is not a transport; use rdma, shm or tcp"#);
    }
}
