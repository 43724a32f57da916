//! The thread that looks after the node's card: it takes the card up when a port can serve, withdraws
//! it when that ends, and destroys the lanes of fenced clients.
//!
//! ```text
//! down ──> ready ──> serving ──> down
//! ```
//!
//! A card is ready once it has been proven. It serves as soon as no `shm` client is left, since
//! those do their own atomics (I6).

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{Receiver, Sender},
    },
    time::{Duration, Instant},
};

use layouts::ClientId;

use super::{
    Error,
    card::{Alarm, Card, Fault, Terms},
    choice,
    devices::Devices,
    loopback::Loopback,
    ports::{self, OpenPort},
    served_lanes::ServedLanes,
    served_port::ServedPort,
};
use crate::{
    RdmaSettings, Region,
    atomics::{Atomics, LanePermit},
    cpu::CpuMeter,
    tickets::lock,
};

/// How often it looks for lanes that their clients have dropped.
const SWEEP_PAUSE: Duration = Duration::from_secs(1);
/// A card that cannot serve is tried at each event, and otherwise after pauses that double.
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(8);

pub enum Order {
    /// Something about the devices may have changed.
    Review,
    Fence(Arc<ServedLanes>),
    /// Take these lanes' rights away, or give them back.
    SetSuspended(Arc<ServedLanes>, bool),
    /// No `shm` client is left, and none will come.
    Serve,
    Stop,
}

pub enum Status {
    /// This host has had no device since the node started.
    Absent(String),
    Down(String),
    Ready,
    Serving(Arc<ServedPort>),
}

/// What the keeper shares with the event loop. No lock here is held over a call to the card.
pub struct Shared {
    pub status: Mutex<Status>,
    pub has_news: AtomicBool,
    pub clients: Mutex<HashMap<ClientId, Arc<ServedLanes>>>,
    pub atomics: Arc<Atomics>,
    pub wake: Arc<dyn Fn() + Send + Sync>,
}

impl Shared {
    fn publish(&self, status: Status) {
        let mut current = lock(&self.status);
        let is_news = match (&*current, &status) {
            (Status::Absent(_), Status::Absent(_)) | (Status::Ready, Status::Ready) => false,
            (Status::Down(old), Status::Down(new)) => old != new,
            _ => true,
        };
        // The earlier status may hold the last reference to a card, so it outlives the lock.
        let _earlier = std::mem::replace(&mut *current, status);
        drop(current);
        if is_news {
            self.has_news.store(true, SeqCst);
            (self.wake)();
        }
    }

    fn all_lanes(&self) -> Vec<Arc<ServedLanes>> {
        lock(&self.clients).values().cloned().collect()
    }
}

/// A port that has been proven.
struct Term {
    port: Arc<ServedPort>,
    loopback: Arc<Loopback>,
    /// Keeps the CPU from taking the atomics over before the loopback's lanes are destroyed.
    permit: Option<LanePermit>,
    is_serving: bool,
}

pub struct Keeper {
    shared: Arc<Shared>,
    devices: Arc<Devices>,
    settings: RdmaSettings,
    region: Arc<Region>,
    has_readers: bool,
    alarm: Alarm,
    card: Option<Arc<Card>>,
    term: Option<Term>,
    terms: u64,
    pub may_serve: bool,
    /// What was last logged of a card that cannot serve.
    trouble: Option<String>,
    /// When to try again, and the pause before that.
    retry: Option<(Instant, Duration)>,
}

impl Keeper {
    pub fn new(
        shared: Arc<Shared>,
        orders: &Sender<Order>,
        region: Arc<Region>,
        settings: RdmaSettings,
        has_readers: bool,
    ) -> Result<Self, Error> {
        let (devices, sender) = (Devices::of_process()?, orders.clone());
        devices.listen(Box::new(move || sender.send(Order::Review).is_ok()));
        let (atomics, sender) = (shared.atomics.clone(), orders.clone());
        let alarm = Arc::new(move |fault| {
            if fault == Fault::Unstoppable {
                atomics.give_up();
            }
            atomics.recall_from_card();
            _ = sender.send(Order::Review);
        });
        Ok(Self {
            shared,
            devices,
            settings,
            region,
            has_readers,
            alarm,
            card: None,
            term: None,
            terms: 0,
            may_serve: true,
            trouble: None,
            retry: None,
        })
    }

    pub fn run(mut self, orders: &Receiver<Order>, mut meter: CpuMeter) {
        let mut sweep_at = Instant::now();
        loop {
            let wake_at = self.retry.map_or(sweep_at, |it| it.0.min(sweep_at));
            let first = orders.recv_timeout(wake_at.saturating_duration_since(Instant::now()));
            let mut is_due = self.retry.is_some_and(|it| it.0 <= Instant::now());
            for order in first.into_iter().chain(orders.try_iter()) {
                match order {
                    Order::Review => (is_due, self.retry) = (true, None),
                    Order::Serve => (is_due, self.may_serve) = (true, true),
                    Order::Fence(lanes) => {
                        lanes.close_all();
                        (self.shared.wake)();
                    }
                    Order::SetSuspended(lanes, is_suspended) => {
                        lanes.set_suspended(is_suspended);
                        (self.shared.wake)();
                    }
                    Order::Stop => return self.withdraw("the node is stopping".into()),
                }
            }
            if is_due {
                // It has logged and published the error.
                _ = self.review();
            }
            if sweep_at <= Instant::now() {
                self.shared.all_lanes().iter().for_each(|it| it.close_unwanted());
                sweep_at = Instant::now() + SWEEP_PAUSE;
            }
            meter.report();
        }
    }

    /// Brings the node in line with its devices. Fails if no card is then ready.
    pub fn review(&mut self) -> Result<(), Error> {
        let result = self.follow_ports();
        let pause = self.retry.take().map_or(FIRST_RETRY, |it| LAST_RETRY.min(2 * it.1));
        let Err(error) = &result else {
            self.trouble = None;
            return result;
        };
        self.withdraw(error.to_string());
        self.card.take_if(|it| !it.is_usable());
        let is_absent = error.is_absence() && self.terms == 0;
        if !error.is_absence() || Devices::kernel_has_any() {
            self.retry = Some((Instant::now() + pause, pause));
        }
        let why = error.to_string();
        // Whoever has a card would not want the node to do without it quietly.
        if self.trouble.replace(why.clone()).as_ref() != Some(&why) && !is_absent {
            tracing::warn!("this host has RDMA, but it cannot be used: {why}");
        }
        self.shared.publish(if is_absent { Status::Absent(why) } else { Status::Down(why) });
        result
    }

    fn follow_ports(&mut self) -> Result<(), Error> {
        if self.shared.atomics.is_stuck() {
            return Err(Error::Unstoppable);
        }
        let ports = ports::find(&self.devices, &self.settings)?;
        match self.term.as_ref().map(|term| self.check(term, &ports)) {
            Some(Ok(port)) => self.update(port),
            Some(Err(why)) => {
                tracing::warn!("starting rdma afresh, because {why}");
                self.withdraw(why.into());
            }
            None => {}
        }
        if self.term.is_none() {
            self.term = Some(self.prove(ports)?);
        }
        match &self.term {
            Some(term) if term.is_serving => Ok(()),
            _ if self.may_serve => self.serve(),
            _ => {
                self.shared.publish(Status::Ready);
                Ok(())
            }
        }
    }

    /// The term's port as it is now, or why the term is over.
    fn check(&self, term: &Term, ports: &[OpenPort]) -> Result<OpenPort, &'static str> {
        let ServedPort { card, port: before, class, .. } = &*term.port;
        if !card.is_usable() || term.permit.is_some() && !self.shared.atomics.is_on_card() {
            return Err("its card has failed");
        }
        let port = choice::node_port(ports.iter().filter(|it| it.is(before)).cloned());
        let port = port.ok_or("its port is down")?;
        let path = term.loopback.path;
        if !port.gids.contains(&path.from) {
            Err("its port's address has changed")
        } else if port.partition_index(class.partition).ok() != Some(path.partition_index) {
            Err("its port's partitions have changed")
        } else if !port.is_configured() && ports.iter().any(OpenPort::is_configured) {
            Err("its port has no routable address, and another has")
        } else {
            Ok(port)
        }
    }

    /// Goes on with the same term, at the addresses that the port has now.
    fn update(&mut self, port: OpenPort) {
        let Some(term) = &mut self.term else { return };
        if (&port.gids, port.limits) != (&term.port.port.gids, term.port.port.limits) {
            term.port = ServedPort::new(term.port.card.clone(), port, &self.settings, self.terms);
            if term.is_serving {
                self.shared.publish(Status::Serving(term.port.clone()));
                self.shared
                    .all_lanes()
                    .iter()
                    .for_each(|it| it.close_all_but(&term.port.port.gids));
            }
        }
    }

    /// Chooses a port, registers the region with its card unless that is done, and tries it.
    fn prove(&mut self, mut ports: Vec<OpenPort>) -> Result<Term, Error> {
        self.card.take_if(|it| !it.is_usable());
        // Among equals the first wins, and the card that has the region should.
        let has_region = |port: &OpenPort| {
            self.card.as_ref().is_some_and(|it| Arc::ptr_eq(&it.device, &port.device))
        };
        ports.sort_by_key(|port| !has_region(port));
        let port = choice::node_port(ports).ok_or(Error::NoDevice)?;
        if !has_region(&port) {
            self.card = None;
        }
        let has_atomics = port.has_atomics && !self.settings.swaps_on_cpu;
        match self.prove_port(port.clone(), has_atomics) {
            // Some iWARP cards report atomics, and cannot connect to themselves.
            Err(error) if has_atomics && port.device.context().is_iwarp() => {
                tracing::warn!("the atomics of {} cannot be used: {error}", port.name);
                self.card = None;
                self.prove_port(port, false)
            }
            result => result,
        }
    }

    fn prove_port(&mut self, port: OpenPort, has_atomics: bool) -> Result<Term, Error> {
        if self.region.flushes() && !has_atomics {
            return Err(Error::CannotFlush);
        }
        let card = match self.card.take() {
            Some(card) => card,
            None => {
                let terms = Terms::new(&self.region, has_atomics, self.has_readers);
                Card::new(port.device.clone(), self.region.clone(), terms, self.alarm.clone())?
            }
        };
        self.card = Some(card.clone());
        self.terms += 1;
        let port = ServedPort::new(card, port, &self.settings, self.terms);
        let loopback = Arc::new(Loopback::new(&port)?);
        Ok(Term { port, loopback, permit: None, is_serving: false })
    }

    fn serve(&mut self) -> Result<(), Error> {
        let Some(term) = &mut self.term else { return Ok(()) };
        let ServedPort { card, port, .. } = &*term.port;
        if card.has_atomics {
            let permit = self.shared.atomics.give_to_card(term.loopback.clone());
            term.permit = Some(permit.ok_or(Error::Recalled)?);
        }
        term.is_serving = true;
        self.shared.publish(Status::Serving(term.port.clone()));
        let agent = if card.has_atomics { "the card" } else { "this CPU" };
        let (name, address) = (&port.name, port.gids[0].address);
        tracing::info!("serving rdma on {name}, at {address}; {agent} does the atomics");
        Ok(())
    }

    /// Ends the term. When this returns, no queue pair is left, and the CPU does the atomics.
    fn withdraw(&mut self, why: String) {
        let Some(Term { loopback, permit, .. }) = self.term.take() else { return };
        // Clients are told first, so that idle lanes move to `tcp` and leave no write in doubt.
        self.shared.publish(Status::Down(why));
        self.shared.atomics.recall_from_card();
        self.shared.all_lanes().iter().for_each(|it| it.close_all());
        self.shared.atomics.await_card_idle();
        drop((loopback, permit));
        self.shared.atomics.await_cpu();
    }
}
