//! All that the parts of one run share, the dice that decide its delays, and one node in it.

use std::{
    cell::{Cell, RefCell, RefMut},
    fmt::{Arguments, Display},
    ops::Deref,
    rc::Rc,
    sync::Arc,
};

use fabric::Region;
use fastrand::Rng;
use layouts::{Format, Geometry, Shape};

use crate::{
    card::Card,
    executor::{Executor, MICROSECOND, NEVER, Signal, Time},
    history::History,
    host::Host,
    plan::{Odds, Plan, pick, spread},
    power::Durable,
    run::Run,
};

/// Far more than any run needs that makes progress.
const STEP_LIMIT: u64 = 2_000_000;
/// The timeout once faults have stopped. A call that reaches it fails the run.
const CALM_TIMEOUT: Time = 1_000_000 * MICROSECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Setup,
    /// The only phase in which faults begin.
    Storm,
    Calm,
    /// Every client must show that it can still work.
    Proof,
    Over,
}

/// A run as it looks from one node.
pub struct World {
    pub stage: Rc<Stage>,
    pub geometry: Geometry,
    pub region: Arc<Region>,
    pub durable: Durable,
    pub host: Host,
    pub card: Rc<Card>,
    /// Until then, nothing reaches the node or leaves it.
    pub cut_until: Cell<Time>,
    /// How far its clock is behind.
    pub skew: Time,
    /// The latest map under which a verb has reached its region.
    latest_map: Cell<u64>,
}

pub struct Stage {
    pub plan: Plan,
    pub executor: Executor,
    /// When a key may first have been evicted.
    pub first_eviction: Cell<Time>,
    pub history: RefCell<History>,
    /// How many clients have done what the phase asks of them.
    pub finished: Cell<usize>,
    /// When the last delay that was injected ends.
    pub faults_end: Cell<Time>,
    /// The most that any client's idea of the node's time began behind.
    pub lag: Cell<Time>,
    /// For the phase, the count of finished clients, and the end of a process.
    pub changed: Signal,
    pub failure: RefCell<Option<String>>,
    phase: Cell<Phase>,
    rng: RefCell<Rng>,
    format: Option<Format>,
    traces: bool,
}

impl Deref for World {
    type Target = Stage;

    fn deref(&self) -> &Stage {
        &self.stage
    }
}

impl World {
    pub fn new(stage: &Rc<Stage>, shape: Shape, skew: Time) -> Rc<Self> {
        let geometry = Geometry::new(shape).expect("a plan's shape is possible");
        let region = Region::private(shape.region_bytes).expect("a small region can be had");
        let region = region.flushing(stage.plan.flushes);
        for (address, bytes) in layouts::region::format(&geometry) {
            region.write(address, &bytes).expect("the format fits the region");
        }
        Rc::new(Self {
            stage: stage.clone(),
            geometry,
            durable: Durable::new(&region),
            region: Arc::new(region),
            host: Host::new(geometry, stage.executor.new_process()),
            card: Rc::default(),
            cut_until: Cell::new(0),
            skew,
            latest_map: Cell::new(0),
        })
    }

    /// Checks R3 itself, since few of its breaches show in a history.
    pub fn note_verb_under(&self, map: u64) {
        let latest = self.latest_map.replace(map);
        if map < latest {
            self.fail(format_args!("R3: a verb under map {map} ran after one under map {latest}"));
        }
    }

    /// Like [`Stage::delay`], for something that must reach the node or come from it.
    pub fn travel(&self, usual: Time, stall: Odds) -> Time {
        self.delay(usual, stall) + self.cut_until.get().saturating_sub(self.now())
    }
}

impl Stage {
    pub fn new(Run { seed, is_cluster, format, traces, .. }: Run) -> Self {
        let mut rng = Rng::with_seed(seed);
        let plan = if is_cluster { Plan::for_cluster(&mut rng) } else { Plan::new(&mut rng) };
        Self {
            executor: Executor::new(STEP_LIMIT),
            first_eviction: Cell::new(NEVER),
            history: RefCell::new(History::new(&plan, &mut rng)),
            finished: Cell::new(0),
            faults_end: Cell::new(0),
            lag: Cell::new(0),
            changed: Signal::default(),
            failure: RefCell::new(None),
            phase: Cell::new(Phase::Setup),
            rng: RefCell::new(rng),
            format,
            traces,
            plan,
        }
    }

    /// The format of a new region.
    pub fn pick_format(&self) -> Format {
        let picked = pick(&mut self.rng(), &[Format::V1, Format::V2]);
        self.format.unwrap_or(picked)
    }

    pub fn now(&self) -> Time {
        self.executor.now()
    }

    pub fn rng(&self) -> RefMut<'_, Rng> {
        self.rng.borrow_mut()
    }

    pub fn phase(&self) -> Phase {
        self.phase.get()
    }

    pub fn enter(&self, phase: Phase) {
        self.trace(format_args!("{phase:?} begins"));
        self.phase.set(phase);
        self.executor.notify(&self.changed);
    }

    /// Waits for something that [`Self::changed`] announces.
    pub async fn until(&self, is_ready: impl FnMut() -> bool) {
        self.executor.wait_for(&self.changed, NEVER, is_ready).await;
    }

    /// Notes that keys may vanish from now on.
    pub fn note_eviction(&self) {
        self.first_eviction.set(self.first_eviction.get().min(self.now()));
    }

    /// When a wait that starts now times out, if it has `limit` while faults strike.
    pub fn due(&self, limit: Time) -> Time {
        self.now() + if self.phase() == Phase::Storm { limit } else { CALM_TIMEOUT }
    }

    /// Whether to inject a fault.
    pub fn strikes(&self, odds: Odds) -> bool {
        self.phase() == Phase::Storm && odds.hit(&mut self.rng())
    }

    /// The length of an injected delay that starts now.
    pub fn outage(&self, shortest: Time, longest: Time) -> Time {
        let time = spread(&mut self.rng(), shortest, longest);
        self.faults_end.set(self.faults_end.get().max(self.now() + time));
        time
    }

    /// Up to `usual`, or by these odds a stall.
    pub fn delay(&self, usual: Time, stall: Odds) -> Time {
        let (shortest, longest) = self.plan.faults.stalls;
        match self.strikes(stall) {
            true => self.outage(shortest, longest),
            false => self.rng().u64(1..=usual),
        }
    }

    /// Ends the run as a failure. The first reason is the one kept.
    pub fn fail(&self, why: impl Display) {
        self.failure.borrow_mut().get_or_insert_with(|| why.to_string());
        self.executor.halt();
    }

    pub fn trace(&self, event: Arguments<'_>) {
        if self.traces {
            println!("{:>7}.{:03} {event}", self.now() / MICROSECOND, self.now() % MICROSECOND);
        }
    }
}
