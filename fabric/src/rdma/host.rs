//! The node's end of `rdma`, as its event loop sees it. Other threads make and destroy the queue pairs.

use std::{
    collections::HashMap,
    error::Error as StdError,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, Sender},
    },
    thread::{self, JoinHandle},
};

use layouts::{
    ClientId,
    control::{Access, Answer},
    rdma::{CardState, LinkClass, Request},
};

use super::{
    Error,
    keeper::{Keeper, Order, Shared, Status},
    lane::Remote,
    served_lanes::ServedLanes,
    served_port::ServedPort,
};
use crate::{
    Region, Serving,
    atomics::Atomics,
    control::{self, Stream},
    cpu::CpuTotal,
    fork,
    tickets::lock,
};

/// The most lanes that are being opened at once, since each is a thread until then.
const MAX_OPENING: usize = 1024;
const STACK_BYTES: usize = 256 << 10;

/// Serves a region through a card, whenever one can.
pub struct RdmaHost {
    shared: Arc<Shared>,
    orders: Sender<Order>,
    cpu: CpuTotal,
    /// Clients whose fence is not yet in force.
    fencing: HashMap<ClientId, Arc<ServedLanes>>,
    /// The keeper, and those that open lanes.
    threads: Vec<JoinHandle<()>>,
}

impl RdmaHost {
    /// Tries the best card, and says beside the host why that does not serve, if it does not. It
    /// will then serve only after [`Self::let_serve`].
    pub fn start(
        region: &Arc<Region>,
        serving: &Serving,
        atomics: Arc<Atomics>,
        wake: Arc<dyn Fn() + Send + Sync>,
        cpu: &CpuTotal,
    ) -> Result<(Self, Option<Error>), Error> {
        let settings = serving.rdma.or_environment().inspect_err(|why| tracing::warn!("{why}"))?;
        let shared = Arc::new(Shared {
            status: Mutex::new(Status::Ready),
            has_news: AtomicBool::new(false),
            clients: Mutex::default(),
            atomics,
            wake,
        });
        let (orders, received) = mpsc::channel();
        let mut keeper =
            Keeper::new(shared.clone(), &orders, region.clone(), settings, serving.has_readers)?;
        let failure = keeper.review().err();
        keeper.may_serve = failure.is_none();
        let (thread, meter) = (thread::Builder::new().name("farkv-card".into()), cpu.meter());
        let thread = fork::spawn(thread, move || keeper.run(&received, meter))
            .map_err(|cause| Error::Verb { call: "starting a thread", cause })?;
        let (cpu, fencing) = (cpu.clone(), HashMap::new());
        Ok((Self { shared, orders, cpu, fencing, threads: vec![thread] }, failure))
    }

    /// Whether a card is proven, and waits for [`Self::let_serve`].
    pub fn is_ready(&self) -> bool {
        matches!(*lock(&self.shared.status), Status::Ready)
    }

    /// No `shm` client is left, and none will come.
    pub fn let_serve(&self) {
        // The keeper outlives the sender.
        _ = self.orders.send(Order::Serve);
    }

    /// What such a client needs to know of the card.
    pub fn state(&self, access: Access) -> CardState {
        match &*lock(&self.shared.status) {
            Status::Absent(_) => CardState::Absent,
            Status::Serving(port) => {
                port.service(access).map_or(CardState::Absent, |it| CardState::Up(it.into()))
            }
            other => CardState::Down(why_not_serving(other).to_owned()),
        }
    }

    /// Whether the state may have changed since this was last asked.
    pub fn take_news(&self) -> bool {
        self.shared.has_news.swap(false, SeqCst)
    }

    /// For any thread: why the node cannot serve at all, given whether it has another transport.
    pub fn trouble_probe(&self, has_other: bool) -> impl Fn() -> Option<String> + use<> {
        let shared = Arc::downgrade(&self.shared);
        move || match &*lock(&shared.upgrade()?.status) {
            _ if shared.upgrade()?.atomics.is_stuck() => Some(Error::Unstoppable.to_string()),
            Status::Serving(_) => None,
            _ if has_other => None,
            other => Some(format!("it serves only rdma, and {}", why_not_serving(other))),
        }
    }

    /// Starts to open a lane, or says why not. A thread does the rest and answers, since a client
    /// that the card cannot find would hold up the node.
    pub fn open(
        &mut self,
        client: ClientId,
        access: Access,
        (request, class): (Request, Option<LinkClass>),
        stream: &Arc<Stream>,
    ) -> Answer<()> {
        let port = match &*lock(&self.shared.status) {
            Status::Serving(port) => port.clone(),
            other => return Err(format!("it is not serving rdma: {}", why_not_serving(other))),
        };
        self.threads.retain(|thread| !thread.is_finished());
        if self.threads.len() > MAX_OPENING {
            return Err(format!("it is opening {MAX_OPENING} rdma lanes already; try again"));
        }
        let lanes = lock(&self.shared.clients).entry(client).or_default().clone();
        let opening = Opening { shared: self.shared.clone(), port, lanes, stream: stream.clone() };
        let mut meter = self.cpu.meter();
        let thread = thread::Builder::new().name("farkv-rdma".into()).stack_size(STACK_BYTES);
        let thread = fork::spawn(thread, move || {
            if let Err(why) = opening.serve(&request, class, access) {
                // A peer that has gone needs no answer.
                _ = control::answer::<()>(&opening.stream, &Err(why.to_string()));
                // A fence may have been waiting for this lane.
                (opening.shared.wake)();
            }
            meter.report();
        });
        self.threads.push(thread.map_err(|why| format!("it cannot start one more thread: {why}"))?);
        Ok(())
    }

    /// Has a client's queue pairs destroyed. `wake` is called when they have been.
    pub fn revoke(&mut self, client: ClientId) {
        let Some(lanes) = lock(&self.shared.clients).get(&client).cloned() else { return };
        lanes.begin_fence();
        _ = self.orders.send(Order::Fence(lanes.clone()));
        self.fencing.insert(client, lanes);
    }

    /// Has a client's rights taken away, or given back. `wake` is called when that is done.
    pub fn set_suspended(&self, client: ClientId, is_suspended: bool) {
        // Even a client with no lane gets an entry, which its later lanes will find.
        let lanes = lock(&self.shared.clients).entry(client).or_default().clone();
        _ = self.orders.send(Order::SetSuspended(lanes, is_suspended));
    }

    /// Whether the last such order has been carried out.
    pub fn has_set_suspended(&self, client: ClientId, is_suspended: bool) -> bool {
        let lanes = lock(&self.shared.clients).get(&client).cloned();
        lanes.is_some_and(|it| it.is_suspended() == is_suspended) && !self.shared.atomics.is_stuck()
    }

    /// Whether a client that was revoked can do nothing more. If so, it is forgotten.
    pub fn reap(&mut self, client: ClientId) -> bool {
        // In this order, since a lane that could not be stopped says so before it is counted out.
        let has_ended = self.fencing.get(&client).is_none_or(|it| it.is_empty())
            && !self.shared.atomics.is_stuck();
        if has_ended && self.fencing.remove(&client).is_some() {
            lock(&self.shared.clients).remove(&client);
        }
        has_ended
    }
}

fn why_not_serving(status: &Status) -> &str {
    match status {
        Status::Absent(why) | Status::Down(why) => why,
        _ => "its card waits for the last shm client to leave",
    }
}

/// A lane that is being opened.
struct Opening {
    shared: Arc<Shared>,
    port: Arc<ServedPort>,
    lanes: Arc<ServedLanes>,
    stream: Arc<Stream>,
}

impl Opening {
    /// The client cannot use its queue pair until a fence would find that.
    fn serve(
        &self,
        request: &Request,
        class: Option<LinkClass>,
        access: Access,
    ) -> Result<(), Box<dyn StdError>> {
        self.lanes.close_unwanted();
        let mut end = self.port.open(request, class, access)?;
        let is_still_served = || matches!(&*lock(&self.shared.status), Status::Serving(it) if it.term == self.port.term);
        let admit =
            |end| self.lanes.admit(end, &self.stream, &self.shared.atomics, is_still_served);
        match end.remote {
            Remote::End(endpoint) => {
                admit(end)?;
                Ok(control::answer(&self.stream, &Ok(endpoint))?)
            }
            Remote::Managed(_, rendezvous) => {
                control::answer(&self.stream, &Ok(rendezvous))?;
                end.await_request()?;
                admit(end)
            }
        }
    }
}

impl Drop for RdmaHost {
    fn drop(&mut self) {
        _ = self.orders.send(Order::Stop);
        for thread in self.threads.drain(..) {
            // A thread that panicked has already said why.
            _ = thread.join();
        }
    }
}
