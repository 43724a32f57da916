//! The node's runtime: it feeds the shipped node, and carries out its fences, late.

mod ledger;

use std::{
    cell::{Cell, RefCell, RefMut},
    collections::BTreeSet,
    rc::{Rc, Weak},
    time::Duration,
};

use fabric::{
    FenceEvent, HazardPointers,
    hooks::{Mistake, planted, reached},
};
use kv_server::node::{Action, Node};
use layouts::{
    ClientId, Geometry, Moment, SegmentId,
    control::{Job, NodeStats, ToClient},
};

use self::ledger::Ledger;
use crate::{
    executor::{MICROSECOND, Process, Signal, Time},
    link::{Downward, Link, Upward},
    plan::ClientPlan,
    restart,
    world::World,
};

/// A lane's hazard pointers, and a claim that lasts as long as the lane.
pub type Loan = (HazardPointers, Weak<()>);

pub struct Host {
    pub process: Cell<Process>,
    /// The processes of `shm` clients, which share the node's power supply.
    pub neighbours: RefCell<Vec<Process>>,
    /// Wakes the node.
    pub arrived: Signal,
    /// Whether no node will start on it again.
    pub is_gone: Cell<bool>,
    /// Whether the node speaks only wire 1.
    pub is_old: Cell<bool>,
    /// Notified when a node has started.
    pub started: Signal,
    /// The process of the node that last did.
    pub running: Cell<Option<Process>>,
    node: RefCell<Option<Node>>,
    links: RefCell<Vec<Rc<Link>>>,
    /// Also those whose fences are under way.
    all_links: RefCell<Vec<Weak<Link>>>,
    /// The segments that cleaners have been given, and that are not yet retired.
    victims: RefCell<BTreeSet<SegmentId>>,
    ledger: RefCell<Ledger>,
    fence_events: RefCell<Vec<FenceEvent>>,
    /// For each set of hazard pointers in the region, the claim of its latest holder.
    claims: RefCell<Vec<Weak<()>>>,
}

impl Host {
    pub fn new(geometry: Geometry, process: Process) -> Self {
        Self {
            process: process.into(),
            neighbours: RefCell::default(),
            arrived: Signal::default(),
            is_gone: Cell::new(false),
            is_old: Cell::new(false),
            started: Signal::default(),
            running: Cell::new(None),
            node: RefCell::default(),
            all_links: RefCell::default(),
            links: RefCell::default(),
            victims: RefCell::default(),
            ledger: RefCell::default(),
            fence_events: RefCell::default(),
            claims: RefCell::new((0..geometry.shape().lanes).map(|_| Weak::new()).collect()),
        }
    }

    pub fn stats(&self) -> NodeStats {
        self.node().stats()
    }

    pub fn node(&self) -> RefMut<'_, Node> {
        RefMut::map(self.node.borrow_mut(), |it| it.as_mut().expect("a node has started"))
    }

    pub fn install(&self, node: Node) {
        self.node.replace(Some(node));
    }

    /// Drops all that only the node's process knew. Returns its connections.
    pub fn forget_links(&self) -> Vec<Rc<Link>> {
        _ = (self.victims.take(), self.ledger.take(), self.fence_events.take());
        let links = self.all_links.take().iter().filter_map(Weak::upgrade).collect();
        self.links.take();
        links
    }

    pub fn all_hazard_pointers(&self, world: &World) -> Vec<Loan> {
        let hazards =
            (0..).map_while(|lane| HazardPointers::new(world.region.clone(), world.geometry, lane));
        hazards.zip(self.claims.borrow().iter().cloned()).collect()
    }

    /// Stores the node's segment table. Says whether it lived through that.
    fn commit(&self, world: &World) -> bool {
        let mut is_alive = true;
        self.node().commit(&mut |address, bytes| {
            if is_alive && world.strikes(world.plan.faults.node_crash) {
                reached("the node died while it kept its books");
                is_alive = false;
                let words = world.rng().usize(..=bytes.len() / 8);
                world
                    .region
                    .write(address, &bytes[..8 * words])
                    .expect("the segment table is in the region");
            } else if is_alive {
                world.region.write(address, bytes).expect("the segment table is in the region");
                world.durable.flush(&world.region, address, bytes.len());
            }
        });
        is_alive
    }

    pub fn is_victim(&self, segment: SegmentId) -> bool {
        self.victims.borrow().contains(&segment)
    }

    /// Starts a control connection.
    pub fn connect(&self, plan: &ClientPlan, map: Option<u64>, world: &World) -> Rc<Link> {
        // Wire 1 cannot use format 2.
        let is_old = (plan.is_old || self.is_old.get()) && !world.geometry.has_blocks();
        let link = Rc::new(Link { is_old, ..Link::default() });
        self.links.borrow_mut().push(link.clone());
        self.all_links.borrow_mut().push(Rc::downgrade(&link));
        link.send_up(Upward::Open(plan.access, map), world);
        link
    }

    /// Hazard pointers for an `shm` lane, which are its own for as long as it keeps the claim.
    pub fn lend_hazard_pointers(
        &self,
        link: &Link,
        world: &World,
    ) -> Option<(HazardPointers, Rc<()>)> {
        let (mut claims, claim) = (self.claims.borrow_mut(), Rc::new(()));
        let lane = claims.iter().position(|claim| claim.strong_count() == 0)?;
        let hazards = HazardPointers::new(world.region.clone(), world.geometry, lane as u32)?;
        hazards.reset();
        if link.is_suspended.get() {
            hazards.suspend();
        }
        claims[lane] = Rc::downgrade(&claim);
        link.hazards.borrow_mut().push((hazards.clone(), Rc::downgrade(&claim)));
        Some((hazards, claim))
    }

    fn take_input(&self, world: &World) {
        let mut node = self.node();
        node.set_time(Moment(world.now().saturating_sub(world.skew) / MICROSECOND));
        self.links.borrow_mut().retain(|link| {
            if link.up.next_arrival() <= world.now()
                && let Some(earlier) = link.predecessor.take().filter(|it| !it.is_over.get())
            {
                earlier.client.get().inspect(|&it| node.dismiss(it));
                link.predecessor.replace(Some(earlier));
                return true;
            }
            while let Some(frame) = link.up.receive(world.now()).filter(|_| !link.is_reset.get()) {
                match (frame, link.client.get()) {
                    (Upward::Open(access, Some(map)), _)
                        if node.check_map(map, access).is_err() =>
                    {
                        link.is_void.set(true);
                        link.send_down(Downward::Closed, world);
                    }
                    (Upward::Open(access, map), _) => {
                        let (client, admission) = node.admit(access, map);
                        node.introduce(client, None, link.version());
                        link.client.set(Some(client));
                        link.send_down(Downward::Welcome(admission), world);
                    }
                    (Upward::Messages(messages), Some(client)) => {
                        world.trace(format_args!("node: from {}: {messages:?}", client.0));
                        for message in messages {
                            self.ledger.borrow_mut().note_message(client, &message, world);
                            node.receive(client, message);
                        }
                    }
                    _ => link.is_reset.set(true),
                }
            }
            link.client.get().filter(|_| link.is_reset.get()).inspect(|&it| node.dismiss(it));
            !link.is_void.get()
        });
        for event in self.fence_events.take() {
            world.trace(format_args!("node: {event:?}"));
            node.fence_progressed(event, &world.region);
        }
    }

    fn act(&self, world: &Rc<World>) {
        let actions = self.node().take_actions();
        if actions.is_empty() {
            return;
        }
        let mut victims = self.victims.borrow_mut();
        for action in &actions {
            self.ledger.borrow_mut().note_action(action, world);
            match action {
                Action::Send(_, ToClient::Job(Job::Clean(extents, _))) => {
                    victims.extend(extents.iter().map(|extent| extent.segment));
                }
                Action::Send(_, ToClient::Retired { segments, .. }) => {
                    victims.retain(|victim| !segments.contains(victim));
                }
                _ => {}
            }
        }
        self.links.borrow_mut().retain(|link| {
            let Some(client) = link.client.get() else { return true };
            if actions.contains(&Action::Fence(client)) {
                world.trace(format_args!("node: fences {}", client.0));
                link.is_void.set(true);
                link.send_down(Downward::Closed, world);
                world
                    .executor
                    .spawn(self.process.get(), fence(world.clone(), link.clone(), client));
                return false;
            }
            for (action, suspends) in
                [(Action::Suspend(client), true), (Action::Resume(client), false)]
            {
                if actions.contains(&action) {
                    world.trace(format_args!("node: {action:?}"));
                    let work = set_suspended(world.clone(), link.clone(), client, suspends);
                    world.executor.spawn(self.process.get(), work);
                }
            }
            let own = |action: &Action| match action {
                Action::Send(to, message) if *to == client && link.version().has(message) => {
                    Some(message.clone())
                }
                _ => None,
            };
            let messages: Vec<_> = actions.iter().filter_map(own).collect();
            if !messages.is_empty() {
                world.trace(format_args!("node: to {}: {messages:?}", client.0));
                link.send_down(Downward::Messages(messages), world);
            }
            true
        });
    }

    fn report(&self, event: FenceEvent, world: &World) {
        self.fence_events.borrow_mut().push(event);
        world.executor.notify(&self.arrived);
    }
}

/// The node's event loop.
pub async fn serve(world: Rc<World>) {
    let (host, mut stepped) = (&world.host, world.now());
    loop {
        host.take_input(&world);
        let sleep = host.node().step(Duration::from_nanos(world.now() - stepped));
        stepped = world.now();
        if !host.commit(&world) {
            return restart::crash(&world);
        }
        host.act(&world);
        let arrival = host.links.borrow().iter().map(|link| link.next_input(stepped)).min();
        let due = stepped + sleep.as_nanos() as Time;
        world.executor.wait(&host.arrived, arrival.map_or(due, |it| it.min(due))).await;
    }
}

async fn fence(world: Rc<World>, link: Rc<Link>, client: ClientId) {
    let delay = || world.delay(5 * MICROSECOND, world.plan.faults.stall_fence);
    world.executor.sleep(delay()).await;
    link.is_fenced.set(!planted(Mistake::EmptyFence));
    world.card.fence(Some(client.0), &world);
    let (stalled, pinned) =
        revoke(if link.is_fenced.get() { link.hazards.take() } else { Vec::new() });
    world.executor.sleep(delay()).await;
    link.is_over.set(true);
    world.host.report(FenceEvent::Fenced { client, pinned }, &world);
    await_release(world, client, stalled).await;
}

async fn set_suspended(world: Rc<World>, link: Rc<Link>, client: ClientId, suspends: bool) {
    let delay = || world.delay(5 * MICROSECOND, world.plan.faults.stall_fence);
    world.executor.sleep(delay()).await;
    link.is_suspended.set(suspends && !planted(Mistake::EmptySuspension));
    let mut pinned = BTreeSet::new();
    for (hazards, _) in link.hazards.borrow().iter().filter(|it| it.1.strong_count() > 0) {
        if link.is_suspended.get() { pinned.extend(hazards.suspend()) } else { hazards.resume() }
    }
    world.card.fence(Some(client.0), &world);
    world.executor.sleep(delay()).await;
    let event = match suspends {
        true => FenceEvent::Suspended { client, pinned: pinned.into_iter().collect() },
        false => FenceEvent::Resumed { client },
    };
    if !link.is_void.get() {
        world.host.report(event, &world);
    }
}

/// Returns the lanes that are in the middle of a batch, and what they have published.
pub fn revoke(loans: Vec<Loan>) -> (Vec<Loan>, Vec<SegmentId>) {
    let (mut stalled, mut pinned) = (Vec::new(), Vec::new());
    for (hazards, claim) in loans.into_iter().filter(|it| it.1.strong_count() > 0) {
        let published = hazards.revoke();
        stalled.extend((!published.is_empty()).then_some((hazards, claim)));
        pinned.extend(published);
    }
    pinned.sort_unstable();
    pinned.dedup();
    (stalled, pinned)
}

pub async fn await_release(world: Rc<World>, client: ClientId, stalled: Vec<Loan>) {
    if !stalled.is_empty() {
        reached("a fence found a batch under way");
        while stalled.iter().any(|(hazards, claim)| claim.strong_count() > 0 && !hazards.is_clear())
        {
            world.executor.sleep(world.plan.lease / 32).await;
        }
        world.host.report(FenceEvent::Released { client }, &world);
    }
}
