//! Released types keep their auto traits. A private field can take one away, and so break a user's program.

use std::panic::{RefUnwindSafe, UnwindSafe};

use kv_client::*;

const fn has_all<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}

const fn crosses_threads<T: Send + Sync + Unpin>() {}

const _: () = {
    has_all::<(Client, AsyncClient, Scan, Options, Error)>();
    has_all::<(Call, Replies, Reply, Entry, Metadata, Version, Conditional<Version>)>();
    has_all::<(Stats, NodeStats, CheckReport, Damage, Cost, metrics::Metrics)>();
    has_all::<(Transport, Token, BadToken, EtcdCredentials)>();
    has_all::<(Update, Draft, ScanPage, Deletion, GidChoice)>();
    crosses_threads::<(Registered, kv_server::Server, kv_server::Config, kv_server::Error)>();
};
