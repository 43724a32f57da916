//! The rows of the benchmark. Each starts its own stores, and is stored in a file of its own.

pub mod cluster;
mod curves;
pub mod instructions;
pub mod large;
mod memory;
mod rdma;
mod snapshots;
mod speed;
mod trips;

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;

use crate::{lab::Lab, machine};

/// The distributions that figures are given for.
pub const KEYS: [&str; 2] = ["uniform", "zipfian"];

/// The subjects, as the raw files and the page name them.
pub mod names {
    pub const FARKV: &str = "FarKV";
    pub const NULL: &str = "null";
    pub const FLOOR: &str = "floor";
    pub const DASHMAP: &str = "DashMap";
    pub const PAPAYA: &str = "papaya";
    pub const LMDB: &str = "LMDB";
    pub const VALKEY: &str = "Valkey";
    pub const MEMCACHED: &str = "memcached";
    pub const DASHMAP_GET: &str = "DashMap GET";
    pub const COLD: &str = "FarKV, cold";
    pub const TWO_PROCESSES: &str = "FarKV, two processes";
    pub const TWO_FLOORS: &str = "two floor loops";
    pub const BARE: &str = "bare loop";
    pub const PERFTEST: &str = "perftest";
    pub const CACHED: &str = "cached";
    pub const UNCACHED: &str = "not cached";
    pub const ONE_KEY: &str = "one key";
    pub const CACHE: &str = "address cache";
    pub const FULLNESS: &str = "fullness";
    pub const ONE_NODE: &str = "one node";
    pub const REPLICAS: [&str; 3] = ["1 replica", "2 replicas", "3 replicas"];
    pub const FAILOVER: &str = "failover";
    pub const MEMCPY: &str = "memcpy";
    pub const REDIS_PY: &str = "redis-py";
    pub const LARGE: &str = "FarKV, large values";
    pub const BANDWIDTH: &str = "perftest's bandwidth";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Row {
    /// GET on shm, against the floor, papaya, DashMap and LMDB
    Get,
    /// PUT on shm in a steady state, against DashMap and LMDB
    Put,
    /// Workloads A, B and C on shm, against Valkey and memcached on Unix sockets
    Unix,
    /// Two client processes, against two floor loops
    Scaling,
    /// Workloads A, B and C on tcp, against Valkey and memcached
    Tcp,
    /// GET and PUT against a bare loop, and round trips; in a guest if there is no device
    Rdma,
    /// The client's own time on a lane that completes at once
    Lane,
    /// The instructions of each GET and PUT, on shm and on that lane
    Instructions,
    /// The round trips of each operation on tcp
    Trips,
    /// Memory against Valkey's, and the address cache's
    Memory,
    /// Values of 32 MiB on shm, against memcpy
    Large,
    /// Values of 32 MiB from Python, against redis-py and Valkey
    Python,
    /// Dump and restore, against Valkey's save and load
    Snapshots,
    /// One to three replicas on tcp, and a failover
    Cluster,
    /// Latency against offered load
    Latency,
    /// Throughput against the size of values
    Sizes,
    /// Throughput against how full the store is
    Fullness,
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.to_possible_value().expect("no row is hidden").get_name())
    }
}

impl Row {
    /// Measures the row, and replaces its stored results.
    pub fn measure(self, lab: &Lab) -> Result<()> {
        let measure = match self {
            Self::Get => speed::get,
            Self::Put => speed::put,
            Self::Unix => speed::unix,
            Self::Scaling => speed::scaling,
            Self::Tcp => speed::tcp,
            Self::Rdma if machine::rdma_device().is_none() => return rdma::in_guest(lab),
            Self::Rdma => rdma::measure,
            Self::Lane => speed::lane,
            Self::Instructions => instructions::measure,
            Self::Trips => trips::tcp,
            Self::Memory => memory::measure,
            Self::Large => large::shm,
            Self::Python => large::python,
            Self::Snapshots => snapshots::measure,
            Self::Cluster => cluster::measure,
            Self::Latency => curves::latency,
            Self::Sizes => curves::sizes,
            Self::Fullness => curves::fullness,
        };
        let mut raw = lab.begin();
        measure(lab, &mut raw)?;
        raw.huge_pages = lab.huge_pages.get();
        raw.save(lab.results, self)
    }
}
