//! What the lanes of one session share, and the client's half of the control protocol.
//!
//! A retirement is acknowledged only once no cache will offer an address in its segments, and
//! every call that began before it has ended.

use std::sync::{
    Arc, Mutex, OnceLock, Weak,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use fabric::hooks::reached;
use layouts::{
    Address, Epoch, Geometry, GeometryError, SegmentId,
    control::{Access, Admission, Extent, Job, ToClient, ToNode},
};

use super::{
    addresses::AddressCache,
    clock::{Clock, Ticks},
    directory::Directory,
    lock,
    supply::Supply,
    unsettled::UnsettledWrites,
};

/// The pin of a lane that is in no call.
pub const IDLE: u64 = u64::MAX;

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);

/// What the session must know of a lane to answer for it.
#[derive(Debug)]
#[repr(align(128))]
pub struct Standing {
    /// The epoch at which its call began, or [`IDLE`].
    pub pin: AtomicU64,
    /// How many recalls it has obeyed.
    pub recalls: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct Ledger {
    /// Messages wait here until one of them is urgent, or the node asks something.
    pub outbox: Vec<ToNode>,
    pub supply: Supply,
    pub job: Option<Job>,
    pub is_closing: bool,
    has_said_goodbye: bool,
    acknowledged: Epoch,
    recalls_answered: u64,
    standings: Vec<Weak<Standing>>,
}

/// One admission of a client by a node. It ends for good when either side gives up on it.
#[derive(Debug)]
pub struct Session {
    pub(crate) geometry: Geometry,
    pub(crate) clock: Clock,
    pub(crate) lease_micros: u64,
    pub(crate) flushes: bool,
    pub(crate) may_write: bool,
    pub(crate) is_replica: bool,
    /// No other session of this process has it.
    pub(crate) number: u64,
    /// Whether the node has a newer map of its cluster.
    pub(crate) is_outdated: AtomicBool,
    epoch: AtomicU64,
    recalls: AtomicU64,
    ending: OnceLock<Box<str>>,
    generations: Box<[AtomicU64]>,
    pub(crate) directory: Directory,
    pub(crate) addresses: Option<AddressCache>,
    pub(crate) unsettled: UnsettledWrites,
    ledger: Mutex<Ledger>,
}

impl Session {
    /// Starts from what the node said. `secret` seeds the address cache, for a repeatable run.
    pub fn new(
        admission: &Admission,
        cache_bytes: usize,
        ticks: Ticks,
        secret: Option<[u64; 2]>,
    ) -> Result<Self, GeometryError> {
        let geometry = Geometry::new(admission.shape)?;
        let generation = |index| admission.generations.get(index).map_or(0, |it: &Epoch| it.0);
        let ledger = Ledger {
            outbox: Vec::new(),
            supply: Supply::new(&geometry),
            job: None,
            is_closing: false,
            has_said_goodbye: false,
            acknowledged: admission.epoch,
            recalls_answered: 0,
            standings: Vec::new(),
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
            epoch: AtomicU64::new(admission.epoch.0),
            recalls: AtomicU64::new(0),
            ending: OnceLock::new(),
            generations: (0..geometry.segments() as usize)
                .map(|it| generation(it).into())
                .collect(),
            directory: Directory::new(),
            addresses: match secret {
                Some(secret) => AddressCache::with_secret(cache_bytes, secret),
                None => AddressCache::new(cache_bytes),
            },
            unsettled: UnsettledWrites::default(),
            ledger: Mutex::new(ledger),
        })
    }

    /// Takes a message from the node. One that no correct node sends ends the session.
    pub fn receive(&self, message: ToClient) {
        let mut ledger = self.ledger();
        let Ledger { outbox, supply, job, has_said_goodbye, .. } = &mut *ledger;
        let makes_sense = match message {
            ToClient::Ping(now) => {
                self.clock.correct(now);
                outbox.push(ToNode::Pong);
                true
            }
            ToClient::Retired { epoch, segments, pages } => self.retire(epoch, &segments, pages),
            ToClient::Answer { want, grant } => {
                grant.is_none_or(|it| self.is_possible(&it.extent)) && supply.answer(want, grant)
            }
            ToClient::WholeAnswer { want, grant } => {
                let mut segments = grant.iter().flat_map(|it| &it.segments);
                let exist = segments.all(|it| it.0 < self.geometry.segments());
                supply.answer_whole(want, grant.filter(|_| exist), outbox);
                exist
            }
            ToClient::Recall => {
                supply.give_back_spares(outbox);
                self.recalls.fetch_add(1, Ordering::Release);
                true
            }
            ToClient::Outdated => {
                self.is_outdated.store(true, Ordering::Relaxed);
                true
            }
            // The goodbye has given it back.
            ToClient::Job(_) if *has_said_goodbye => true,
            ToClient::Job(Job::Clean(victims, _))
                if !victims.iter().all(|it| self.is_possible(it)) =>
            {
                false
            }
            ToClient::Job(new) => job.replace(new).is_none(),
        };
        if !makes_sense {
            self.end("the node sent a message that makes no sense");
        }
    }

    fn is_possible(&self, extent: &Extent) -> bool {
        extent.segment.0 < self.geometry.segments()
            && extent.used <= self.geometry.segment_bytes()
            && extent.used.is_multiple_of(Address::ALIGN)
    }

    fn retire(&self, epoch: Epoch, segments: &[SegmentId], pages: bool) -> bool {
        for segment in segments {
            let Some(generation) = self.generations.get(segment.index()) else { return false };
            generation.store(epoch.0, Ordering::Relaxed);
        }
        if pages {
            self.directory.purge(|page| self.generation_at(page) == Some(epoch));
        }
        self.epoch.swap(epoch.0, Ordering::SeqCst) < epoch.0
    }

    /// Everything that is ready to be sent, in order.
    pub fn outgoing(&self) -> Vec<ToNode> {
        let mut ledger = self.ledger();
        let (mut oldest, mut recalls) = (self.epoch().0, self.recalls());
        ledger.standings.retain(|standing| {
            let Some(standing) = standing.upgrade() else { return false };
            oldest = oldest.min(standing.pin.load(Ordering::SeqCst));
            recalls = recalls.min(standing.recalls.load(Ordering::Acquire));
            true
        });
        // A lane that broke may have a batch in flight, which only the node's fence can end.
        if self.has_ended() {
            return Vec::new();
        }
        if oldest > ledger.acknowledged.0 {
            ledger.acknowledged = Epoch(oldest);
            ledger.outbox.push(ToNode::Acknowledge(Epoch(oldest)));
        } else if self.epoch() > ledger.acknowledged {
            reached("a call held back an acknowledgement");
        }
        if recalls > ledger.recalls_answered {
            ledger.recalls_answered = recalls;
            ledger.outbox.push(ToNode::Recalled);
        }
        std::mem::take(&mut ledger.outbox)
    }

    /// Whether the node awaits an answer that some lane holds back.
    pub fn owes_answer(&self) -> bool {
        let ledger = self.ledger();
        ledger.acknowledged < self.epoch() || ledger.recalls_answered < self.recalls()
    }

    /// Whether the node has given a job that no lane has taken.
    pub fn has_job(&self) -> bool {
        self.ledger().job.is_some()
    }

    /// Gives back the job that no lane has taken, if there is one.
    pub fn decline_job(&self) {
        let mut ledger = self.ledger();
        // The goodbye gives back the job of a client that is closing.
        if ledger.job.take().is_some() && !ledger.is_closing {
            ledger.outbox.push(ToNode::JobEnded { stuck: true });
        }
    }

    /// Tells the cleaner to stop once it has done its share.
    pub fn begin_closing(&self) {
        self.ledger().is_closing = true;
    }

    /// Gives the spares back and says goodbye. Drop every lane's worker first.
    pub fn say_goodbye(&self) {
        let mut ledger = self.ledger();
        let Ledger { outbox, supply, .. } = &mut *ledger;
        supply.give_back_spares(outbox);
        outbox.push(ToNode::Goodbye);
        ledger.has_said_goodbye = true;
    }

    /// Ends the session. The first reason given is the one kept.
    pub fn end(&self, reason: &str) {
        self.ending.get_or_init(|| reason.into());
    }

    /// Whether it has ended.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ending.get().is_some()
    }

    /// Why it ended, if it has.
    pub fn ending(&self) -> Option<&str> {
        self.ending.get().map(|reason| &**reason)
    }

    pub(crate) fn ledger(&self) -> std::sync::MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    pub(crate) fn send(&self, message: ToNode) {
        self.ledger().outbox.push(message);
    }

    pub(super) fn enrol(&self) -> Arc<Standing> {
        let mut ledger = self.ledger();
        let standing = Arc::new(Standing { pin: IDLE.into(), recalls: self.recalls().into() });
        ledger.standings.push(Arc::downgrade(&standing));
        standing
    }

    #[inline]
    pub(crate) fn epoch(&self) -> Epoch {
        Epoch(self.epoch.load(Ordering::SeqCst))
    }

    #[inline]
    pub(crate) fn recalls(&self) -> u64 {
        self.recalls.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn generation(&self, segment: SegmentId) -> Epoch {
        Epoch(self.generations[segment.index()].load(Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn generation_at(&self, address: Address) -> Option<Epoch> {
        self.geometry.segment_of(address).map(|segment| self.generation(segment))
    }
}
