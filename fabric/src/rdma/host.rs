//! The node's end of `rdma`: it keeps each client's queue pairs, and destroys them to fence it.

use std::{
    collections::HashMap,
    net::Shutdown,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};

use layouts::{
    ClientId,
    control::{Access, Answer},
    rdma::{Network, Offer, Request},
};
use rustix::event::PollFlags;

use super::{
    Error,
    card::Card,
    loopback::Loopback,
    verbs::{Manager, QueuePair},
};
use crate::{
    Deadline, RdmaSettings, Region,
    control::{self, Stream},
    cpu::CpuTotal,
    fork,
    tcp::Atomics,
    tickets::{check_lane_count, lock},
};

/// The most lanes that are being opened at once, since each is a thread until then.
const MAX_OPENING: usize = 1024;
const STACK_BYTES: usize = 256 << 10;
/// How long a managed lane waits for its client.
const RENDEZVOUS_LIMIT: Duration = Duration::from_secs(5);

/// Serves a region through a card.
pub struct RdmaHost {
    card: Arc<Card>,
    /// None if the CPU does the atomics.
    loopback: Option<Arc<Loopback>>,
    cpu: CpuTotal,
    clients: HashMap<ClientId, Lanes>,
    opening: Vec<JoinHandle<()>>,
}

/// A client's lanes, or none once it is fenced. The threads that open more share it.
type Lanes = Arc<Mutex<Option<Vec<Served>>>>;

struct Served {
    queue_pair: Option<QueuePair>,
    _manager: Option<Manager>,
    /// The client closes this when it drops the lane.
    setup_stream: Arc<Stream>,
}

impl Served {
    fn is_wanted(&self) -> bool {
        self.setup_stream
            .wait(PollFlags::IN, Some(Duration::ZERO))
            .is_ok_and(|has_ended| !has_ended)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.queue_pair = None;
        self.setup_stream.shut(Shutdown::Both);
    }
}

impl RdmaHost {
    /// Registers the region with the best card, and proves that its atomics work.
    pub fn start(
        region: &Arc<Region>,
        settings: &RdmaSettings,
        has_readers: bool,
        cpu: &CpuTotal,
    ) -> Result<Self, Error> {
        let started = Card::new(region.clone(), settings, has_readers, u64::MAX)
            .map(Arc::new)
            .and_then(|card| {
                if region.flushes() && !card.offer.has_atomics {
                    return Err(Error::CannotFlush);
                }
                let loopback =
                    card.offer.has_atomics.then(|| Loopback::new(card.clone()).map(Arc::new));
                Ok((loopback.transpose()?, card))
            });
        let (loopback, card) = started.inspect_err(|error| {
            // Whoever has a card would not want the node to do without it quietly.
            if !error.is_absence() {
                tracing::warn!("this host has RDMA, but it cannot be used: {error}");
            }
        })?;
        let agent = if loopback.is_some() { "the card" } else { "this CPU" };
        tracing::info!(
            "serving rdma on {}, at {}; {agent} does the atomics",
            card.port.name,
            card.offer.addresses[0]
        );
        Ok(Self { card, loopback, cpu: cpu.clone(), clients: HashMap::new(), opening: Vec::new() })
    }

    /// What a client needs to know of the port and the region.
    pub fn offer(&self, access: Access) -> Option<Offer> {
        self.card.offer_for(access)
    }

    /// What must do the atomics of the node's other transports, unless its CPU may.
    pub fn atomics(&self) -> Option<Arc<dyn Atomics>> {
        Some(self.loopback.clone()?)
    }

    /// Starts to open a lane, or says why not. A thread does the rest and answers, since a client
    /// that the card cannot find would hold up the node.
    pub fn open(
        &mut self,
        client: ClientId,
        access: Access,
        request: Request,
        stream: &Arc<Stream>,
    ) -> Answer<()> {
        let lanes = self.clients.entry(client).or_insert_with(|| Arc::new(Some(Vec::new()).into()));
        if let Some(open) = &mut *lock(lanes) {
            open.retain(Served::is_wanted);
            check_lane_count(open.len() + Arc::strong_count(lanes) - 1)?;
        }
        self.opening.retain(|thread| !thread.is_finished());
        if self.opening.len() >= MAX_OPENING {
            return Err(format!("it is opening {MAX_OPENING} rdma lanes already; try again"));
        }

        let (card, lanes, stream) = (self.card.clone(), lanes.clone(), stream.clone());
        let mut meter = self.cpu.meter();
        let thread = thread::Builder::new().name("farkv-rdma".into()).stack_size(STACK_BYTES);
        let thread = fork::spawn(thread, move || {
            if let Err(why) = serve(&card, lanes, &request, access, &stream) {
                // A peer that has gone needs no answer.
                _ = control::answer::<()>(&stream, &Err(why.to_string()));
            }
            meter.report();
        });
        self.opening.push(thread.map_err(|why| format!("it cannot start one more thread: {why}"))?);
        Ok(())
    }

    /// Destroys a client's queue pairs. When this returns, the client can do nothing more.
    pub fn revoke(&mut self, client: ClientId) {
        self.clients.remove(&client).inspect(|lanes| *lock(lanes) = None);
    }
}

/// Joins one lane. The client cannot use its queue pair until a fence would find that.
fn serve(
    card: &Card,
    lanes: Lanes,
    request: &Request,
    access: Access,
    stream: &Arc<Stream>,
) -> Result<(), Box<dyn std::error::Error>> {
    const ENDED: &str = "the session has ended; connect again";
    let served = |queue_pair, _manager| Served {
        queue_pair: Some(queue_pair),
        _manager,
        setup_stream: stream.clone(),
    };
    if request.to.network != Network::Managed {
        let queue_pair = card.accept(request, access)?;
        let endpoint = queue_pair.endpoint();
        lock(&lanes).as_mut().ok_or(ENDED)?.push(served(queue_pair, None));
        drop(lanes);
        return Ok(control::answer(stream, &Ok(endpoint))?);
    }
    let (queue_pair, rights) = card.prepare(request, access)?;
    let mut manager = Manager::new(request.to)?;
    let rendezvous = manager.listen()?;
    control::answer(stream, &Ok(rendezvous))?;
    manager.await_request(rendezvous, &mut Deadline::after(RENDEZVOUS_LIMIT))?;
    let mut lanes = lock(&lanes);
    let open = lanes.as_mut().ok_or(ENDED)?;
    manager.accept(&queue_pair, rights)?;
    open.push(served(queue_pair, Some(manager)));
    Ok(())
}

impl Drop for RdmaHost {
    fn drop(&mut self) {
        self.clients.values().for_each(|lanes| *lock(lanes) = None);
        for thread in self.opening.drain(..) {
            // A thread that panicked has already said why.
            _ = thread.join();
        }
    }
}
