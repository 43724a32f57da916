//! Why RDMA cannot be used, and what to do about it.

use std::{fmt, io};

use layouts::rdma::PortAddress;

use super::devices::Devices;
use crate::{ConnectError, control::OpenError};

const RAISE_MEMLOCK: &str = "raise it with `ulimit -l unlimited`, LimitMEMLOCK=infinity (systemd) \
                             or --ulimit memlock=-1 (Docker)";

/// A failure to set up RDMA. Each message names the fix.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot load a library ({0}); install rdma-core 32 or later \
         (Debian: libibverbs1, ibverbs-providers and librdmacm1)"
    )]
    NoLibrary(String),
    #[error(
        "this host has no RDMA device; load the card's driver and ib_uverbs, install \
         ibverbs-providers, and in a container pass in /dev/infiniband"
    )]
    NoDevice,
    #[error(
        "there is no RDMA device named {name:?}; set --rdma-device or FARKV_RDMA_DEVICE to one of {present}"
    )]
    NoSuchDevice { name: String, present: String },
    #[error("cannot open {device}: {cause}; this user needs access to /dev/infiniband/uverbs*")]
    CannotOpen { device: String, cause: io::Error },
    #[error(
        "{0} is down; check the cable and `rdma link`, bring its network interface up, and on \
         InfiniBand run a subnet manager"
    )]
    PortDown(String),
    #[error("the device of {0} has been removed")]
    Removed(String),
    #[error("{0} has no GID; give its network interface an IP address")]
    NoAddress(String),
    #[error(
        "{port} has no GID {wanted}; `ibv_devinfo -v` lists its GIDs, and only RoCE's have an interface"
    )]
    NoSuchGid { port: String, wanted: String },
    #[error(
        "{port} is no member of partition {key:#06x}; add it in the subnet manager, or change \
         --rdma-partition-key"
    )]
    NoSuchPartition { port: String, key: u16 },
    #[error("{0} has no reliable queue pairs that can READ, as on EFA; use tcp")]
    NoReliablePairs(String),
    #[error("all {limit} queue pairs that {device} allows are in use; close some clients or lanes")]
    Exhausted { device: String, limit: usize },
    #[error("{}", list(.0))]
    NoUsablePort(Vec<Error>),
    #[error(
        "cannot pin {bytes} more bytes for RDMA under a memlock limit of {limit} bytes; {RAISE_MEMLOCK}"
    )]
    Memlock { bytes: u64, limit: u64 },
    #[error("cannot pin a lane's queues under a memlock limit of {limit} bytes; {RAISE_MEMLOCK}")]
    QueueMemlock { limit: u64 },
    #[error(
        "cannot register {bytes} bytes for RDMA: {cause}; they must fit in memory, and be \
         anonymous or on tmpfs, hugetlbfs or devdax"
    )]
    CannotRegister { bytes: u64, cause: io::Error },
    #[error(
        "no RDMA port of this host ({ours}) is on the same kind of network as the node's \
         ({theirs}); give both an address of one kind"
    )]
    NoCommonNetwork { ours: String, theirs: String },
    #[error(
        "no RDMA path from {from} to {to}: {cause}; check that the ports reach each other, with \
         the same MTU and, on RoCE v2, an IP address each and UDP port 4791 open"
    )]
    NoPath { from: PortAddress, to: PortAddress, cause: String },
    #[error("the node's card at {to} refused a request from {from}: {cause}")]
    Refused { from: PortAddress, to: PortAddress, cause: Box<str> },
    #[error(
        "a compare-and-swap on the region's probe word found {0:#018x}; the cards' atomics must \
         be in host byte order, so update their firmware or start the node with --atomics node"
    )]
    WrongProbe(u64),
    #[error(
        "flushing needs the card to do the atomics, or a READ could see one that is not yet \
         saved; leave out --atomics node, or serve shm,tcp"
    )]
    CannotFlush,
    #[error("the card failed while it was being taken up; `dmesg` may say why")]
    Recalled,
    #[error(
        "the card lets neither a queue pair nor the region's keys be destroyed, so no client can be \
         fenced; restart the node, and see `dmesg`"
    )]
    Unstoppable,
    #[error("the peer's RDMA {0} makes no sense; run the same version on both hosts")]
    Malformed(&'static str),
    #[error("{name} is {value:?}, but must be {expected}")]
    Setting { name: &'static str, value: String, expected: &'static str },
    #[error("{call} failed: {cause}; `dmesg` and `rdma resource` may say why")]
    Verb { call: &'static str, cause: io::Error },
    #[error(transparent)]
    Open(#[from] OpenError),
}

impl Error {
    /// Whether this host has no RDMA at all, as opposed to RDMA that needs fixing.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::NoLibrary(_) | Self::NoDevice)
    }

    /// Whether it is the state of a link or an address, which changes with no change to this host.
    pub fn is_of_network(&self) -> bool {
        match self {
            Self::NoUsablePort(each) => each.iter().any(Self::is_of_network),
            _ => matches!(self, Self::PortDown(_) | Self::NoAddress(_) | Self::NoPath { .. }),
        }
    }

    pub(super) fn no_path(from: PortAddress, to: PortAddress, cause: impl fmt::Display) -> Self {
        Self::NoPath { from, to, cause: cause.to_string() }
    }
}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        match error {
            Error::Open(error) => Self::Open(error),
            // The kernel lists a new device a moment before the library can open it.
            other if other.is_absence() && !Devices::kernel_has_any() => {
                Self::Absent(other.to_string())
            }
            other => Self::Unusable(other.to_string()),
        }
    }
}

fn list(errors: &[Error]) -> String {
    errors.iter().map(Error::to_string).collect::<Vec<_>>().join("; and ")
}
