//! What the driver needs of a store, and the stores that `--db` can name.
//!
//! To add one, implement [`Store`] and [`Session`] in a module here, and give it a variant of
//! [`Db`] and an arm in `Db::open`. The measuring loop is compiled once for each store.

mod farkv;
mod null;
#[cfg(feature = "peers")]
mod peers;

use std::{fmt::Display, ops::AddAssign, sync::atomic::AtomicBool, time::Duration};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{Plan, Report, drive};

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
    #[arg(long, value_enum, default_value = "farkv")]
    pub db: Db,
    /// The node to use, or a cluster as etcd://HOST:PORT/NAME [default: start one in this process, which `run` loads first]
    #[arg(long, value_name = "HOST:PORT")]
    pub server: Option<String>,
    /// How to reach the node
    #[arg(long, default_value = "auto", value_parser = ["auto", "rdma", "shm", "tcp"])]
    pub transport: String,
    /// The token to prove [default: $FARKV_TOKEN, or the file that $FARKV_TOKEN_FILE names]
    #[arg(long, value_name = "FILE", requires = "server")]
    pub token_file: Option<std::path::PathBuf>,
    /// Insist on TLS, and trust the authorities of this PEM file [default: $FARKV_TLS_CA]
    #[arg(long, value_name = "FILE", requires = "server")]
    pub tls_ca: Option<std::path::PathBuf>,
    /// Consider only this RDMA device [default: $FARKV_RDMA_DEVICE, or the best]
    #[arg(long, value_name = "NAME")]
    pub rdma_device: Option<String>,
    /// The traffic class over RDMA [default: $FARKV_RDMA_TRAFFIC_CLASS, or the node's]
    #[arg(long, value_name = "CLASS")]
    pub rdma_traffic_class: Option<u8>,
    /// The size of the node that is started without --server [default: twice the data]
    #[arg(long, conflicts_with = "server")]
    pub size: Option<bytesize::ByteSize>,
    /// The most memory for the client's address cache; 0 turns it off
    #[arg(long, value_name = "SIZE")]
    pub cache: Option<bytesize::ByteSize>,
    /// Drive an shm lane as a card's is driven, to time the client's own work
    #[arg(long)]
    pub as_card: bool,
    /// How long one call may take, such as 500ms
    #[arg(long, value_name = "TIME", value_parser = crate::cli::duration)]
    pub timeout: Option<Duration>,
}

/// An open store, as a function that carries out a plan on it.
pub(crate) type Opened = Box<dyn Fn(&Plan, &AtomicBool) -> Result<Report>>;

impl Db {
    /// Opens this store, with room for `plan`.
    pub(crate) fn open(self, options: &Options, plan: &Plan) -> Result<Opened> {
        fn opened(store: impl Store + 'static) -> Opened {
            Box::new(move |plan, stop| drive(&store, plan, stop))
        }
        Ok(match self {
            Self::Farkv => opened(farkv::FarKv::open(options, plan)?),
            Self::Null => opened(null::Null::new(plan)),
            #[cfg(feature = "peers")]
            Self::Floor => opened(peers::Floor::new(options, plan)?),
            #[cfg(feature = "peers")]
            Self::Dashmap => opened(peers::Dash::new(plan)),
            #[cfg(feature = "peers")]
            Self::Papaya => opened(peers::Papaya::new(plan)),
            #[cfg(feature = "peers")]
            Self::Lmdb => opened(peers::Lmdb::new(plan)?),
            #[cfg(feature = "peers")]
            Self::Valkey => opened(peers::Valkey::new(options)?),
            #[cfg(feature = "peers")]
            Self::Memcached => opened(peers::Memcached::new(options)?),
        })
    }
}

/// A store that all the driver's threads use.
pub trait Store: Sync {
    /// The store's name in the JSON report.
    const NAME: &str;

    /// Opens one thread's connection. It is called on that thread, before any clock starts.
    fn session(&self) -> Result<impl Session>;

    /// How calls reach the store, for the report.
    fn transport(&self) -> String {
        "none".into()
    }

    /// Whether the store began empty and ends with this process, so that `run` must load it.
    fn is_private(&self) -> bool {
        true
    }

    /// The processor time that the store's server has used so far, if it has one.
    fn server_cpu(&self) -> Result<Option<Duration>> {
        Ok(None)
    }
}

/// One thread's connection to a [`Store`].
pub trait Session {
    /// Carries out from 1 to `--pipeline` calls, in any order, and keeps their replies.
    fn execute<'a>(&mut self, calls: impl ExactSizeIterator<Item = Call<'a>> + Clone);

    /// The reply to a call of the last [`execute`](Self::execute).
    fn reply(&self, index: usize) -> Reply<'_>;

    /// What that call sent. A store that never counts any gets no such lines in the report.
    fn cost(&self, _index: usize) -> Cost {
        Cost::default()
    }
}

/// A request to a store.
#[derive(Clone, Copy, Debug)]
pub enum Call<'a> {
    /// Reads a key.
    Get(&'a [u8]),
    /// Gives a key a value.
    Put(&'a [u8], &'a [u8]),
    /// Gives a key a value if it still has this version. Only an update of one field among several
    /// sends it, so a store without versions may answer [`Reply::Failed`].
    CompareAndSwap(&'a [u8], u64, &'a [u8]),
}

/// A store's answer to a [`Call`].
#[derive(Clone, Copy)]
pub enum Reply<'a> {
    /// The key's value and version.
    Value(&'a [u8], u64),
    /// The key has no value.
    Missing,
    /// The value was stored.
    Written,
    /// The key no longer has that version.
    Rejected,
    /// The call failed, for this reason.
    Failed(&'a dyn Display),
}

/// Work counted at the transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cost {
    /// Waits for the store.
    pub round_trips: u64,
    /// READs, WRITEs and compare-and-swaps.
    pub verbs: u64,
    /// Bytes that those moved.
    pub bytes: u64,
}

impl AddAssign for Cost {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.round_trips = self.round_trips.wrapping_add(other.round_trips);
        self.verbs = self.verbs.wrapping_add(other.verbs);
        self.bytes = self.bytes.wrapping_add(other.bytes);
    }
}
