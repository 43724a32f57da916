//! A client's settings.

use std::{path::PathBuf, time::Duration};

use fabric::{
    GidChoice, RdmaSettings, Transport,
    control::{Token, text_variable},
};

use super::Error;

/// The settings of a [`Client`](crate::Client). The defaults suit most uses.
#[derive(Clone, Debug)]
pub struct Options {
    pub(crate) transport: Option<Transport>,
    pub(crate) timeout: Duration,
    pub(crate) fail_fast: Option<bool>,
    pub(crate) lanes: usize,
    pub(crate) cache_bytes: usize,
    pub(crate) as_card: bool,
    pub(crate) token: Option<Token>,
    pub(crate) token_file: Option<PathBuf>,
    pub(crate) tls_ca: Option<PathBuf>,
    pub(crate) rdma: RdmaSettings,
    pub(crate) time_one_in: u32,
    pub(crate) reads_environment: bool,
    #[cfg(feature = "cluster")]
    pub(crate) etcd: membership::Credentials,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            transport: None,
            timeout: Self::DEFAULT_TIMEOUT,
            fail_fast: None,
            lanes: 1,
            cache_bytes: 64 << 20,
            as_card: false,
            token: None,
            token_file: None,
            tls_ca: None,
            rdma: RdmaSettings::default(),
            time_one_in: 64,
            reads_environment: true,
            #[cfg(feature = "cluster")]
            etcd: membership::Credentials::default(),
        }
    }
}

impl Options {
    /// The deadline of a call unless another is set.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

    /// Uses this transport and no other. With `None`, the default, it takes the best that works,
    /// and goes on over `tcp` while the RDMA path is down.
    pub fn transport(mut self, transport: impl Into<Option<Transport>>) -> Self {
        self.transport = transport.into();
        self
    }

    /// The deadline of connecting and of each call. In a batch it starts again after each 64 calls,
    /// and after each large value. Keep it above the node's lease, for which a stalled
    /// client can hold memory back.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// For a cache: the client starts without its store, and connects in the background. While a node
    /// is known to be down, calls that need it give [`Error::Unavailable`] at once. The default is
    /// `FARKV_FAIL_FAST`, or else off.
    ///
    /// A node is known to be down once a session with it has ended or a call to it has timed out,
    /// and it has then refused a new connection or left one unanswered for 100 ms. So give such a client
    /// a short [timeout](Options::timeout). Connecting waits that long for the first attempt, and fails
    /// only for a cause that waiting cannot mend, such as a wrong token.
    pub fn fail_fast(mut self, fails_fast: bool) -> Self {
        self.fail_fast = Some(fails_fast);
        self
    }

    /// Opens this many lanes at once, from 1 to 250. More are opened, up to 64, as threads contend.
    pub fn lanes(mut self, lanes: usize) -> Self {
        self.lanes = lanes.clamp(1, 250);
        self
    }

    /// Bounds the caches that save round trips on `rdma` and `tcp`: copies of the index, at about 13
    /// bytes for each key of the store, and 32 bytes for each key that the client writes. The default
    /// is 64 MiB, and a cluster's nodes share it. Zero turns them off. Memory is taken as they fill.
    pub fn cache_bytes(mut self, bytes: usize) -> Self {
        self.cache_bytes = bytes;
        self
    }

    /// Proves this token to the node. The default is `FARKV_TOKEN`, or else `FARKV_TOKEN_FILE`.
    pub fn token(mut self, token: Token) -> Self {
        (self.token, self.token_file) = (Some(token), None);
        self
    }

    /// Proves the first token of this file, which is read anew for each session.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        (self.token, self.token_file) = (None, Some(path.into()));
        self
    }

    /// Insists on TLS, and on a certificate for the node's name from an authority in this PEM file.
    /// The default is `FARKV_TLS_CA`. It needs the feature `tls`, and does not cover RDMA traffic.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls_ca = Some(path.into());
        self
    }

    /// What a cluster's etcd asks of its clients. The default is the `FARKV_ETCD_*` variables.
    #[cfg(feature = "cluster")]
    pub fn etcd(mut self, credentials: crate::EtcdCredentials) -> Self {
        self.etcd = credentials;
        self
    }

    /// Considers only these RDMA devices, such as `mlx5_1` or `mlx5_0,mlx5_1`. The default
    /// is `FARKV_RDMA_DEVICE`.
    pub fn rdma_device(mut self, name: impl Into<String>) -> Self {
        self.rdma.device = Some(name.into());
        self
    }

    /// The traffic class of its RDMA lanes. The default is `FARKV_RDMA_TRAFFIC_CLASS`, or the node's.
    pub fn rdma_traffic_class(mut self, class: u8) -> Self {
        self.rdma.traffic_class = Some(class);
        self
    }

    /// On RoCE, uses only the addresses of this network interface. The default is `FARKV_RDMA_INTERFACE`.
    pub fn rdma_interface(mut self, name: impl Into<String>) -> Self {
        self.rdma.interface = Some(name.into());
        self
    }

    /// Uses only this GID. The default is `FARKV_RDMA_GID`.
    pub fn rdma_gid(mut self, gid: GidChoice) -> Self {
        self.rdma.gid = Some(gid);
        self
    }

    /// The largest path MTU: 256, 512, 1024, 2048 or 4096. The default is `FARKV_RDMA_MTU`, or the port's.
    pub fn rdma_mtu(mut self, bytes: u16) -> Self {
        self.rdma.mtu = Some(bytes);
        self
    }

    /// The InfiniBand partition, such as `0x8001`. The default is `FARKV_RDMA_PARTITION_KEY`.
    pub fn rdma_partition_key(mut self, key: u16) -> Self {
        self.rdma.partition_key = Some(key);
        self
    }

    /// From 0 to 15. On RoCE, it gives the VLAN priority. The default is `FARKV_RDMA_SERVICE_LEVEL`.
    pub fn rdma_service_level(mut self, level: u8) -> Self {
        self.rdma.service_level = Some(level);
        self
    }

    /// For the programs: replaces every RDMA setting.
    #[doc(hidden)]
    pub fn rdma(mut self, settings: RdmaSettings) -> Self {
        self.rdma = settings;
        self
    }

    /// Times one call or window in this many for the [metrics](crate::Client::metrics), or with zero
    /// none. The default is 64, since reading the clock can take as long as a call on `shm`.
    pub fn time_one_in(mut self, calls: u32) -> Self {
        self.time_one_in = calls;
        self
    }

    /// For a node's own client: takes no token or authority from the environment.
    #[doc(hidden)]
    pub fn without_environment(mut self) -> Self {
        self.reads_environment = false;
        self
    }

    /// For measuring the client's own time: drives an `shm` lane as it would a card's, with the
    /// address cache and with every verb in a batch.
    #[doc(hidden)]
    pub fn like_a_card(mut self, as_card: bool) -> Self {
        self.as_card = as_card;
        self
    }

    /// The options that a client's sessions go by.
    pub(crate) fn resolved(mut self) -> Result<Self, Error> {
        if self.fail_fast.is_none()
            && let Some(text) = text_variable("FARKV_FAIL_FAST").filter(|_| self.reads_environment)
        {
            self.fail_fast = Some(match &*text.to_lowercase() {
                "1" | "true" | "yes" | "on" => true,
                "0" | "false" | "no" | "off" => false,
                _ => {
                    let why = format!("FARKV_FAIL_FAST must be true or false, not {text:?}");
                    return Err(Error::Setting(why.into()));
                }
            });
        }
        if self.fails_fast() {
            // Its calls may have less time than connecting takes.
            self.timeout = self.timeout.max(Self::DEFAULT_TIMEOUT);
        }
        Ok(self)
    }

    pub(crate) fn fails_fast(&self) -> bool {
        self.fail_fast == Some(true)
    }
}
