//! The node's end of `rdma`: it keeps each client's queue pairs, and destroys them to fence it.

use std::{
    collections::HashMap,
    io::ErrorKind,
    net::{Shutdown, TcpStream},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

use layouts::{
    ClientId,
    control::Answer,
    rdma::{Offer, Request},
};

use super::{Error, card::Card, loopback::Loopback, verbs::QueuePair};
use crate::{
    Region, control,
    cpu::CpuTotal,
    tcp::Atomics,
    tickets::{check_lane_count, lock},
};

/// The most lanes that are being opened at once, since each is a thread until then.
const MAX_OPENING: usize = 1024;
const STACK_BYTES: usize = 256 << 10;

/// Serves a region through a card.
pub struct RdmaHost {
    card: Arc<Card>,
    loopback: Arc<Loopback>,
    cpu: CpuTotal,
    clients: HashMap<ClientId, Lanes>,
    opening: Vec<JoinHandle<()>>,
}

/// A client's lanes, or none once it is fenced. The threads that open more share it.
type Lanes = Arc<Mutex<Option<Vec<Served>>>>;

struct Served {
    queue_pair: Option<QueuePair>,
    /// The client closes this when it drops the lane.
    lifeline: Arc<TcpStream>,
}

impl Served {
    fn is_wanted(&self) -> bool {
        self.lifeline.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.queue_pair = None;
        // This fails only on a connection that is already over.
        _ = self.lifeline.shutdown(Shutdown::Both);
    }
}

impl RdmaHost {
    /// Registers the region with the best card, and proves that its atomics work.
    pub fn start(region: &Arc<Region>, cpu: &CpuTotal) -> Result<Self, Error> {
        let started = Card::new(region.clone(), u64::MAX)
            .map(Arc::new)
            .and_then(|card| Ok((Arc::new(Loopback::new(card.clone())?), card)));
        let (loopback, card) = started.inspect_err(|error| {
            // Whoever has a card would not want the node to do without it quietly.
            if !error.is_absence() {
                tracing::warn!("this host has RDMA, but it cannot be used: {error}");
            }
        })?;
        tracing::info!("serving rdma on {}, at {}", card.port.name, card.offer.addresses[0]);
        Ok(Self { card, loopback, cpu: cpu.clone(), clients: HashMap::new(), opening: Vec::new() })
    }

    /// What a client needs to know of the port and the region.
    pub fn offer(&self) -> &Offer {
        &self.card.offer
    }

    /// What must do the atomics of the node's other transports.
    pub fn atomics(&self) -> Arc<dyn Atomics> {
        self.loopback.clone()
    }

    /// Starts to open a lane, or says why not. A thread does the rest and answers, since a client
    /// that the card cannot find would hold up the node.
    pub fn open(
        &mut self,
        client: ClientId,
        request: Request,
        stream: &Arc<TcpStream>,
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
        stream.set_nonblocking(true).map_err(|error| error.to_string())?;

        let (card, lanes, stream) = (self.card.clone(), lanes.clone(), stream.clone());
        let mut meter = self.cpu.meter();
        let thread = thread::Builder::new().name("farkv-rdma".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn(move || {
            let accepted = card.accept(&request).map_err(|error| error.to_string());
            let answer = accepted.and_then(|queue_pair| {
                // The client cannot name the queue pair until a fence would find it.
                let (endpoint, mut lanes) = (queue_pair.endpoint(), lock(&lanes));
                let open = lanes.as_mut().ok_or("the session has ended; connect again")?;
                open.push(Served { queue_pair: Some(queue_pair), lifeline: stream.clone() });
                Ok(endpoint)
            });
            drop(lanes);
            // A peer that has gone needs no answer.
            _ = control::answer(&stream, &answer);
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

impl Drop for RdmaHost {
    fn drop(&mut self) {
        self.clients.values().for_each(|lanes| *lock(lanes) = None);
        for thread in self.opening.drain(..) {
            // A thread that panicked has already said why.
            _ = thread.join();
        }
    }
}
