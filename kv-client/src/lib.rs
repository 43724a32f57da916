//! The FarKV client: a key-value store that is read and written with one-sided RDMA.
//!
//! ```
//! use kv_client::{Client, Conditional};
//! # let server = kv_server::Server::start(kv_server::Config::new(16 << 20).listen("127.0.0.1:0"))?;
//! # let address = server.address();
//!
//! let client = Client::connect(address)?;
//! let version = client.put("greeting", "hello")?;
//! assert_eq!(client.get("greeting")?.unwrap().value, b"hello");
//!
//! let swap = client.compare_and_swap("greeting", version, "goodbye")?;
//! assert!(matches!(swap, Conditional::Applied(_)));
//! assert_eq!(client.increment("visits", 1)?, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Client`] has every call, and [`AsyncClient`] has them as futures. The crate's `examples` are a
//! read-through cache, a lock and a rate limiter.
//!
//! | Feature | Adds |
//! |---|---|
//! | `rdma` | The `rdma` transport. Without it there are `shm` and `tcp`. |
//! | `tls` | [`Options::tls_ca`] |
//! | `cluster` | Addresses of the form `etcd://HOST:PORT/NAME` |
//!
//! What this documentation shows keeps working in every later release.

mod api;
#[cfg(feature = "cluster")]
mod cluster;
mod protocol;
mod runtime;
pub mod snapshot;
mod state;
mod types;

pub use api::{
    AsyncClient, AsyncScan, CheckReport, Client, Conditional, Deletion, Draft, Entry, Replies,
    Reply, Scan, ScanPage, Stats, Update,
};
pub use fabric::{
    Cost, GidChoice, Registered, Transport,
    control::{BadToken, Token},
    interrupt::interruptible,
};
pub use layouts::{Version, control::NodeStats, metrics};
#[cfg(feature = "cluster")]
pub use membership::Credentials as EtcdCredentials;
pub use types::{Call, Damage, Error, Metadata, Options, Revision};

/// The protocol without its runtime, for the simulator to drive.
#[cfg(feature = "simulation")]
pub mod simulation {
    use crate::{
        Call, Revision, Version,
        types::{Edit, Kind},
    };
    pub use crate::{
        cluster::protocol::{
            Doubts, Listing, ReplicaTransport, Role, compare, find_unchanged, reconcile,
            run_replicated,
        },
        protocol::{
            cleaner::serve_jobs,
            engine::{Pinned, SessionLane, Shortage, Stop, WINDOW, Worker},
            index::load_directory,
            inspect::{Audit, Depth, audit_page, scan_page},
            op::{
                CallResult, Holdup, Hurry, Merged, OnShortage, Operation, Outcome, Sink,
                attempt_calls, run_calls,
            },
        },
        runtime::{Contention, Loss, Queue, Window},
        state::Session,
        types::OwnedCall,
    };

    /// A put, a delete or an expire, as the write of an update that read this version and no expiry.
    pub fn if_unchanged(call: Call<'_>, version: Version) -> Call<'_> {
        let edit = match call.kind {
            Kind::Delete => Edit::Delete,
            Kind::Expire => Edit::Renew,
            _ => Edit::Store,
        };
        let revision = Revision::of(version, layouts::Moment::NEVER);
        Call { kind: Kind::IfUnchanged(revision, edit), ..call }
    }
}
