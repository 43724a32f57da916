//! The node's card: the port that it serves on, and the region as registered with it.

use std::sync::Arc;

use layouts::{
    control::Access,
    rdma::{Offer, RemoteRegion, Request},
};

use super::{
    Error, choice,
    ports::{self, OpenPort},
    verbs::{CompletionQueue, Domain, Path, QueuePair, Registration, Rights},
};
use crate::{RdmaSettings, Region};

/// A port that serves a region.
#[derive(Debug)]
pub struct Card {
    pub port: OpenPort,
    /// For clients that may write.
    pub offer: Offer,
    /// The node posts nothing, but no queue pair can be made without one.
    idle_queue: Arc<CompletionQueue>,
    /// Declared before the region, so that they are dropped before it.
    writers: View,
    readers: Option<View>,
    pub region: Arc<Region>,
}

/// The region as some clients have it. Keys can be guessed, so each has a domain of its own.
#[derive(Debug)]
struct View {
    domain: Arc<Domain>,
    rights: Rights,
    remote: RemoteRegion,
    _pieces: Vec<Registration>,
}

impl View {
    /// # Safety
    /// The region must outlive it.
    unsafe fn new(
        domain: Arc<Domain>,
        region: &Region,
        rights: Rights,
        piece_bits: u32,
    ) -> Result<Self, Error> {
        let (start, bytes) = (region.as_ptr(), region.bytes());
        let register = |offset: u64| {
            let length = (bytes - offset).min(1 << piece_bits) as usize;
            // SAFETY: the caller's promise, and a region expects peers to change it.
            unsafe {
                Registration::remote(&domain, start.wrapping_add(offset as usize), length, rights)
            }
        };
        let pieces = (0..bytes).step_by(1 << piece_bits).map(register);
        let pieces = pieces.collect::<Result<Vec<_>, _>>().map_err(|error| match error {
            Error::Memlock { limit, .. } => Error::Memlock { bytes, limit },
            other => other,
        })?;
        let keys = pieces.iter().map(Registration::remote_key).collect();
        let remote = RemoteRegion { base: start as u64, bytes, piece_bits: piece_bits as u8, keys };
        Ok(Self { domain, rights, remote, _pieces: pieces })
    }
}

impl Card {
    /// Chooses a port and registers the region with it, in pieces of at most `piece_bytes`, or
    /// smaller ones if the device needs that. If it `has_readers`, it does so twice.
    pub fn new(
        region: Arc<Region>,
        settings: &RdmaSettings,
        has_readers: bool,
        piece_bytes: u64,
    ) -> Result<Self, Error> {
        let settings = settings.or_environment()?;
        let ports = ports::find(settings.device.as_deref(), settings.is_managed)?;
        let port = choice::node_port(ports).ok_or(Error::NoDevice)?;
        let (context, has_atomics) =
            (port.device.context(), port.has_atomics && !settings.swaps_on_cpu);

        let piece_bits = context.attributes()?.max_mr_size.min(piece_bytes).max(4096).ilog2();
        // SAFETY: the card keeps the region for longer.
        let view = |domain, rights| unsafe { View::new(domain, &region, rights, piece_bits) };
        let writers =
            view(port.device.clone(), if has_atomics { Rights::Swap } else { Rights::Write })?;
        let readers =
            has_readers.then(|| view(Domain::new(context.clone())?, Rights::Read)).transpose()?;
        let offer = Offer {
            addresses: port.gids.iter().map(|gid| gid.address).collect(),
            limits: port.limits,
            traffic_class: settings.traffic_class.unwrap_or(0),
            region: writers.remote.clone(),
            has_atomics,
        };
        let idle_queue = CompletionQueue::new(context, 1)?;
        Ok(Self { port, offer, idle_queue, writers, readers, region })
    }

    fn view(&self, access: Access) -> Option<&View> {
        if access == Access::Write { Some(&self.writers) } else { self.readers.as_ref() }
    }

    /// What such a client needs to know of the port and the region.
    pub fn offer_for(&self, access: Access) -> Option<Offer> {
        Some(Offer { region: self.view(access)?.remote.clone(), ..self.offer.clone() })
    }

    /// Makes the node's end of a lane, not yet joined, and says what its peer may do.
    pub fn prepare(&self, request: &Request, access: Access) -> Result<(QueuePair, Rights), Error> {
        let Request { from: client, to, limits, traffic_class } = *request;
        let from = self.port.gids.iter().find(|gid| gid.address == to);
        let from = from.filter(|_| choice::compatible(to, client.address));
        let path = Path {
            port: self.port.number,
            from: *from.ok_or(Error::Malformed("address"))?,
            limits: self.port.limits.shared_with(limits).ok_or(Error::Malformed("limit"))?,
            traffic_class,
        };
        let view = self.view(access).ok_or(Error::Malformed("access"))?;
        Ok((QueuePair::new(&view.domain, self.idle_queue.clone(), path, 1)?, view.rights))
    }

    /// Makes it and joins it. On RoCE this can take a second, to look for the client.
    pub fn accept(&self, request: &Request, access: Access) -> Result<QueuePair, Error> {
        let (queue_pair, rights) = self.prepare(request, access)?;
        queue_pair.connect(request.from, rights).map(|()| queue_pair)
    }
}
