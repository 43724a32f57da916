//! FarKV through `kv-client`, on a node that is named or else started in this process.

use std::{mem, time::Duration};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use fabric::RdmaSettings;
use kv_client::{Client, Replies};
use kv_server::{Config, Format, Server};

use super::{Call, Cost, Options, Reply, Session, Store};
use crate::{Plan, note, warn};

const LEAST_NODE_BYTES: u64 = 64 << 20;

pub struct FarKv {
    client: Client,
    /// After the client, so that it stops last.
    node: Option<Server>,
}

impl FarKv {
    pub fn open(options: &Options, plan: &Plan) -> Result<Self> {
        let transport = options.transport;
        let (address, node) = match &options.server {
            Some(address) => (address.clone(), None),
            None => {
                let size = options.size.unwrap_or_else(|| node_size(plan));
                let config = Config::new(size.as_u64()).format(Format::V2).listen("127.0.0.1:0");
                let config = config.rdma(for_own_node(options.rdma.settings())?);
                let node = Server::start(config.transports(transport.as_slice()))
                    .with_context(|| format!("cannot start a node of {size} (see --size)"))?;
                note(format_args!("node: {size} in this process, at {}", node.address()));
                (node.address().to_string(), Some(node))
            }
        };

        let mut settings = kv_client::Options::default()
            .transport(transport)
            .lanes(plan.threads as usize)
            .rdma(options.rdma.settings())
            .etcd(options.etcd.clone())
            .like_a_card(options.as_card);
        settings = options.token_file.iter().fold(settings, kv_client::Options::token_file);
        settings = options.tls_ca.iter().fold(settings, kv_client::Options::tls_ca);
        if node.is_some() {
            settings = settings.without_environment();
        }
        if let Some(timeout) = options.timeout {
            settings = settings.timeout(*timeout);
        }
        if let Some(cache) = options.cache {
            settings = settings.cache_bytes(cache.as_u64().try_into()?);
        }
        let client = Client::connect_with(&address, settings)?;
        note(format_args!("transport: {} ({})", client.transport(), client.transport_reason()));
        warn(options.unused_over(client.transport()));
        Ok(Self { client, node })
    }
}

/// A node has one card, so it takes the first of the client's.
fn for_own_node(settings: RdmaSettings) -> Result<RdmaSettings> {
    let settings = settings.resolved()?;
    let first = settings.device.as_deref().and_then(|it| it.split(',').next()).map(Into::into);
    Ok(RdmaSettings { device: first, ..settings })
}

/// Room for the workload's records and their index with the node about half full.
pub fn node_size(plan: &Plan) -> ByteSize {
    const HEADER_BYTES: usize = 21;
    const INDEX_BYTES: usize = 14;
    let (records, key_bytes, value_bytes) = plan.footprint();
    let exact = HEADER_BYTES + key_bytes + value_bytes;
    let rounded = if exact <= 1024 { exact.next_multiple_of(16) } else { exact + exact / 16 };
    let bytes = records.saturating_mul(2 * (rounded + INDEX_BYTES) as u64);
    ByteSize::mib(bytes.clamp(LEAST_NODE_BYTES, 1 << 60).div_ceil(1 << 20))
}

impl Store for FarKv {
    const NAME: &str = "farkv";

    fn session(&self) -> Result<impl Session> {
        Ok(Lane { client: &self.client, calls: Vec::new(), replies: Replies::default() })
    }

    fn transport(&self) -> String {
        self.client.transport().to_string()
    }

    fn is_private(&self) -> bool {
        self.node.is_some()
    }

    fn cleaning_cost(&self) -> Option<Cost> {
        Some(self.client.cleaning_cost().into())
    }

    fn server_cpu(&self) -> Result<Option<Duration>> {
        Ok(Some(Duration::from_micros(self.client.node_stats()?.cpu_micros)))
    }
}

struct Lane<'a> {
    client: &'a Client,
    /// Always empty between batches; it is kept for its allocation.
    calls: Vec<kv_client::Call<'static>>,
    replies: Replies,
}

/// An empty vector for calls of another lifetime. Collecting in place keeps the allocation.
fn recycle<'a>(mut calls: Vec<kv_client::Call<'_>>) -> Vec<kv_client::Call<'a>> {
    calls.clear();
    calls.into_iter().map(|_| unreachable!("it was cleared")).collect()
}

impl Session for Lane<'_> {
    #[inline]
    fn execute<'a>(&mut self, calls: impl ExactSizeIterator<Item = Call<'a>> + Clone) {
        let mut batch = recycle(mem::take(&mut self.calls));
        batch.extend(calls.map(|call| match call {
            Call::Get(key) => kv_client::Call::get(key),
            Call::Put(key, value) => kv_client::Call::put(key, value),
            Call::CompareAndSwap(key, version, value) => {
                kv_client::Call::compare_and_swap(key, version.into(), value)
            }
        }));
        self.client.batch(&batch, &mut self.replies);
        self.calls = recycle(batch);
    }

    #[inline]
    fn reply(&self, index: usize) -> Reply<'_> {
        match self.replies.get(index) {
            Ok(kv_client::Reply::Value { value, version }) => Reply::Value(value, version.into()),
            Ok(kv_client::Reply::Missing) => Reply::Missing,
            Ok(kv_client::Reply::Written(_)) => Reply::Written,
            Ok(kv_client::Reply::Rejected { .. }) => Reply::Rejected,
            Ok(_) => Reply::Failed(&"the client gave the reply of another kind of call"),
            Err(error) => Reply::Failed(error),
        }
    }

    #[inline]
    fn cost(&self, index: usize) -> Cost {
        self.replies.cost(index).into()
    }
}

impl From<kv_client::Cost> for Cost {
    #[inline]
    fn from(kv_client::Cost { round_trips, verbs, bytes, .. }: kv_client::Cost) -> Self {
        Self { round_trips, verbs, bytes }
    }
}
