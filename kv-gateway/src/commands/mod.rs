//! What each command means.
//!
//! A command on one key is a function of that key's [`Draft`](kv_client::Draft), so the same function serves
//! alone, in a transaction and in a script. A [`Session`] turns each request into a [`Plan`] for the event loop.

mod connection;
mod counters;
mod expiry;
mod fault;
mod glob;
mod introspection;
mod keys;
mod keyspace;
mod lcs;
mod long_double;
mod plain;
mod session;
mod several;
mod spec;
mod strings;
mod table;
mod work;

pub use self::{
    fault::{Fault, Outcome},
    keyspace::has_only_flush_option,
    plain::Plain,
    session::{Plan, Session},
    spec::{Run, Spec},
    table::COMMANDS,
    work::{Context, Done, LARGE_BYTES, Work},
};
