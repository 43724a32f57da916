//! The node's end of `tcp`: it starts each lane's thread, and ends a client's threads to fence it.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak, atomic::Ordering::SeqCst},
    thread::{self, JoinHandle},
};

use layouts::{
    ClientId,
    control::{Access, Answer},
};

use super::responder::{Flags, Responder, Service};
use crate::{
    Region, atomics::Atomics, control::Stream, cpu::CpuTotal, fork, tickets::check_lane_count,
};

/// The most lanes of all clients together, since each is a thread.
const MAX_LANES: usize = 8192;
const STACK_BYTES: usize = 256 << 10;

pub(crate) struct TcpHost {
    service: Arc<Service>,
    cpu: CpuTotal,
    lanes: HashMap<ClientId, Vec<Served>>,
    suspended: HashSet<ClientId>,
}

struct Served {
    flags: Arc<Flags>,
    /// The thread owns the socket, so that it is closed as soon as the lane ends.
    stream: Weak<Stream>,
    thread: JoinHandle<()>,
}

impl Served {
    fn revoke(&self) {
        self.flags.revoke(self.stream.upgrade().as_deref());
    }
}

impl TcpHost {
    pub(crate) fn new(
        region: Arc<Region>,
        atomics: Arc<Atomics>,
        wake: Arc<dyn Fn() + Send + Sync>,
        cpu: &CpuTotal,
    ) -> Self {
        let service = Arc::new(Service { region, atomics, wake });
        Self { service, cpu: cpu.clone(), lanes: HashMap::new(), suspended: HashSet::new() }
    }

    /// Makes a connection a lane and answers it, or says why not.
    pub(crate) fn open(
        &mut self,
        client: ClientId,
        access: Access,
        stream: &Arc<Stream>,
    ) -> Answer<()> {
        self.reap(client);
        check_lane_count(self.lanes.get(&client).map_or(0, Vec::len))?;
        // Each running responder holds the service, and so does this host.
        if Arc::strong_count(&self.service) > MAX_LANES {
            return Err(format!("all of its {MAX_LANES} tcp lanes are in use; close some"));
        }
        let flags = Arc::new(Flags {
            suspended: self.suspended.contains(&client).into(),
            ..Flags::default()
        });
        let responder = Responder::new(
            self.service.clone(),
            stream.clone(),
            flags.clone(),
            self.cpu.meter(),
            access,
        );
        let responder = responder.map_err(|why| format!("it has no memory for a lane: {why}"))?;
        let thread = thread::Builder::new().name("farkv-tcp".into()).stack_size(STACK_BYTES);
        let thread = fork::spawn(thread, || responder.run());
        let thread = thread.map_err(|why| format!("it cannot start one more thread: {why}"))?;
        let served = Served { flags, stream: Arc::downgrade(stream), thread };
        self.lanes.entry(client).or_default().push(served);
        Ok(())
    }

    /// Tells a client's threads to end after the batch in hand. Each calls `wake` when it has.
    pub(crate) fn revoke(&mut self, client: ClientId) {
        self.suspended.remove(&client);
        self.lanes_of(client).for_each(Served::revoke);
    }

    /// Has a client's lanes refuse every batch after the one in hand, or take batches again.
    pub(crate) fn set_suspended(&mut self, client: ClientId, is_suspended: bool) {
        _ = if is_suspended {
            self.suspended.insert(client)
        } else {
            self.suspended.remove(&client)
        };
        self.lanes_of(client).for_each(|it| it.flags.suspended.store(is_suspended, SeqCst));
    }

    /// Whether none of a client's batches is running. A suspended lane calls `wake` when its batch ends.
    pub(crate) fn is_idle(&self, client: ClientId) -> bool {
        self.lanes_of(client).all(|it| !it.flags.busy.load(SeqCst))
    }

    fn lanes_of(&self, client: ClientId) -> impl Iterator<Item = &Served> {
        self.lanes.get(&client).into_iter().flatten()
    }

    /// Forgets those of a client's lanes that have ended, and returns whether that was all.
    pub(crate) fn reap(&mut self, client: ClientId) -> bool {
        let Some(lanes) = self.lanes.get_mut(&client) else { return true };
        lanes.retain(|lane| !lane.flags.ended.load(SeqCst));
        lanes.is_empty() && self.lanes.remove(&client).is_some()
    }
}

impl Drop for TcpHost {
    fn drop(&mut self) {
        self.lanes.values().flatten().for_each(Served::revoke);
        for lane in self.lanes.drain().flat_map(|(_, lanes)| lanes) {
            // A thread that panicked has already said why.
            _ = lane.thread.join();
        }
    }
}
