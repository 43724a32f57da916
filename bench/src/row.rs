//! The list of the benchmark's rows. `rows` measures them.

use std::fmt;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Row {
    /// The round trips and verbs of new clients, on each region format
    Counts,
    /// Workloads A, B and C on tcp, cold, shared and warm, against Valkey and memcached
    Tcp,
    /// GET on shm, against the floor, papaya, DashMap and LMDB
    Get,
    /// PUT on shm in a steady state, against DashMap and LMDB
    Put,
    /// Workloads A, B and C on shm, against Valkey and memcached on Unix sockets
    Unix,
    /// Two client processes, against two floor loops
    Scaling,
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
    /// Batches of large values on full caches, from Python, against Mooncake Store
    Pools,
    /// The Redis gateway on shm, against Valkey
    Gateway,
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
