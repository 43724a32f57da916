//! The flags of `kv-gateway`.

use std::{num::NonZeroU8, path::PathBuf, thread};

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, Parser};
use kv_client::{Options, Token, Transport};
use kv_server::{Config, Format, Server, WhenFull};
use tracing::level_filters::LevelFilter;

/// Serves a FarKV store to Redis clients. It prints one line when it is ready, and stops on SIGTERM or SIGINT.
#[derive(Parser)]
#[command(name = "kv-gateway", version)]
pub struct Arguments {
    /// Where Redis clients connect; a bare HOST has port 6379, and port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:6379")]
    pub listen: String,
    /// Listen at this Unix socket too
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Serve /metrics for Prometheus, /alive and /ready here; a bare HOST has port 9421
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics: Option<String>,
    /// Let in only clients that give one of this file's passwords, one to a line
    #[arg(id = "passwords", long = "password-file", value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    /// Likewise, for clients that may only read
    #[arg(long, value_name = "FILE")]
    pub read_password_file: Option<PathBuf>,
    /// Listen beyond loopback with no password, so that anyone can read and change the keys
    #[arg(long)]
    pub insecure: bool,
    /// Put clients' TCP connections in TLS, with this chain of certificates in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The private key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Refuse commands and transactions over several keys, which are not atomic
    #[arg(long)]
    pub atomic_only: bool,
    /// Start without the store, and answer TRYAGAIN at once while it is down [default: $FARKV_FAIL_FAST]
    #[arg(long)]
    fail_fast: bool,
    /// How many threads serve connections [default: one for each four cores, from 1 to 8]
    #[arg(long, value_name = "COUNT")]
    threads: Option<NonZeroU8>,
    /// What to log on standard error: off, error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log: LevelFilter,
    #[command(flatten)]
    node: OwnNode,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub store: flags::Store,
}

#[derive(Args)]
#[command(next_help_heading = "A node of its own")]
struct OwnNode {
    /// Keep the store in this process, in so much memory, such as 4GiB
    #[arg(long, value_parser = flags::size, conflicts_with_all = ["server", "token_file", "tls_ca"])]
    size: Option<ByteSize>,
    /// What a write does when there is no room [default: refuse]
    #[arg(
        long,
        value_name = "POLICY",
        ignore_case = true,
        requires = "size",
        conflicts_with = "server"
    )]
    when_full: Option<WhenFull>,
    /// Load this snapshot at the start, and rewrite it at a clean stop
    #[arg(long, value_name = "FILE", requires = "size", conflicts_with = "server")]
    snapshot: Option<PathBuf>,
    /// Rewrite the snapshot this often as well, such as 5m
    #[arg(long, value_name = "TIME", requires = "snapshot", value_parser = flags::time)]
    snapshot_every: Option<humantime::Duration>,
}

#[derive(Args, Clone, Copy, Debug)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// Refuse connections beyond this many
    #[arg(long, value_name = "COUNT", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_clients: u32,
    /// The most of one request, of one transaction, and of one connection's unread replies
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = bytes)]
    pub max_buffer: usize,
    /// The most of those for all connections together
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = bytes)]
    pub max_total_buffer: usize,
    /// End a script, or all the scripts of one transaction, after this long
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = flags::deadline)]
    pub script_timeout: humantime::Duration,
    /// The memory of the scripts on one thread
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = bytes)]
    pub script_memory: usize,
}

fn bytes(text: &str) -> Result<usize, String> {
    let bytes = flags::size(text)?.0.min(1 << 48) as usize;
    if bytes < 1 << 20 { Err("it must be at least 1MiB".into()) } else { Ok(bytes) }
}

impl Arguments {
    pub fn threads(&self) -> usize {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        self.threads.map_or((cores / 4).clamp(1, 8), |it| it.get().into())
    }

    /// Starts its own node, if it has one. Returns also the store's address, and how to connect.
    pub fn open_store(&self, has_passwords: bool) -> Result<(Option<Server>, String, Options)> {
        let options = self.store.options().lanes(self.threads());
        let options = if self.fail_fast { options.fail_fast(true) } else { options };
        let OwnNode { size: Some(size), when_full, snapshot, snapshot_every } = &self.node else {
            return Ok((None, self.store.address(), options));
        };
        let best = if cfg!(target_os = "linux") { Transport::Shm } else { Transport::Tcp };
        let config = Config::new(size.0)
            .format(Format::V2)
            .listen("127.0.0.1:0")
            .transports(&[self.store.transport.unwrap_or(best), Transport::Tcp])
            .rdma(self.store.rdma.settings())
            .when_full(when_full.unwrap_or_default());
        let config = snapshot.iter().fold(config, Config::snapshot);
        let config =
            snapshot_every.map(Into::into).into_iter().fold(config, Config::snapshot_every);
        // With no token, any local user could go round the passwords by the node's port.
        let token = has_passwords.then(Token::random);
        let node = Server::start(token.clone().into_iter().fold(config, Config::token))?;
        let (address, options) = (node.address().to_string(), options.without_environment());
        Ok((Some(node), address, token.into_iter().fold(options, Options::token)))
    }
}
