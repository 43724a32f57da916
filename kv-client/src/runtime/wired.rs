//! A real lane, with its session's connection.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use fabric::{AnyLane, Batch, Deadline, Direct, Lane, LaneError, Marks, Transport};
use layouts::Address;

use super::{block_on, connection::Connection, meters::Counts};
use crate::{
    Error,
    protocol::{Conduit, Worker},
};

/// How long a lane that could not change its transport waits to try again.
const CHANGE_PAUSE: Duration = Duration::from_secs(5);

pub type LaneWorker = Worker<Wired>;

#[derive(Debug)]
pub struct Wired {
    lane: AnyLane,
    pub transport: Transport,
    /// When it last failed to follow its session to another transport.
    missed_change: Option<Instant>,
    as_card: bool,
    connection: Arc<Connection>,
    pub counts: Arc<Counts>,
    /// In a call that is being timed, how long it has waited for verbs.
    pub on_wire: Option<Duration>,
}

impl Wired {
    pub fn new((lane, transport): (AnyLane, Transport), connection: Arc<Connection>) -> Self {
        let (as_card, counts) = (connection.as_card, connection.meters.enrol());
        Self { lane, transport, missed_change: None, as_card, connection, counts, on_wire: None }
    }

    pub fn register(&self, bytes: &[u8]) -> Result<(), Error> {
        self.lane.register(bytes).map_err(Error::not_applied)
    }

    #[inline(always)]
    fn watch<T>(
        &mut self,
        work: impl FnOnce(&mut AnyLane) -> T,
        is_failure: impl FnOnce(&T) -> bool,
    ) -> T {
        let began = self.on_wire.map(|_| Instant::now());
        let result = work(&mut self.lane);
        if let (Some(sum), Some(began)) = (&mut self.on_wire, began) {
            *sum += began.elapsed();
        }
        if is_failure(&result) && self.lane.has_lost_path() {
            self.connection.has_lost_path.store(true, Relaxed);
        }
        result
    }

    /// If the new way fails already, the old one still works.
    #[cold]
    fn change_over(&mut self, deadline: &mut Deadline) {
        if self.missed_change.is_some_and(|it| it.elapsed() < CHANGE_PAUSE) {
            return;
        }
        let mut share = Deadline::after(deadline.remaining().unwrap_or_default() / 2);
        match self.connection.open_lane(&mut share) {
            Ok(new) => (self.lane, self.transport) = new,
            Err(error) => {
                tracing::debug!("a lane stays on {} for now: {error}", self.transport);
                self.missed_change = Some(Instant::now());
            }
        }
    }
}

impl Lane for Wired {
    #[inline(always)]
    fn mapping(&self) -> Option<&Marks> {
        self.lane.mapping().filter(|_| !self.as_card)
    }

    #[inline(always)]
    fn run(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> impl Future<Output = Result<(), LaneError>> {
        std::future::ready(self.watch(|lane| block_on(lane.run(batch, deadline)), Result::is_err))
    }

    fn run_direct(
        &mut self,
        address: Address,
        direct: Direct<'_, '_>,
        meanwhile: &mut dyn FnMut(),
        deadline: &mut Deadline,
    ) -> Option<Result<(), LaneError>> {
        self.watch(
            |lane| lane.run_direct(address, direct, meanwhile, deadline),
            |it| matches!(it, Some(Err(_))),
        )
    }

    async fn settle(&mut self, deadline: &mut Deadline) -> Result<(), LaneError> {
        self.watch(|lane| block_on(lane.settle(deadline)), Result::is_err)
    }
}

impl Conduit for Wired {
    fn flush(&self) {
        self.connection.flush();
    }

    #[inline(always)]
    fn renew(&mut self, deadline: &mut Deadline) {
        if self.transport as u8 != self.connection.route.load(Relaxed) {
            self.change_over(deadline);
        }
    }

    async fn wait_until(
        &mut self,
        mut is_ready: impl FnMut() -> bool,
        deadline: &mut Deadline,
    ) -> bool {
        self.connection.wait(|_| is_ready(), deadline)
    }
}
