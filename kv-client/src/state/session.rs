//! What the lanes of one session share, and the client's half of the control protocol.
//!
//! A retirement is acknowledged only once no cache will offer an address in its segments, and
//! every pinned section that began before it has ended.

use std::{
    mem::replace,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering, fence},
    },
};

use fabric::hooks::{Mistake, planted, reached};
use layouts::{
    Address, Epoch, Geometry, GeometryError, Run, SegmentId,
    control::{Access, Admission, Extent, Job, ToClient, ToNode},
    index::Slot,
    references::Tick,
};

use super::{
    allocator::Allocator,
    cache::{Caches, KeyId, SeenSlot},
    clock::{Clock, Ticks},
    directory::Directory,
    epoch::{EpochSlot, Epochs},
    map::MapGate,
    suspension::Suspension,
    sync::{lock, random},
    unsettled::UnsettledWrites,
};

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);

/// The part of a session that its control protocol changes.
#[derive(Debug)]
pub(crate) struct Control {
    /// Messages wait here until one of them is urgent, or the node asks something.
    pub outbox: Vec<ToNode>,
    pub allocator: Allocator,
    pub job: Option<Job>,
    /// Whether a lane has taken a job, and not ended it.
    pub is_on_job: bool,
    /// What the jobs that have ended cost at the transport.
    pub cleaning_cost: fabric::Cost,
    pub is_closing: bool,
    pub map: MapGate,
    suspension: Suspension,
    is_set_back: bool,
    has_said_goodbye: bool,
    acknowledged: Epoch,
    recalls_answered: u64,
    lanes: Vec<Weak<EpochSlot>>,
}

/// One admission of a client by a node. It ends for good when either side gives up on it.
#[derive(Debug)]
pub struct Session {
    pub(crate) geometry: Geometry,
    pub(crate) clock: Clock,
    pub(crate) lease_micros: u64,
    /// Whether the region is persistent memory, on which changes must be flushed (I7).
    pub(crate) flushes: bool,
    pub(crate) may_write: bool,
    /// Whether the node is one of a cluster, and this a session that works under its maps.
    pub(crate) is_replica: bool,
    /// No other session of this process has it.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    pub(crate) number: u64,
    /// Whether the node has a newer map of its cluster than the last that the session entered.
    pub(crate) is_outdated: AtomicBool,
    pub(crate) epochs: Epochs,
    /// The last that the node has told of. It is no tick until then.
    tick: AtomicU8,
    /// How often the node has recalled its segments.
    recalls: AtomicU64,
    /// How many messages have come from the node.
    messages: AtomicU64,
    /// How many suspensions have ended.
    resumptions: AtomicU64,
    /// Whether it has ended or is suspended, in one word for the path of every call. It changes
    /// only under the lock of `control`, except when the session ends.
    is_halted: AtomicBool,
    end_reason: OnceLock<Box<str>>,
    pub(crate) directory: Directory,
    pub(crate) caches: Option<Caches>,
    pub(crate) unsettled: UnsettledWrites,
    control: Mutex<Control>,
}

impl Session {
    /// Starts from what the node said, under the cluster's map that the client named. `secret` seeds
    /// the address cache, for a repeatable run.
    pub fn new(
        admission: &Admission,
        map: Option<u64>,
        cache_bytes: usize,
        ticks: Ticks,
        secret: Option<[u64; 2]>,
    ) -> Result<Self, GeometryError> {
        let geometry = Geometry::new(admission.shape)?;
        let generation = |index| admission.generations.get(index).copied().unwrap_or_default();
        let control = Control {
            outbox: Vec::new(),
            allocator: Allocator::new(&geometry),
            job: None,
            is_on_job: false,
            cleaning_cost: Default::default(),
            is_closing: false,
            suspension: Suspension::Running,
            is_set_back: false,
            map: MapGate::new(map),
            has_said_goodbye: false,
            acknowledged: admission.epoch,
            recalls_answered: 0,
            lanes: Vec::new(),
        };
        Ok(Self {
            geometry,
            clock: Clock::new(ticks, admission.now),
            lease_micros: admission.lease_micros,
            flushes: admission.flushes,
            may_write: admission.access == Access::Write,
            is_replica: admission.is_replica,
            number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed),
            is_outdated: AtomicBool::new(false),
            epochs: Epochs::new(admission.epoch, (0..geometry.segments() as usize).map(generation)),
            tick: AtomicU8::new(Tick::CYCLE),
            recalls: AtomicU64::new(0),
            messages: AtomicU64::new(0),
            resumptions: AtomicU64::new(0),
            is_halted: AtomicBool::new(false),
            end_reason: OnceLock::new(),
            directory: Directory::new(),
            caches: Caches::new(
                geometry,
                cache_bytes,
                secret.unwrap_or_else(|| [random(), random()]),
            ),
            unsettled: UnsettledWrites::default(),
            control: Mutex::new(control),
        })
    }

    /// Takes a message from the node. One that no correct node sends ends the session.
    pub fn receive(&self, message: ToClient) {
        let mut control = self.control();
        let Control { outbox, allocator, job, map, has_said_goodbye, suspension, .. } =
            &mut *control;
        self.messages.fetch_add(1, Ordering::Relaxed);
        let makes_sense = match message {
            ToClient::Ping(now) => {
                self.clock.correct(now);
                allocator.blocks.return_if_idle(outbox);
                outbox.push(ToNode::Pong);
                true
            }
            ToClient::Retired { epoch, segments, pages } => {
                let exist = segments.iter().all(|&segment| self.epochs.retire(segment, epoch));
                if pages {
                    self.directory.purge(|page| self.generation_at(page) == Some(epoch));
                }
                // The epoch advances last, so that a lane which pins at it finds no retired
                // address in any cache.
                exist && self.epochs.advance(epoch)
            }
            ToClient::Answer { request, grant } => {
                grant.is_none_or(|it| self.is_possible(&it.extent))
                    && allocator.receive(request, grant)
            }
            ToClient::WholeAnswer { request, grant } => {
                let mut segments = grant.iter().flat_map(|it| &it.segments);
                let exist = segments.all(|it| it.0 < self.geometry.segments());
                allocator.receive_whole(request, grant.filter(|_| exist), outbox);
                exist
            }
            ToClient::Blocks { request, runs } => {
                let exist = self.are_possible(&runs);
                allocator.blocks.receive(request, if exist { runs } else { Vec::new() });
                exist
            }
            ToClient::Tick(Tick(tick)) => {
                self.tick.store(tick, Ordering::Relaxed);
                true
            }
            ToClient::Recall => {
                allocator.return_spares(outbox);
                self.recalls.fetch_add(1, Ordering::Release);
                true
            }
            ToClient::Suspended => {
                allocator.forget_all(outbox);
                *job = None;
                // A lane that has seen the recall then sees this too, and begins no section.
                self.is_halted.store(true, Ordering::SeqCst);
                self.recalls.fetch_add(1, Ordering::Release);
                let before = replace(suspension, Suspension::Draining);
                matches!(before, Suspension::Running | Suspension::Refused)
            }
            ToClient::Resumed { epoch, generations } => {
                // A lane may have asked for memory before it saw the suspension.
                allocator.forget_all(outbox);
                replace(suspension, Suspension::Running) == Suspension::Resuming
                    && self.resume(epoch, &generations)
            }
            ToClient::Outdated => {
                self.is_outdated.store(true, Ordering::Relaxed);
                map.begin_draining();
                true
            }
            ToClient::EnteredMap(number) => {
                self.is_outdated.store(false, Ordering::Relaxed);
                map.enter(number)
            }
            // It concerns the transport alone.
            ToClient::Card(_) | ToClient::Figures(..) => true,
            // The goodbye has given it back.
            ToClient::Job(_) if *has_said_goodbye => true,
            ToClient::Job(Job::Clean(victims, _))
                if !victims.iter().all(|it| self.is_possible(it)) =>
            {
                false
            }
            ToClient::Job(Job::VerifyBlocks(runs, _) | Job::Evacuate(runs))
                if !self.are_possible(&runs) =>
            {
                false
            }
            ToClient::Job(new) => job.replace(new).is_none(),
        };
        if !makes_sense {
            self.end("the node sent a message that makes no sense");
        }
    }

    /// Learns what was retired during a suspension, and lets sections begin again.
    fn resume(&self, epoch: Epoch, generations: &[(SegmentId, Epoch)]) -> bool {
        reached("a session resumed");
        let before = self.epochs.current();
        if !planted(Mistake::ResumeWithoutCatchingUp)
            && !generations.iter().all(|&(segment, it)| self.epochs.retire(segment, it))
        {
            return false;
        }
        if epoch > before {
            self.directory.purge(|page| self.generation_at(page) > Some(before));
            self.epochs.advance(epoch);
        }
        self.resumptions.fetch_add(1, Ordering::Relaxed);
        self.is_halted.store(false, Ordering::SeqCst);
        // Another thread may just have ended it.
        fence(Ordering::SeqCst);
        self.is_halted.fetch_or(self.has_ended(), Ordering::SeqCst);
        epoch >= before
    }

    /// Notes that the node has refused a lane's verbs. No section begins until the session has resumed.
    pub(crate) fn note_refusal(&self) {
        let mut control = self.control();
        if control.suspension == Suspension::Running {
            reached("a lane was refused before its session heard why");
            control.suspension = Suspension::Refused;
            control.outbox.push(ToNode::WasRefused);
            self.is_halted.store(true, Ordering::SeqCst);
        }
    }

    /// Notes that a call which is already old must start over. The node is told at the next resumption.
    pub fn note_setback(&self) {
        self.control().is_set_back = true;
    }

    /// Whether it is suspended, and cannot ask to resume until some lane has left its section.
    pub(crate) fn is_draining(&self) -> bool {
        self.control().suspension == Suspension::Draining
    }

    /// Whether it has ended or is suspended.
    #[inline(always)]
    pub fn is_halted(&self) -> bool {
        self.is_halted.load(Ordering::Acquire)
    }

    /// How many suspensions have ended.
    pub fn resumptions(&self) -> u64 {
        self.resumptions.load(Ordering::Relaxed)
    }

    /// How many messages have come from the node.
    pub(crate) fn messages(&self) -> u64 {
        self.messages.load(Ordering::Relaxed)
    }

    /// The time of a store that evicts, unless its node speaks wire 1.
    #[inline]
    pub(crate) fn tick(&self) -> Option<Tick> {
        Some(Tick(self.tick.load(Ordering::Relaxed))).filter(|it| it.0 < Tick::CYCLE)
    }

    fn are_possible(&self, runs: &[Run]) -> bool {
        self.geometry.has_blocks() && runs.iter().all(|&it| self.geometry.is_possible_run(it))
    }

    fn is_possible(&self, extent: &Extent) -> bool {
        extent.segment.0 < self.geometry.segments()
            && extent.used <= self.geometry.segment_bytes()
            && extent.used.is_multiple_of(Address::ALIGN)
    }

    /// Everything that is ready to be sent, in order.
    pub fn outgoing(&self) -> Vec<ToNode> {
        let mut control = self.control();
        let (mut oldest, mut recalls) = (self.epochs.current(), self.recalls());
        control.lanes.retain(|lane| {
            let Some(lane) = lane.upgrade() else { return false };
            oldest = lane.pinned_at().map_or(oldest, |it| it.min(oldest));
            recalls = recalls.min(lane.recalls_obeyed());
            true
        });
        let has_left_map = control.map.try_leave();
        // A lane that broke may have a batch in flight, which only the node's fence can end.
        if self.has_ended() {
            return Vec::new();
        }
        if oldest > control.acknowledged {
            control.acknowledged = oldest;
            control.outbox.push(ToNode::Acknowledge(oldest));
        } else if self.epochs.current() > control.acknowledged {
            reached("a call held back an acknowledgement");
        }
        if recalls > control.recalls_answered {
            control.recalls_answered = recalls;
            control.outbox.push(ToNode::Recalled);
        }
        let has_drained = recalls == self.recalls() && !control.is_on_job;
        if control.suspension == Suspension::Draining
            && (has_drained || planted(Mistake::ResumeInCall))
        {
            control.suspension = Suspension::Resuming;
            let is_set_back = replace(&mut control.is_set_back, false);
            control.outbox.push(ToNode::Resume { is_set_back });
        }
        control.outbox.extend(has_left_map.then_some(ToNode::LeftMap));
        std::mem::take(&mut control.outbox)
    }

    /// Whether the node awaits an answer that some lane or call holds back.
    pub fn owes_answer(&self) -> bool {
        let control = self.control();
        control.acknowledged < self.epochs.current()
            || control.recalls_answered < self.recalls()
            || control.map.is_draining()
            || control.suspension == Suspension::Draining
    }

    /// Whether the node has given a job that no lane has taken.
    pub fn has_job(&self) -> bool {
        self.control().job.is_some()
    }

    /// Gives back the job that no lane has taken, if there is one.
    pub fn decline_job(&self) {
        let mut control = self.control();
        // The goodbye gives back the job of a client that is closing.
        if control.job.take().is_some() && !control.is_closing {
            control.outbox.push(ToNode::JobEnded { stuck: true });
        }
    }

    /// Tells the cleaner to stop once it has done its share.
    pub fn begin_closing(&self) {
        self.control().is_closing = true;
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.control().is_closing
    }

    /// Gives the spares back and says goodbye. Drop every lane's worker first.
    pub fn say_goodbye(&self) {
        let mut control = self.control();
        let Control { outbox, allocator, .. } = &mut *control;
        allocator.return_spares(outbox);
        outbox.push(ToNode::Goodbye);
        control.has_said_goodbye = true;
    }

    /// Ends the session. The first reason given is the one kept.
    pub fn end(&self, reason: &str) {
        self.end_reason.get_or_init(|| reason.into());
        self.is_halted.store(true, Ordering::SeqCst);
    }

    /// Whether it has ended.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.end_reason.get().is_some()
    }

    /// Why it ended, if it has.
    pub fn end_reason(&self) -> Option<&str> {
        self.end_reason.get().map(|reason| &**reason)
    }

    pub(crate) fn control(&self) -> std::sync::MutexGuard<'_, Control> {
        lock(&self.control)
    }

    pub(crate) fn send(&self, message: ToNode) {
        self.control().outbox.push(message);
    }

    pub(super) fn add_lane(&self) -> Arc<EpochSlot> {
        let mut control = self.control();
        let slot = Arc::new(EpochSlot::new(self.recalls()));
        control.lanes.push(Arc::downgrade(&slot));
        slot
    }

    #[inline]
    pub(crate) fn recalls(&self) -> u64 {
        self.recalls.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn generation_at(&self, address: Address) -> Option<Epoch> {
        self.geometry.segment_of(address).map(|segment| self.epochs.generation(segment))
    }

    /// What the address cache, if there is one, knows a key by. Its entry starts to load.
    #[inline]
    pub(crate) fn identify(&self, key: &[u8]) -> Option<KeyId> {
        let cache = &self.caches.as_ref()?.addresses;
        Some(cache.identify(key)).inspect(|&id| cache.prefetch(id))
    }

    /// Whether neither the slot's segment nor its record's has been retired since the word was seen.
    /// After a retirement the same address may hold another page or record, and a CAS that expects
    /// the old word could succeed against another key (the ABA problem).
    #[inline(always)]
    pub(crate) fn is_unretired(&self, SeenSlot { address, word, epoch }: SeenSlot) -> bool {
        let is_unretired = |address| self.generation_at(address).is_some_and(|it| it <= epoch);
        is_unretired(address) && (word == Slot::EMPTY || is_unretired(word.address()))
    }
}
