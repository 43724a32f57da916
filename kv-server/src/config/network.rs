//! The settings that say where a node is reached, how, and by whom.

use std::{io, net::SocketAddr, path::PathBuf};

use fabric::{
    GidChoice, RdmaSettings, Transport,
    control::{HostPort, NODE_PORT, Token},
};
use layouts::control::Access;

use super::Config;
use crate::Error;

/// The port of the metrics, if their address names none.
const METRICS_PORT: u16 = 9420;

/// What carries out compare-and-swap on a node that serves `rdma`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "program", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Atomics {
    /// The card, if it can.
    #[default]
    Auto,
    /// The node's CPU, which clients reach over TCP.
    Node,
}

#[derive(Clone, Debug)]
pub(crate) struct Network {
    pub listen: String,
    pub advertise: Option<String>,
    pub socket: Option<PathBuf>,
    pub metrics: Option<String>,
    pub transports: Vec<Transport>,
    pub rdma: RdmaSettings,
    pub tokens: Vec<(Access, Token)>,
    pub token_files: Vec<(Access, PathBuf)>,
    pub is_insecure: bool,
    pub tls: Option<(PathBuf, PathBuf)>,
    pub max_clients: usize,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            listen: Config::DEFAULT_LISTEN.to_owned(),
            advertise: None,
            socket: None,
            metrics: None,
            transports: Vec::new(),
            rdma: RdmaSettings::default(),
            tokens: Vec::new(),
            token_files: Vec::new(),
            is_insecure: false,
            tls: None,
            max_clients: Config::DEFAULT_MAX_CLIENTS,
        }
    }
}

fn parse(address: &str, default_port: u16, purpose: &str) -> Result<HostPort, Error> {
    HostPort::parse(address, default_port)
        .map_err(|why| Error::Setting(format!("{address:?} is no HOST:PORT to {purpose}: {why}")))
}

impl Network {
    /// Where clients are to connect.
    pub fn listen_address(&self) -> Result<HostPort, Error> {
        HostPort::parse(&self.listen, NODE_PORT).map_err(|why| Error::Listen {
            address: self.listen.clone(),
            cause: io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("it is no HOST:PORT: {why}"),
            ),
        })
    }

    /// The address that a node which is bound to `bound` gives as its own.
    pub fn advertised(&self, bound: SocketAddr) -> Result<String, Error> {
        let Some(address) = &self.advertise else { return Ok(bound.to_string()) };
        match parse(address, bound.port(), "advertise")? {
            HostPort { port: 0, .. } => Err(Error::Setting(format!(
                "{address:?} is no HOST:PORT to advertise: its port is 0"
            ))),
            address => Ok(address.to_string()),
        }
    }
}

impl Config {
    /// Where a node listens unless told otherwise.
    pub const DEFAULT_LISTEN: &str = "127.0.0.1:7420";
    /// How many clients it takes unless told otherwise.
    pub const DEFAULT_MAX_CLIENTS: usize = 4096;

    /// Listens at `HOST:PORT`, or at port 7420 of `HOST`. Port 0 picks a free one. Beyond loopback, that needs a token.
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.network.listen = address.into();
        self
    }

    /// The `HOST:PORT` by which others reach it, where that is not the one that it listens at. A bare
    /// `HOST` has the port that it listens at.
    pub fn advertise(mut self, address: impl Into<String>) -> Self {
        self.network.advertise = Some(address.into());
        self
    }

    /// Listens at a Unix socket too, by which `shm` reaches other namespaces. It has no TLS.
    pub fn socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.network.socket = Some(path.into());
        self
    }

    /// Serves `/metrics`, `/alive` and `/ready` over HTTP to anyone, at `HOST:PORT` or at port 9420 of `HOST`.
    pub fn metrics(mut self, address: impl Into<String>) -> Self {
        let address = address.into();
        // Text that is no address is kept for the error of binding it.
        let complete = HostPort::parse(&address, METRICS_PORT).map(|it| it.for_resolver());
        self.network.metrics = Some(complete.unwrap_or(address));
        self
    }

    /// Serves these transports. With none, `rdma,tcp` if there is a usable device, else `shm,tcp`.
    pub fn transports(mut self, transports: &[Transport]) -> Self {
        self.network.transports = transports.to_vec();
        self
    }

    /// Considers only this RDMA device, such as `mlx5_1`. The default is `FARKV_RDMA_DEVICE`.
    pub fn rdma_device(mut self, name: impl Into<String>) -> Self {
        self.network.rdma.device = Some(name.into());
        self
    }

    /// The traffic class for clients that set none. The default is `FARKV_RDMA_TRAFFIC_CLASS`, or 0.
    pub fn rdma_traffic_class(mut self, class: u8) -> Self {
        self.network.rdma.traffic_class = Some(class);
        self
    }

    /// On RoCE, uses only the addresses of this network interface. The default is `FARKV_RDMA_INTERFACE`.
    pub fn rdma_interface(mut self, name: impl Into<String>) -> Self {
        self.network.rdma.interface = Some(name.into());
        self
    }

    /// Uses only this GID. The default is `FARKV_RDMA_GID`.
    pub fn rdma_gid(mut self, gid: GidChoice) -> Self {
        self.network.rdma.gid = Some(gid);
        self
    }

    /// The largest path MTU: 256, 512, 1024, 2048 or 4096. The default is `FARKV_RDMA_MTU`, or the port's.
    pub fn rdma_mtu(mut self, bytes: u16) -> Self {
        self.network.rdma.mtu = Some(bytes);
        self
    }

    /// The InfiniBand partition, such as `0x8001`. The default is `FARKV_RDMA_PARTITION_KEY`.
    pub fn rdma_partition_key(mut self, key: u16) -> Self {
        self.network.rdma.partition_key = Some(key);
        self
    }

    /// From 0 to 15. On RoCE, it gives the VLAN priority. The default is `FARKV_RDMA_SERVICE_LEVEL`.
    pub fn rdma_service_level(mut self, level: u8) -> Self {
        self.network.rdma.service_level = Some(level);
        self
    }

    /// For the programs: replaces every RDMA setting, [`Config::atomics`] too.
    #[doc(hidden)]
    pub fn rdma(mut self, settings: RdmaSettings) -> Self {
        self.network.rdma = settings;
        self
    }

    /// Says what carries out compare-and-swap.
    pub fn atomics(mut self, atomics: Atomics) -> Self {
        self.network.rdma.swaps_on_cpu = atomics == Atomics::Node;
        self
    }

    /// For tests: treats the card as iWARP, whatever it is.
    #[doc(hidden)]
    pub fn like_iwarp(mut self, is_managed: bool) -> Self {
        self.network.rdma.is_managed = is_managed;
        self
    }

    /// Lets in whoever proves this token. Once a node has any token, it lets in nobody else.
    pub fn token(mut self, token: Token) -> Self {
        self.network.tokens.push((Access::Write, token));
        self
    }

    /// Likewise, but only to read.
    pub fn read_token(mut self, token: Token) -> Self {
        self.network.tokens.push((Access::Read, token));
        self
    }

    /// Like [`Config::token`], for each line of a file.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.network.token_files.push((Access::Write, path.into()));
        self
    }

    /// Like [`Config::read_token`], for each line of a file.
    pub fn read_token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.network.token_files.push((Access::Read, path.into()));
        self
    }

    /// Allows listening beyond loopback with no token.
    pub fn insecure(mut self, is_insecure: bool) -> Self {
        self.network.is_insecure = is_insecure;
        self
    }

    /// Puts every TCP connection of clients in TLS, with the certificates and the key of these PEM
    /// files. It needs the feature `tls`, and does not cover RDMA traffic.
    pub fn tls(mut self, certificates: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.network.tls = Some((certificates.into(), key.into()));
        self
    }

    /// Refuses clients beyond this many.
    pub fn max_clients(mut self, clients: usize) -> Self {
        self.network.max_clients = clients;
        self
    }
}
