//! What all of a gateway's threads share.

use std::{net::SocketAddr, sync::atomic::AtomicUsize, time::Instant};

use anyhow::{Context, Result};
use kv_client::{Client, Options};

use crate::{
    arguments::{Arguments, Limits},
    metrics::Counters,
    passwords::Passwords,
    peers::Peers,
    script::Scripts,
};

pub struct Gateway {
    pub client: Client,
    /// The store's address, and how the client reached it.
    pub store: String,
    pub options: Options,
    pub address: SocketAddr,
    pub started: Instant,
    pub limits: Limits,
    pub is_atomic_only: bool,
    pub passwords: Passwords,
    pub peers: Peers,
    pub scripts: Scripts,
    /// One for each event loop.
    pub counters: Vec<Counters>,
    /// The bytes of all connections' buffers.
    pub buffered: AtomicUsize,
}

impl Gateway {
    pub fn connect(
        arguments: &Arguments,
        passwords: Passwords,
        store: String,
        options: Options,
        address: SocketAddr,
    ) -> Result<Self> {
        let client = Client::connect_with(&store, options.clone());
        let advice =
            "cannot reach the store; name it with --server, or give --size for one of its own";
        Ok(Self {
            client: client.context(advice)?,
            store,
            options,
            address,
            started: Instant::now(),
            limits: arguments.limits,
            is_atomic_only: arguments.atomic_only,
            passwords,
            peers: Peers::default(),
            scripts: Scripts::default(),
            counters: (0..arguments.threads()).map(|_| Counters::default()).collect(),
            buffered: AtomicUsize::new(0),
        })
    }
}
