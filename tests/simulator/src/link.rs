//! A session's control connection, and what the node's fence acts on.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
};

use layouts::{
    ClientId,
    control::{Access, Admission, ToClient, ToNode, WireVersion},
};

use crate::{
    executor::{MICROSECOND, NEVER, Signal, Time},
    host::Loan,
    world::World,
};

#[derive(Debug)]
pub enum Upward {
    /// With the number of the client's map, if it has one.
    Open(Access, Option<u64>),
    Messages(Vec<ToNode>),
    Closed,
}

#[derive(Debug)]
pub enum Downward {
    Welcome(Admission),
    Messages(Vec<ToClient>),
    Closed,
}

/// One direction of a connection. Frames may be late, but keep their order.
pub struct Pipe<T>(RefCell<VecDeque<(Time, T)>>);

impl<T> Default for Pipe<T> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<T> Pipe<T> {
    fn send(&self, frame: T, reader: &Signal, world: &World) {
        let delay = world.travel(10 * MICROSECOND, world.plan.faults.stall_message);
        self.0.borrow_mut().push_back((world.now() + delay, frame));
        world.executor.notify_at(reader, self.next_arrival());
    }

    pub fn next_arrival(&self) -> Time {
        self.0.borrow().front().map_or(NEVER, |(at, _)| *at)
    }

    pub fn receive(&self, now: Time) -> Option<T> {
        (self.next_arrival() <= now).then(|| self.0.borrow_mut().pop_front())?.map(|(_, it)| it)
    }
}

#[derive(Default)]
pub struct Link {
    pub client: Cell<Option<ClientId>>,
    /// Whether either end is of release 0.1.
    pub is_old: bool,
    /// The client's last session, which the node fences before it admits this one.
    pub predecessor: RefCell<Option<Rc<Link>>>,
    pub up: Pipe<Upward>,
    pub down: Pipe<Downward>,
    /// Wakes the client's reader.
    pub arrived: Signal,
    /// The node takes the connection as ended, whatever is on its way.
    pub is_reset: Cell<bool>,
    /// What broke a queue pair has cut this connection too, so the node does not see the client close it.
    pub loses_close: Cell<bool>,
    /// The node has closed the connection, and opens no more lanes.
    pub is_void: Cell<bool>,
    /// Its queue pairs are destroyed.
    pub is_fenced: Cell<bool>,
    /// Its verbs are refused.
    pub is_suspended: Cell<bool>,
    /// The node has taken it as fenced, or has died.
    pub is_over: Cell<bool>,
    /// The hazard pointers of its `shm` lanes.
    pub hazards: RefCell<Vec<Loan>>,
}

impl Link {
    pub fn number(&self) -> u64 {
        self.client.get().map_or(0, |client| client.0)
    }

    pub fn version(&self) -> WireVersion {
        if self.is_old { WireVersion::V1 } else { WireVersion::NEWEST }
    }

    /// When the node next has something to read. The end of a predecessor wakes the node by itself.
    pub fn next_input(&self, now: Time) -> Time {
        let (arrival, predecessor) = (self.up.next_arrival(), self.predecessor.borrow());
        let is_held = predecessor.as_ref().is_some_and(|it| it.is_void.get() && !it.is_over.get());
        if arrival <= now && is_held { NEVER } else { arrival }
    }

    pub fn send_up(&self, frame: Upward, world: &World) {
        self.up.send(frame, &world.host.arrived, world);
    }

    pub fn send_down(&self, frame: Downward, world: &World) {
        self.down.send(frame, &self.arrived, world);
    }
}
