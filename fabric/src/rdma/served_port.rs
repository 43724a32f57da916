//! The port on which a node serves, as it was at one moment, and the node's ends of lanes on it.

use std::{sync::Arc, time::Duration};

use layouts::{
    control::Access,
    rdma::{LinkClass, Network, Offer, Request, Service},
};

use super::{
    Error,
    card::Card,
    choice::{self, Gid},
    lane::Remote,
    ports::OpenPort,
    verbs::{Manager, QueuePair, Rights},
};
use crate::{Deadline, RdmaSettings};

/// How long a managed lane waits for its client.
const RENDEZVOUS_LIMIT: Duration = Duration::from_secs(5);

pub struct ServedPort {
    pub card: Arc<Card>,
    pub port: OpenPort,
    pub traffic_class: u8,
    /// What it tells clients to use.
    pub class: LinkClass,
    /// For a client that names no class, as those of release 0.1 do not. They use their first partition.
    unnamed_class: LinkClass,
    /// Each time that the node takes its card up is one term. A lane belongs to one.
    pub term: u64,
}

/// The node's end of a lane. Once it is dropped, its peer can do nothing more.
pub struct NodeEnd {
    queue_pair: Option<QueuePair>,
    manager: Option<Manager>,
    rights: Rights,
    /// How the peer finds it.
    pub remote: Remote,
    pub gid: Gid,
    /// Whether the kernel's CPUs carry out its peer's requests, and no card.
    pub is_emulated: bool,
    card: Arc<Card>,
}

impl ServedPort {
    pub fn new(card: Arc<Card>, port: OpenPort, settings: &RdmaSettings, term: u64) -> Arc<Self> {
        let service_level = settings.service_level.unwrap_or(0);
        let unnamed_class = LinkClass { partition: settings.partition_key, service_level };
        let partition = settings.partition_key.or_else(|| port.first_partition());
        let (class, traffic_class) =
            (LinkClass { partition, service_level }, settings.traffic_class.unwrap_or(0));
        Arc::new(Self { card, port, traffic_class, class, unnamed_class, term })
    }

    /// What such a client needs to know of the port and the region.
    pub fn service(&self, access: Access) -> Option<Service> {
        let offer = Offer {
            addresses: self.port.gids.iter().map(|gid| gid.address).collect(),
            limits: self.port.limits,
            traffic_class: self.traffic_class,
            region: self.card.view(access)?.remote.clone(),
            has_atomics: self.card.has_atomics,
        };
        let sink = (access == Access::Write).then(|| self.card.sink.clone());
        Some(Service { offer, class: Some(self.class), sink })
    }

    /// Makes the node's end of a lane. On RoCE this can take a second, to look for the client.
    ///
    /// The peer can use it once it has [`NodeEnd::remote`], or if it is managed, after
    /// [`NodeEnd::accept`].
    pub fn open(
        &self,
        request: &Request,
        class: Option<LinkClass>,
        access: Access,
    ) -> Result<NodeEnd, Error> {
        let Request { from: client, to, limits, traffic_class } = *request;
        let gid = self.port.gids.iter().find(|gid| gid.address == to);
        let gid = gid.filter(|_| choice::compatible(to, client.address));
        let gid = *gid.ok_or(Error::Malformed("address"))?;
        let class = class.unwrap_or(self.unnamed_class);
        let class =
            LinkClass { partition: class.partition.or(self.unnamed_class.partition), ..class };
        let path = self.port.path(gid, limits, traffic_class, class)?;
        let view = self.card.view(access).ok_or(Error::Malformed("access"))?;
        let queue_pair = QueuePair::new(&view.domain, self.card.idle_queue.clone(), path, 1)?;
        let (remote, manager) = if to.network == Network::Managed {
            let manager = Manager::new(to)?;
            (Remote::Managed(to, manager.listen()?), Some(manager))
        } else {
            queue_pair.connect(client, view.rights)?;
            (Remote::End(queue_pair.endpoint()), None)
        };
        let (queue_pair, card) = (Some(queue_pair), self.card.clone());
        Ok(NodeEnd {
            queue_pair,
            manager,
            rights: view.rights,
            remote,
            gid,
            is_emulated: self.port.emulated,
            card,
        })
    }
}

impl NodeEnd {
    pub fn may_swap(&self) -> bool {
        self.rights == Rights::Swap
    }

    /// Takes its peer's rights away, or gives them back. Says whether that worked. A managed queue
    /// pair's state is the connection manager's to change.
    pub fn set_suspended(&self, is_suspended: bool) -> bool {
        let rights = (!is_suspended).then_some(self.rights);
        self.manager.is_none()
            && self.queue_pair.as_ref().is_some_and(|it| it.set_rights(rights).is_ok())
    }

    /// If it is managed, waits for its peer's request.
    pub fn await_request(&mut self) -> Result<(), Error> {
        let (Some(manager), Remote::Managed(_, at)) = (&mut self.manager, self.remote) else {
            return Ok(());
        };
        manager.await_request(at, &mut Deadline::after(RENDEZVOUS_LIMIT))
    }

    /// If it is managed, accepts that request.
    pub fn accept(&self) -> Result<(), Error> {
        let managed = self.manager.as_ref().zip(self.queue_pair.as_ref());
        managed.map_or(Ok(()), |(manager, queue_pair)| manager.accept(queue_pair, self.rights))
    }
}

impl Drop for NodeEnd {
    fn drop(&mut self) {
        self.queue_pair = None;
        self.card.contain_stray_pairs();
    }
}
