//! One session at the client: its control thread and its cleaner, as in `kv_client`'s runtime.

use std::{
    cell::Cell,
    rc::{Rc, Weak},
    sync::Arc,
};

use fabric::{
    Deadline,
    hooks::{Mistake, planted, reached},
};
use kv_client::simulation::{self, Session, Worker};
use layouts::control::ToClient;

use crate::{
    client::Client,
    executor::{MICROSECOND, NEVER, Process, Signal, Time},
    lane::{Due, LaneWorker, REAL_LIMIT, SimulatedLane},
    link::{Downward, Link, Upward},
    plan::ClientPlan,
    restart,
    world::World,
};

/// How soon the control thread first looks whether a section that holds an answer back has ended.
const FIRST_LOOK: Time = 4 * MICROSECOND;

pub struct Connection {
    pub world: Rc<World>,
    pub link: Rc<Link>,
    pub client: Weak<Client>,
    pub session: Arc<Session>,
    /// Notified only where the real runtime notifies, so that a lost wake-up shows.
    pub changed: Signal,
    pub plan: ClientPlan,
    process: Process,
    has_cleaner: Cell<bool>,
    is_shut: Cell<bool>,
}

impl Connection {
    /// Starts a session and its control thread, unless `due` comes first.
    pub async fn open(
        client: &Rc<Client>,
        earlier: Option<Rc<Link>>,
        due: Time,
    ) -> Option<Rc<Self>> {
        let world = &client.world;
        let map = client.map.get();
        let link = world.host.connect(&client.plan, map, world);
        link.predecessor.replace(earlier.filter(|_| !planted(Mistake::SucceedBeforeFence)));
        let admission = loop {
            match link.down.receive(world.now()) {
                Some(Downward::Welcome(admission)) => break admission,
                None if world.now() < due => {
                    world.executor.wait(&link.arrived, due.min(link.down.next_arrival())).await;
                }
                _ => {
                    link.send_up(Upward::Closed, world);
                    return None;
                }
            }
        };
        let secret = [0; 2].map(|_| world.rng().u64(..));
        let ticks = Box::new(world.executor.clock(secret[0] >> 8));
        world.lag.set(world.lag.get().max(world.now() - admission.now.0 * MICROSECOND));
        let session = Session::new(&admission, map, client.plan.cache_bytes, ticks, Some(secret));
        let this = Rc::new(Self {
            world: world.clone(),
            link,
            client: Rc::downgrade(client),
            session: Arc::new(session.expect("the node's shape is possible")),
            changed: Signal::default(),
            process: client.process,
            plan: client.plan,
            has_cleaner: Cell::new(false),
            is_shut: Cell::new(false),
        });
        world.executor.spawn(client.process, this.clone().converse(client.clone()));
        Some(this)
    }

    pub async fn open_worker(self: &Rc<Self>, due: Due) -> Option<LaneWorker> {
        let world = &self.world;
        self.pause(world.delay(10 * MICROSECOND, world.plan.faults.stall_message)).await;
        if self.link.is_void.get() {
            return None;
        }
        let hazards = match self.plan.is_mapped {
            true => Some(world.host.lend_hazard_pointers(&self.link, world)?),
            false => None,
        };
        let lane = SimulatedLane::new(self.clone(), hazards, due);
        Some(Worker::new(self.session.clone(), lane, Deadline::after(REAL_LIMIT)))
    }

    /// Lets time pass for one of its threads. This is where processes die and stop.
    pub async fn pause(&self, time: Time) {
        let (world, number) = (&self.world, self.link.number());
        let (executor, faults) = (&world.executor, &world.plan.faults);
        if world.strikes(faults.crash) {
            reached("a client crashed");
            world.trace(format_args!("{number}: crashes"));
            executor.kill(self.process);
            executor.notify(&world.changed);
        }
        for (odds, process) in
            [(faults.stop, self.process), (faults.node_stop, world.host.process.get())]
        {
            if world.strikes(odds) {
                let until = world.now() + world.outage(4 * MICROSECOND, 4 * world.plan.lease);
                world.trace(format_args!("{number}: {process:?} stops until {until}"));
                executor.stop(process, until);
            }
        }
        if world.strikes(faults.node_crash) && !world.host.is_gone.get() {
            restart::crash(world);
        }
        if world.strikes(faults.reset) {
            self.link.is_reset.set(true);
            executor.notify(&world.host.arrived);
        }
        executor.sleep(time).await;
    }

    pub fn send_messages(&self) {
        if self.world.executor.is_dead(self.process) {
            return;
        }
        let mut messages = self.session.outgoing();
        messages.retain(|it| self.link.version().has(it));
        if !messages.is_empty() {
            self.link.send_up(Upward::Messages(messages), &self.world);
        }
        if self.session.has_ended() && !self.is_shut.replace(true) {
            if !self.link.loses_close.get() {
                self.link.send_up(Upward::Closed, &self.world);
            }
            self.world.executor.notify(&self.link.arrived);
        }
    }

    /// Lets the cleaner finish its victim, and leaves in good order.
    pub async fn close(&self, due: Time) {
        let (executor, session) = (&self.world.executor, &self.session);
        session.begin_closing();
        executor.notify(&self.changed);
        let is_idle = || !self.has_cleaner.get() || session.has_ended();
        if executor.wait_for(&self.changed, due, is_idle).await {
            session.say_goodbye();
            self.send_messages();
            executor.wait_for(&self.changed, due, || session.has_ended()).await;
        }
        self.abort("the client was closed");
    }

    pub fn abort(&self, reason: &str) {
        self.session.end(reason);
        self.send_messages();
        self.world.executor.notify(&self.changed);
    }

    async fn converse(self: Rc<Self>, client: Rc<Client>) {
        let (world, session, mut look) = (&self.world, &self.session, None::<Time>);
        'session: while !self.is_shut.get() {
            let due = look.map_or(NEVER, |look| world.now() + look);
            world.executor.wait(&self.link.arrived, due.min(self.link.down.next_arrival())).await;
            let mut tends = look.is_some();
            while let Some(frame) = self.link.down.receive(world.now()) {
                let Downward::Messages(messages) = frame else { break 'session };
                tends |= messages.iter().any(|it| {
                    matches!(
                        it,
                        ToClient::Ping(_)
                            | ToClient::Recall
                            | ToClient::Outdated
                            | ToClient::Suspended
                    )
                });
                self.receive(messages);
            }
            if tends {
                client.tend_idle_lanes(session).await;
            }
            if tends || session.owes_answer() || session.has_ended() {
                self.send_messages();
            }
            let longer = look.map_or(FIRST_LOOK, |it| (world.plan.lease / 32).min(it * 2));
            look = session.owes_answer().then_some(longer);
        }
        self.abort("the node closed the session");
        client.drop_ended_lanes();
    }

    fn receive(self: &Rc<Self>, mut messages: Vec<ToClient>) {
        // A client of release 0.1 goes on posting under an outdated map, which today's session would not.
        messages.retain(|it| !self.plan.is_old || *it != ToClient::Outdated);
        let is_quiet = |it: &ToClient| matches!(it, ToClient::Ping(_) | ToClient::Retired { .. });
        if !messages.iter().all(is_quiet) {
            self.world.executor.notify(&self.changed);
        }
        let had_ended = self.session.has_ended();
        messages.into_iter().for_each(|message| self.session.receive(message));
        if let Some(why) = self.session.end_reason().filter(|_| !had_ended) {
            self.world.fail(why);
        }
        if self.session.has_job() && !self.has_cleaner.replace(true) {
            self.world.executor.spawn(self.process, self.clone().clean());
        }
    }

    async fn clean(self: Rc<Self>) {
        if let Some(mut worker) = self.open_worker(None).await {
            simulation::serve_jobs(&mut worker).await;
        }
        self.has_cleaner.set(false);
        self.session.decline_job();
        self.send_messages();
        self.world.executor.notify(&self.changed);
    }
}

impl Drop for Connection {
    /// The kernel closes a dead process's socket, unless the whole machine has gone.
    fn drop(&mut self) {
        if !self.is_shut.get() && self.world.rng().u32(..4) != 0 {
            self.link.send_up(Upward::Closed, &self.world);
        }
    }
}
