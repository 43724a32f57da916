//! The flags of `kv-server`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Parser;
use tracing::level_filters::LevelFilter;

use crate::{Atomics, Config, Durability, Format, Transport, WhenFull};

/// A FarKV memory node. It prints one line when it is ready, and stops on SIGTERM or SIGINT.
#[derive(Parser)]
#[command(name = "kv-server", version)]
pub struct Arguments {
    /// The memory for index and log together, such as 4GiB [default: 1GiB, or the region's]
    #[arg(long, value_parser = flags::size)]
    size: Option<ByteSize>,
    /// Where clients connect; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = Config::DEFAULT_LISTEN)]
    listen: String,
    /// The address by which others reach it, where that is not --listen
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Listen at this Unix socket too, by which shm reaches other containers
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Serve /metrics for Prometheus, /alive and /ready here; a bare HOST has port 9420
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<String>,
    /// Let in only clients that hold one of this file's tokens, one to a line
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Likewise, for clients that may only read
    #[arg(long, value_name = "FILE")]
    read_token_file: Option<PathBuf>,
    /// Listen beyond loopback with no token, so that anyone can read or damage the store
    #[arg(long)]
    insecure: bool,
    /// Put clients' TCP connections in TLS, with this chain of certificates in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The private key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// In a cluster, the authorities of the other nodes' certificates [default: $FARKV_TLS_CA]
    #[cfg(feature = "cluster")]
    #[arg(long, value_name = "FILE", requires_all = ["tls_cert", "cluster"])]
    tls_ca: Option<PathBuf>,
    /// Refuse clients beyond this many
    #[arg(long, value_name = "COUNT", default_value_t = Config::DEFAULT_MAX_CLIENTS)]
    max_clients: usize,
    /// What carries out compare-and-swap over rdma
    #[arg(long, value_name = "AGENT", ignore_case = true, default_value = "auto")]
    atomics: Atomics,
    /// Treat the card as iWARP, whatever it is
    #[arg(long, hide = true)]
    like_iwarp: bool,
    /// What to serve: some of rdma, shm and tcp. auto is rdma,tcp with a usable device, else shm,tcp
    #[arg(long, value_name = "LIST", default_value = "auto", value_parser = flags::transports)]
    transport: std::vec::Vec<Transport>,
    /// What a write does when there is no room [default: refuse, or the region's]
    #[arg(long, value_name = "POLICY", ignore_case = true)]
    when_full: Option<WhenFull>,
    /// The region's format: 2 needs fewer verbs, and takes no client of release 0.1 [default: 1, or the region's]
    #[arg(long, value_name = "NUMBER")]
    format: Option<Format>,
    /// Keep the store in this file or devdax device, and open the one that is there
    #[arg(long, value_name = "PATH")]
    region: Option<PathBuf>,
    /// Which failures an acknowledged write survives
    #[arg(long, value_name = "MODE", ignore_case = true, default_value = "none")]
    durability: Durability,
    /// Load this snapshot into an empty store at the start, and rewrite it at a clean stop
    #[arg(long, value_name = "FILE")]
    snapshot: Option<PathBuf>,
    /// Rewrite the snapshot this often as well, such as 5m
    #[arg(long, value_name = "TIME", requires = "snapshot", value_parser = flags::time)]
    snapshot_every: Option<humantime::Duration>,
    /// How long a client may fail to answer before it is fenced. In a cluster it is also the node's lease in etcd, so it sets the time to fail over
    #[arg(long, value_name = "TIME", default_value_t = Config::DEFAULT_LEASE.into(), value_parser = flags::time)]
    lease: humantime::Duration,
    /// What to log on standard error: off, error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log: LevelFilter,
    /// Join a cluster in the etcd at these endpoints, with commas between them
    #[cfg(feature = "cluster")]
    #[arg(long, value_name = "URLS", requires = "cluster", help_heading = "etcd")]
    etcd: Option<String>,
    /// The name of that cluster
    #[cfg(feature = "cluster")]
    #[arg(long, value_name = "NAME", requires = "etcd", help_heading = "etcd")]
    cluster: Option<String>,
    /// Serve keys whose up-to-date copies are all down from an out-of-date region; the log gives ID
    #[cfg(feature = "cluster")]
    #[arg(long, value_name = "ID", requires_all = ["cluster", "region"], value_parser = identity)]
    accept_stale: Option<u64>,
    #[cfg(feature = "cluster")]
    #[command(flatten)]
    credentials: kv_client::EtcdCredentials,
    #[command(flatten)]
    rdma: flags::Rdma,
}

impl Arguments {
    pub fn config(self) -> Config {
        fn given<T>(config: Config, value: Option<T>, set: fn(Config, T) -> Config) -> Config {
            value.into_iter().fold(config, set)
        }
        let config = self.size.map_or_else(Config::default, |size| Config::new(size.0));
        let config = given(config, self.when_full, Config::when_full);
        let config = given(config, self.format, Config::format);
        let config = given(config, self.region, Config::region);
        let config = given(config, self.snapshot, Config::snapshot);
        let config = given(config, self.snapshot_every.map(Into::into), Config::snapshot_every);
        let config = given(config, self.advertise, Config::advertise);
        let config = given(config, self.socket, Config::socket);
        let config = given(config, self.metrics, Config::metrics);
        let config = given(config, self.token_file, Config::token_file);
        let config = given(config, self.read_token_file, Config::read_token_file);
        let config =
            given(config, self.tls_cert.zip(self.tls_key), |it, (cert, key)| it.tls(cert, key));
        #[cfg(feature = "cluster")]
        let config =
            given(config, self.etcd.zip(self.cluster), |it, (etcd, name)| it.cluster(etcd, name))
                .etcd(self.credentials);
        #[cfg(feature = "cluster")]
        let config = given(config, self.tls_ca, Config::tls_ca);
        #[cfg(feature = "cluster")]
        let config = given(config, self.accept_stale, Config::accept_stale);
        config
            .listen(self.listen)
            .transports(&self.transport)
            .lease(*self.lease)
            .durability(self.durability)
            .insecure(self.insecure)
            .max_clients(self.max_clients)
            .rdma(self.rdma.settings())
            .atomics(self.atomics)
            .like_iwarp(self.like_iwarp)
    }
}

#[cfg(feature = "cluster")]
fn identity(text: &str) -> Result<u64, &'static str> {
    u64::from_str_radix(text.trim(), 16)
        .map_err(|_| "give the 16 hexadecimal digits that the node logs when it stays out")
}
