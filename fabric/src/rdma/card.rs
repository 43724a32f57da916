//! The node's card: the port that it serves on, and the region as registered with it.

use std::sync::Arc;

use layouts::rdma::{Offer, RemoteRegion, Request};

use super::{
    Error, choice,
    ports::{self, OpenPort},
    settings::Settings,
    verbs::{CompletionQueue, Path, QueuePair, Registration},
};
use crate::Region;

/// A port that serves a region.
#[derive(Debug)]
pub struct Card {
    pub port: OpenPort,
    pub offer: Offer,
    /// The node posts nothing, but no queue pair can be made without one.
    idle_queue: Arc<CompletionQueue>,
    /// Declared before the region, so that they are dropped before it.
    _pieces: Vec<Registration>,
    pub region: Arc<Region>,
}

impl Card {
    /// Chooses a port and registers the region with it, in pieces of at most `piece_bytes`, or
    /// smaller ones if the device needs that.
    pub fn new(region: Arc<Region>, piece_bytes: u64) -> Result<Self, Error> {
        let settings = Settings::from_environment()?;
        let ports = ports::find(settings.device.as_deref())?;
        let port = choice::node_port(ports).ok_or(Error::NoDevice)?;
        let context = port.device.context();

        let piece_bits = context.attributes()?.max_mr_size.min(piece_bytes).max(4096).ilog2();
        let (start, bytes) = (region.as_ptr(), region.bytes());
        let register = |offset: u64| {
            let length = (bytes - offset).min(1 << piece_bits) as usize;
            let first = start.wrapping_add(offset as usize);
            // SAFETY: the region outlives the pieces, and expects peers to change it.
            unsafe { Registration::remote(&port.device, first, length) }
        };
        let pieces = (0..bytes).step_by(1 << piece_bits).map(register);
        let pieces = pieces.collect::<Result<Vec<_>, _>>().map_err(|error| match error {
            Error::Memlock { limit, .. } => Error::Memlock { bytes, limit },
            other => other,
        })?;

        let keys = pieces.iter().map(Registration::remote_key).collect();
        let offer = Offer {
            addresses: port.gids.iter().map(|gid| gid.address).collect(),
            limits: port.limits,
            traffic_class: settings.traffic_class.unwrap_or(0),
            region: RemoteRegion { base: start as u64, bytes, piece_bits: piece_bits as u8, keys },
        };
        let idle_queue = CompletionQueue::new(context, 1)?;
        Ok(Self { port, offer, idle_queue, _pieces: pieces, region })
    }

    /// Makes the node's end of a lane. On RoCE this can take a second, to look for the client.
    pub fn accept(&self, request: &Request) -> Result<QueuePair, Error> {
        let Request { from: client, to, limits, traffic_class } = *request;
        let from = self.port.gids.iter().find(|gid| gid.address == to);
        let from = from.filter(|_| choice::compatible(to, client.address));
        let path = Path {
            port: self.port.number,
            from: *from.ok_or(Error::Malformed("address"))?,
            limits: self.port.limits.shared_with(limits).ok_or(Error::Malformed("limit"))?,
            traffic_class,
        };
        let queue_pair = QueuePair::new(&self.port.device, self.idle_queue.clone(), path, 1)?;
        queue_pair.connect(client)?;
        Ok(queue_pair)
    }
}
