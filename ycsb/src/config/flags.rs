//! The flags of `load`, `run` and `series`.

use std::{ffi::OsString, path::PathBuf};

use clap::{Parser, value_parser};
use kv_client::Transport;

/// The arguments of `load` and `run`.
#[derive(Debug, Parser)]
#[command(args_override_self = true)]
pub struct Arguments {
    /// The same as --db, where the original takes it
    #[arg(
        value_enum,
        ignore_case = true,
        value_name = "DB",
        conflicts_with = "db",
        hide_possible_values = true
    )]
    pub(crate) binding: Option<Db>,
    /// A properties file, or a built-in workload from a to f; later ones win
    #[arg(short = 'P', value_name = "FILE")]
    pub(crate) files: Vec<PathBuf>,
    /// A property, which beats every file
    #[arg(short = 'p', value_name = "NAME=VALUE")]
    pub(crate) properties: Vec<String>,
    /// Client threads, also spelled -threads [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(crate) threads: Option<String>,
    /// Operations a second over all threads, also spelled -target [default: no limit]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(crate) target: Option<String>,
    /// Print a status line on standard error every status.interval seconds
    #[arg(short = 's')]
    pub(crate) status: bool,
    /// Calls in flight for each thread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub(crate) pipeline: u16,
    /// Run the workload for this long, such as 2s, before measuring
    #[arg(long, value_name = "TIME", value_parser = ::flags::time)]
    pub(crate) warmup: Option<humantime::Duration>,
    /// Time only one batch in N, since reading the clock costs as much as a fast call
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub(crate) sample: u16,
    /// The seed for operations, keys and values [default: random]
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u64>,
    /// Also write the report, with its histograms, as JSON
    #[arg(long, value_name = "FILE")]
    pub(crate) json: Option<PathBuf>,
    /// How many drivers share the work and start together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=4096))]
    pub(crate) clients: u64,
    /// Which of those drivers this is, from 0
    #[arg(long, value_name = "I")]
    pub(crate) client_index: Option<u64>,
    #[command(flatten)]
    pub(crate) store: Options,
}

impl Arguments {
    /// The store to measure.
    pub(crate) fn db(&self) -> Db {
        self.binding.unwrap_or(self.store.db)
    }
}

/// The stores that this build can measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Db {
    /// A FarKV memory node
    Farkv,
    /// Does nothing, to time the driver itself
    Null,
    /// The least that a checked read of mapped memory can cost
    #[cfg(feature = "peers")]
    Floor,
    /// DashMap, in this process
    #[cfg(feature = "peers")]
    Dashmap,
    /// papaya, in this process
    #[cfg(feature = "peers")]
    Papaya,
    /// LMDB, in this process, with its file in memory
    #[cfg(feature = "peers")]
    Lmdb,
    /// The Valkey or Redis at --server
    #[cfg(feature = "peers")]
    Valkey,
    /// The memcached at --server
    #[cfg(feature = "peers")]
    Memcached,
}

/// The flags that say which store to use and how to reach it.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Store")]
pub struct Options {
    /// The store to measure
    #[arg(long, value_enum, ignore_case = true, default_value = "farkv")]
    pub db: Db,
    /// The node to use, or a cluster as etcd://HOST:PORT/NAME [default: start one in this process, which `run` loads first]
    #[arg(long, value_name = "HOST:PORT")]
    pub server: Option<String>,
    /// How to reach the node: auto, rdma, shm or tcp
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = ::flags::transport)]
    pub transport: std::option::Option<Transport>,
    /// The token to prove [default: $FARKV_TOKEN, or the file that $FARKV_TOKEN_FILE names]
    #[arg(long, value_name = "FILE", requires = "server")]
    pub token_file: Option<PathBuf>,
    /// Insist on TLS, and trust the authorities of this PEM file [default: $FARKV_TLS_CA]
    #[arg(long, value_name = "FILE", requires = "server")]
    pub tls_ca: Option<PathBuf>,
    /// The size of the node that is started without --server [default: twice the data, and at least 64MiB]
    #[arg(long, conflicts_with = "server", value_parser = ::flags::size)]
    pub size: Option<bytesize::ByteSize>,
    /// The most memory for the client's address cache; 0 turns it off
    #[arg(long, value_name = "SIZE", value_parser = ::flags::size)]
    pub cache: Option<bytesize::ByteSize>,
    /// Drive an shm lane as a card's is driven, to time the client's own work
    #[arg(long)]
    pub as_card: bool,
    /// How long one call may take, such as 500ms
    #[arg(long, value_name = "TIME", value_parser = ::flags::deadline)]
    pub timeout: Option<humantime::Duration>,
    #[command(flatten)]
    pub rdma: ::flags::Rdma,
    #[command(flatten)]
    pub etcd: kv_client::EtcdCredentials,
}

/// The original's long flags have one dash.
pub fn respell(argument: OsString) -> OsString {
    match argument.to_str() {
        Some(flag @ ("-threads" | "-target" | "-db")) => format!("-{flag}").into(),
        _ => argument,
    }
}
