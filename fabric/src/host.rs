//! The node's end: it serves a region over some transports, and fences a client on all of them.

use std::{collections::HashMap, sync::Arc};

#[cfg(target_os = "linux")]
use layouts::lane::ShmRequest;
use layouts::{
    ClientId, Geometry, SegmentId,
    control::{Access, Answer, Ticket},
    lane::{LaneRequest, Offers},
    rdma::CardState,
};

#[cfg(all(feature = "rdma", target_os = "linux"))]
use crate::rdma::RdmaHost;
use crate::{
    Region, Serving, Transport,
    atomics::Atomics,
    control::{self, Stream},
    cpu::CpuTotal,
    settings::why_absent,
    tcp::TcpHost,
    tickets::Tickets,
};
#[cfg(target_os = "linux")]
use crate::{
    shm::{Lender, ShmHost},
    tickets::lock,
};

/// Why a node cannot serve what it was asked to.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HostError {
    /// One agent must do all the atomics on a region.
    #[error(
        "rdma and shm cannot be served together: a card's compare-and-swap is not atomic against \
         the CPU's, so their clients would corrupt the store; serve rdma,tcp or shm,tcp"
    )]
    RdmaWithShm,
    /// A transport cannot work in this program or on this host.
    #[error("cannot serve {transport}: {why}")]
    Unusable {
        /// The transport.
        transport: Transport,
        /// What is wrong, and what to do.
        why: String,
    },
    /// The geometry is another region's.
    #[error("the layout needs {needed} bytes, and the region has {bytes}")]
    RegionTooSmall {
        /// The size of the region.
        bytes: u64,
        /// The size that the geometry is for.
        needed: u64,
    },
}

/// The progress of a fence, or of a suspension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FenceEvent {
    /// The client can start no change to the region. This comes once for each fence.
    Fenced {
        /// The client.
        client: ClientId,
        /// The segments that stalled `shm` batches may still change or name, in order. None may be
        /// sealed or reused until [`FenceEvent::Released`].
        pinned: Vec<SegmentId>,
    },
    /// The batches that pinned segments have ended, or their process has.
    Released {
        /// The client.
        client: ClientId,
    },
    /// The client's verbs are refused.
    Suspended {
        /// The client.
        client: ClientId,
        /// As after a fence, but until the client is resumed or fenced.
        pinned: Vec<SegmentId>,
    },
    /// They are carried out again.
    Resumed {
        /// The client.
        client: ClientId,
    },
}

/// Says why a host can serve no client at all, while that is so.
pub type TroubleProbe = Arc<dyn Fn() -> Option<String> + Send + Sync>;

/// Serves a region. Dropping it ends every lane and stops its threads.
pub struct Host {
    transports: Vec<Transport>,
    tickets: Tickets,
    cpu: CpuTotal,
    atomics: Arc<Atomics>,
    /// There is one even while no card can serve.
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    rdma: Option<RdmaHost>,
    /// Whether a card that comes late must wait until no `shm` lane is out, and if that was logged.
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    late_card: Option<bool>,
    #[cfg(target_os = "linux")]
    shm: Option<ShmHost>,
    /// Even a host that does not serve `shm` must fence the lanes that an earlier one lent.
    #[cfg(target_os = "linux")]
    lender: Option<Arc<std::sync::Mutex<Lender>>>,
    tcp: Option<TcpHost>,
    /// Fences that are not yet reported, with what each has pinned.
    fencing: HashMap<ClientId, Vec<SegmentId>>,
    /// Fenced clients whose segments are still pinned.
    pinning: Vec<ClientId>,
    /// Suspensions and resumptions that are not yet in force, as they will be reported.
    switching: HashMap<ClientId, FenceEvent>,
}

impl Host {
    /// The most lanes that one client may have open on one transport.
    pub const MAX_LANES_PER_CLIENT: usize = 256;

    /// Starts to serve. Another thread calls `wake` when [`poll`](Self::poll) has news.
    pub fn new(
        region: Arc<Region>,
        geometry: Geometry,
        serving: &Serving,
        wake: Arc<dyn Fn() + Send + Sync>,
    ) -> Result<Self, HostError> {
        let transports = &serving.transports;
        if transports.contains(&Transport::Rdma) && transports.contains(&Transport::Shm) {
            return Err(HostError::RdmaWithShm);
        }
        let (bytes, needed) = (region.bytes(), geometry.shape().region_bytes);
        if bytes < needed {
            return Err(HostError::RegionTooSmall { bytes, needed });
        }
        let mut host = Self {
            transports: Vec::new(),
            tickets: Tickets::default(),
            cpu: CpuTotal::default(),
            atomics: Atomics::new(region.clone()),
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            rdma: None,
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            late_card: None,
            #[cfg(target_os = "linux")]
            shm: None,
            #[cfg(target_os = "linux")]
            lender: Lender::new(region.clone(), geometry).map(|it| Arc::new(it.into())),
            tcp: None,
            fencing: HashMap::new(),
            pinning: Vec::new(),
            switching: HashMap::new(),
        };
        for &transport in Transport::ALL {
            let named = transports.contains(&transport);
            let by_default = transport == Transport::Tcp
                || host.transports.is_empty()
                    && !(transport == Transport::Shm && serving.omits_shm);
            if serving.may_serve(transport) && (named || by_default) {
                match host.start(transport, &region, serving, &wake) {
                    Ok(()) => host.transports.push(transport),
                    Err(why) if named => return Err(HostError::Unusable { transport, why }),
                    Err(why) => tracing::debug!("not serving {transport}: {why}"),
                }
            }
        }
        Ok(host)
    }

    fn start(
        &mut self,
        transport: Transport,
        region: &Arc<Region>,
        _serving: &Serving,
        wake: &Arc<dyn Fn() + Send + Sync>,
    ) -> Result<(), String> {
        match transport {
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Transport::Rdma => {
                let atomics = self.atomics.clone();
                let started = RdmaHost::start(region, _serving, atomics, wake.clone(), &self.cpu);
                let (rdma, failure) = started.map_err(|error| error.to_string())?;
                (self.rdma, self.late_card) = (Some(rdma), failure.as_ref().map(|_| false));
                // Lanes with no atomics need this, whether or not `tcp` is served.
                self.start(Transport::Tcp, region, _serving, wake)?;
                // A link or an address may come later, as at boot. Other faults need an operator.
                let is_named = !_serving.transports.is_empty();
                if let Some(failure) = failure.filter(|it| !(is_named && it.is_of_network())) {
                    return Err(failure.to_string());
                }
            }
            #[cfg(target_os = "linux")]
            Transport::Shm => {
                let lender = self.lender.clone().ok_or("the region is private to this process")?;
                let started = ShmHost::start(lender, self.tickets.clone(), &self.cpu);
                self.shm = Some(started.map_err(|error| error.to_string())?);
            }
            Transport::Tcp => {
                self.tcp.get_or_insert_with(|| {
                    TcpHost::new(region.clone(), self.atomics.clone(), wake.clone(), &self.cpu)
                });
            }
            _ => {}
        }
        why_absent(transport).map_or(Ok(()), |why| Err(why.to_owned()))
    }

    /// What it serves, the best first.
    pub fn transports(&self) -> &[Transport] {
        &self.transports
    }

    /// What a client needs to know to open lanes.
    pub fn offers(&self, access: Access) -> Offers {
        Offers {
            rdma: match self.card_state(access) {
                CardState::Up(service) => Some(service.offer),
                _ => None,
            },
            tcp: self.transports.contains(&Transport::Tcp),
            #[cfg(target_os = "linux")]
            shm: self.shm.as_ref().map(|shm| shm.socket().to_owned()),
            #[cfg(not(target_os = "linux"))]
            shm: None,
        }
    }

    /// What such a client needs to know of the card.
    pub fn card_state(&self, _access: Access) -> CardState {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Some(rdma) = &self.rdma {
            return rdma.state(_access);
        }
        CardState::Absent
    }

    /// Whether the card's state has changed since this was last asked. Another thread calls `wake`
    /// for that.
    pub fn has_card_changed(&self) -> bool {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Some(rdma) = &self.rdma {
            return rdma.take_news();
        }
        false
    }

    /// One that any thread may use.
    pub fn trouble_probe(&self) -> TroubleProbe {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Some(rdma) = &self.rdma {
            return Arc::new(rdma.trouble_probe(self.transports.contains(&Transport::Tcp)));
        }
        Arc::new(|| None)
    }

    /// Lets a card that has come late serve in place of `shm`, once no client uses that (I6).
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    fn take_up_late_card(&mut self) {
        let (Some(has_warned), Some(rdma)) = (&mut self.late_card, &self.rdma) else { return };
        if !rdma.is_ready() {
            return;
        }
        if self.lender.as_deref().is_none_or(|it| lock(it).close_if_idle()) {
            rdma.let_serve();
            (self.late_card, self.shm) = (None, None);
            self.transports.retain(|&it| it == Transport::Tcp);
            self.transports.insert(0, Transport::Rdma);
        } else if !std::mem::replace(has_warned, true) {
            tracing::warn!(
                "a card is ready, and will serve when the last shm client has left; with \
                 --transport rdma,tcp a node waits for its port and serves no shm"
            );
        }
    }

    /// Lets a new client open lanes, until it is fenced.
    pub fn admit(&mut self, client: ClientId, access: Access) -> Ticket {
        self.tickets.issue(client, access)
    }

    /// Whether a ticket is that of a client which is not yet being fenced.
    pub fn honours(&self, ticket: &Ticket) -> bool {
        self.tickets.check(ticket).is_ok()
    }

    /// Takes over a connection whose opening asked for a lane, and answers it. It never waits for
    /// the peer.
    pub fn open_lane(&mut self, ticket: Ticket, request: LaneRequest, stream: Stream) {
        let stream = Arc::new(stream);
        let opened = self.tickets.check(&ticket).and_then(|access| match request {
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            LaneRequest::Rdma(asked) | LaneRequest::RdmaOfClass(asked, _) => {
                let class =
                    if let LaneRequest::RdmaOfClass(_, it) = request { Some(it) } else { None };
                let rdma = served(&mut self.rdma, Transport::Rdma)?;
                rdma.open(ticket.client, access, (asked, class), &stream)
            }
            LaneRequest::Tcp | LaneRequest::Swaps
                if self.transports.contains(&Transport::Tcp) || request == LaneRequest::Swaps =>
            {
                served(&mut self.tcp, Transport::Tcp)?.open(ticket.client, access, &stream)
            }
            #[cfg(target_os = "linux")]
            LaneRequest::ShmRegion | LaneRequest::ShmLane => {
                let ask = if request == LaneRequest::ShmLane {
                    ShmRequest::Lane
                } else {
                    ShmRequest::Region
                };
                served(&mut self.shm, Transport::Shm)?
                    .respond(ask(ticket), &stream)
                    .map_err(|it| it.to_string())
            }
            _ => Err("it does not serve that transport".to_owned()),
        });
        if let Err(why) = opened {
            tracing::debug!(client = ticket.client.0, "refused a lane: {why}");
            // A peer that has gone needs no reason.
            _ = control::answer::<()>(&stream, &Err(why));
        }
    }

    /// Voids a client's ticket and starts to cut off its lanes, without waiting. The next
    /// [`poll`](Self::poll), or one after `wake`, reports the end of that. It does nothing for a
    /// client that has no ticket.
    pub fn fence(&mut self, client: ClientId) {
        if !self.tickets.void(client) {
            return;
        }
        self.switching.remove(&client);
        if let Some(tcp) = &mut self.tcp {
            tcp.revoke(client);
        }
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Some(rdma) = &mut self.rdma {
            rdma.revoke(client);
        }
        let _pinned = self.fencing.entry(client).or_default();
        #[cfg(target_os = "linux")]
        if let Some(lender) = &self.lender {
            *_pinned = lock(lender).revoke(client);
        }
    }

    /// Starts to refuse a client's verbs, on the lanes that it opens from now on too. A
    /// [`poll`](Self::poll) reports when none is under way, unless the client is fenced first.
    pub fn suspend(&mut self, client: ClientId) {
        #[cfg(target_os = "linux")]
        let pinned = self.lender.as_deref().map(|it| lock(it).suspend(client)).unwrap_or_default();
        #[cfg(not(target_os = "linux"))]
        let pinned = Vec::new();
        self.switch(client, FenceEvent::Suspended { client, pinned });
    }

    /// Likewise ends a suspension that has been reported. The client must have no call under way.
    pub fn resume(&mut self, client: ClientId) {
        #[cfg(target_os = "linux")]
        self.lender.as_deref().inspect(|it| lock(it).resume(client));
        self.switch(client, FenceEvent::Resumed { client });
    }

    fn switch(&mut self, client: ClientId, event: FenceEvent) {
        let is_suspended = matches!(event, FenceEvent::Suspended { .. });
        self.tcp.iter_mut().for_each(|it| it.set_suspended(client, is_suspended));
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        self.rdma.iter().for_each(|it| it.set_suspended(client, is_suspended));
        self.switching.insert(client, event);
    }

    /// Before any client is admitted: fences the `shm` lanes of the region's earlier nodes, as
    /// those of [`ClientId::EARLIER`]. Returns the segments that are pinned until that is released.
    pub fn fence_earlier(&mut self) -> Result<Vec<SegmentId>, HostError> {
        #[cfg(target_os = "linux")]
        if let Some(mut lender) = self.lender.as_deref().map(lock) {
            lender.inherit(ClientId::EARLIER);
            let pinned = lender.revoke(ClientId::EARLIER);
            if !pinned.is_empty() && self.transports.contains(&Transport::Rdma) {
                let why = "an shm client of the last node is stopped in a write; resume or end it";
                return Err(HostError::Unusable { transport: Transport::Rdma, why: why.into() });
            }
            self.pinning.extend((!pinned.is_empty()).then_some(ClientId::EARLIER));
            return Ok(pinned);
        }
        Ok(Vec::new())
    }

    /// Ends every lane. Says whether nothing can change the region any more.
    pub fn close(self) -> bool {
        let atomics = self.atomics.clone();
        #[cfg(target_os = "linux")]
        let lender = self.lender.clone();
        drop(self);
        #[cfg(target_os = "linux")]
        if let Some(lender) = lender.filter(|_| !atomics.is_stuck()) {
            // A batch ends at once, unless its process is stopped.
            let mut pauses = [0, 1, 10, 200].map(std::time::Duration::from_millis).into_iter();
            return pauses.any(|pause| {
                std::thread::sleep(pause);
                lock(&lender).revoke_all()
            });
        }
        !atomics.is_stuck()
    }

    /// What has come of the fences and suspensions since the last call.
    pub fn poll(&mut self) -> Vec<FenceEvent> {
        let has_switched = |&client: &ClientId, event: &mut FenceEvent| {
            let is_suspended = matches!(event, FenceEvent::Suspended { .. });
            let is_done = !is_suspended || self.tcp.iter().all(|it| it.is_idle(client));
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            let is_done =
                is_done && self.rdma.iter().all(|it| it.has_set_suspended(client, is_suspended));
            is_done
        };
        let mut events = Vec::from_iter(self.switching.extract_if(has_switched).map(|it| it.1));
        let ended = |&client: &ClientId, _: &mut _| {
            let has_ended = self.tcp.as_mut().is_none_or(|tcp| tcp.reap(client));
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            let has_ended = has_ended && self.rdma.as_mut().is_none_or(|rdma| rdma.reap(client));
            has_ended
        };
        for (client, pinned) in self.fencing.extract_if(ended) {
            if !pinned.is_empty() {
                self.pinning.push(client);
            }
            events.push(FenceEvent::Fenced { client, pinned });
        }
        #[cfg(target_os = "linux")]
        if let Some(lender) = &self.lender {
            let released = self.pinning.extract_if(.., |client| lock(lender).release(*client));
            events.extend(released.map(|client| FenceEvent::Released { client }));
        }
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        self.take_up_late_card();
        events
    }

    /// Whether a release is awaited. Nothing calls `wake` for that, so poll every few milliseconds.
    pub fn needs_polling(&self) -> bool {
        !self.pinning.is_empty()
    }

    /// The CPU time of the host's own threads, those that have ended included. A busy thread's
    /// share may be a few batches behind.
    pub fn cpu_micros(&self) -> u64 {
        self.cpu.micros()
    }
}

impl std::fmt::Debug for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Host").field("transports", &self.transports).finish_non_exhaustive()
    }
}

fn served<T>(end: &mut Option<T>, transport: Transport) -> Answer<&mut T> {
    end.as_mut().ok_or_else(|| format!("it does not serve {transport}"))
}
