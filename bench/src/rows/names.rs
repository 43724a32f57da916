//! The distributions and the subjects, as the raw files and the page name them.

/// The distributions that figures are given for.
pub const KEYS: [&str; 2] = ["uniform", "zipfian"];

/// How many clients share keys.
pub const SHARERS: usize = 4;

pub const FORMATS: [&str; 2] = ["format 1", "format 2"];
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
pub const SHARED: [&str; 3] = ["FarKV, shared", "Valkey, shared", "memcached, shared"];
pub const TWO_PROCESSES: &str = "FarKV, two processes";
pub const TWO_FLOORS: &str = "two floor loops";
pub const BARE: &str = "bare loop";
pub const PERFTEST: &str = "perftest";
pub const READ_LATENCY: &str = "`ib_read_lat`";
pub const CACHED: &str = "cached";
pub const UNCACHED: &str = "not cached";
pub const ONE_KEY: &str = "one key";
pub const CACHE: &str = "address cache";
pub const FULLNESS: &str = "fullness";
pub const ONE_NODE: &str = "one node";
pub const ONE_MEMBER: &str = "a cluster of one";
pub const REPLICAS: [&str; 3] = ["1 replica", "2 replicas", "3 replicas"];
pub const FAILOVER: &str = "failover";
pub const MEMCPY: &str = "memcpy";
pub const REDIS_PY: &str = "redis-py";
pub const LARGE: &str = "FarKV, large values";
pub const BANDWIDTH: &str = "perftest's bandwidth";
pub const ON_TCP: &str = "FarKV, tcp";
pub const ON_SHM: &str = "FarKV, shm";
pub const MOONCAKE: &str = "Mooncake Store";
pub const SOCKET: &str = "bare socket";
