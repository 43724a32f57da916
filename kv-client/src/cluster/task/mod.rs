//! One call on one key of a cluster, as a state machine. Each step goes to its nodes at once.
//!
//! ```text
//! Start ─> Peek ───────────────────────────────> the answer
//!       ─> Look ─> (Claim) ─> (Recheck ─> Copy) ─> the answer, or
//!       ─> Recall ─────────────────────────────────> Write ─> Copy ─> the answer
//! ```
//!
//! A copy swaps a place that was seen *before* the head was seen to hold what is copied. So however
//! late it lands, it takes no backup backwards. This file has the orders, and `reports` the rest.

mod reports;

use fabric::hooks::{Mistake, planted};
use layouts::{Moment, Version};
use membership::{MOST_HOLDERS, Map, NodeId, Placement, Stage};

use super::{
    Fleet,
    doubts::Doubt,
    order::{Order, probe},
};
use crate::{
    Call, Error,
    protocol::{Outcome, Place, Sighting},
    types::{Kind, Ttl, Value},
};

/// What a holder has of a key. Two that are equal and present are the same write.
type Content = Option<(Version, Moment)>;

fn content(seen: &Sighting) -> Content {
    seen.found.map(|it| (it.version, it.expiry))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Start,
    /// Reads the backups alone. What all of them have is committed.
    Peek,
    /// Takes the backups' places from the address caches.
    Recall,
    /// Reads every holder.
    Look,
    /// Gives the key a slot on each backup that has none, where others can see and cancel the copy.
    Claim,
    /// Reads the head again, now that the backups' places are known.
    Recheck,
    Copy,
    /// Changes the key on the head.
    Write,
}

/// How a step has left a task.
#[derive(Debug)]
pub enum Verdict {
    Going,
    /// It starts over after a pause. This is why.
    Stalled(Error),
    Finished(Outcome),
}

/// A write that the head has taken.
#[derive(Debug)]
struct Own {
    content: Content,
    /// The head, while every map since has had the same.
    head: Option<NodeId>,
    map: u64,
}

#[derive(Debug)]
pub struct Task {
    step: Step,
    /// The nodes that it consults, the head first.
    placement: Placement,
    evicts: bool,
    seen: [Sighting; MOST_HOLDERS],
    /// Which holder the value is read from, and how many have had a damaged one.
    source: usize,
    damaged: usize,
    /// What that read came to, if it is of what the head was last seen to hold.
    read: Option<(Outcome, Vec<u8>)>,
    /// Of its own write: the version, the time to live, the sum or the value that it keeps.
    version: Version,
    ttl: Ttl,
    sum: i64,
    derived: Vec<u8>,
    own: Option<Own>,
    /// Why a backup could not take that write.
    refusal: Option<Error>,
    /// An earlier write of this client's on the key, whose fate this call must settle.
    doubt: Option<Doubt>,
    may_peek: bool,
    may_recall: bool,
    may_help: bool,
    /// Whether it has begun to get rid of a damaged record on the head, which deletes the key.
    is_mending: bool,
    /// Whether it has found the holders to differ.
    has_differed: bool,
    rejections: u32,
}

impl Task {
    pub fn new() -> Self {
        Self {
            step: Step::Start,
            placement: Placement::default(),
            evicts: false,
            seen: [Sighting::NONE; _],
            source: 0,
            damaged: 0,
            read: None,
            version: Version::NONE,
            ttl: Ttl::Unset,
            sum: 0,
            derived: Vec::new(),
            own: None,
            refusal: None,
            doubt: None,
            may_peek: true,
            may_recall: true,
            may_help: true,
            is_mending: false,
            has_differed: false,
            rejections: 0,
        }
    }

    /// Whether it may have changed the key.
    pub fn has_written(&self) -> bool {
        self.own.is_some() || self.is_mending
    }

    /// Whether it keeps losing its places. Two keys that vie for a page's last slot can do that to
    /// each other for ever, so such tasks take turns.
    pub fn is_unlucky(&self) -> bool {
        self.rejections >= 3
    }

    pub fn is_under_way(&self) -> bool {
        self.step != Step::Start
    }

    pub fn holders(&self) -> &[u16] {
        &self.placement.holders
    }

    /// Chooses its first step under a map, unless it is under way.
    pub fn start(&mut self, call: &Call<'_>, map: &Map, fleet: &impl Fleet) -> Verdict {
        if self.is_under_way() {
            return Verdict::Going;
        }
        let mut placement = map.placements[map.partition(call.key)].clone();
        let Some(head) = placement.members().first().map(|&it| map.node(it)) else {
            return Verdict::Stalled(Error::not_applied("the key's partition has no node yet"));
        };
        if !head.is_up {
            let all: Vec<_> = placement.holders.iter().map(|&it| &*map.node(it).address).collect();
            let why = format!("every node that has this key is down: {}", all.join(", "));
            return self.fail(Error::Unavailable(why.into()));
        }
        if let Some(own) = &mut self.own {
            let is_same = own.head == Some(head.id) && map.number.wrapping_sub(own.map) <= 1;
            own.head.take_if(|_| !is_same && !planted(Mistake::TrustOldHead));
            own.map = map.number;
        }
        if map.evicts() && !fleet.is_leased() {
            return Verdict::Stalled(unleased());
        }
        let only_reads = !call.kind.changes_key() && !matches!(call.kind, Kind::Reconcile { .. });
        if only_reads && placement.stage == Stage::Changed {
            placement.holders.truncate(placement.members.into());
        }
        if placement != self.placement {
            (self.source, self.damaged, self.seen) = (0, 0, [Sighting::NONE; _]);
        }
        (self.placement, self.evicts, self.read) = (placement, map.evicts(), None);
        if call.kind.writes_record() && self.own.is_none() {
            (self.version, self.ttl) = (fleet.new_version(), call.ttl);
        }
        if self.own.is_none() && !planted(Mistake::ForgetWriteInDoubt) {
            self.doubt = fleet.doubts().on(call.key);
        }
        let is_replicated = self.holders().len() > 1;
        let peeks = only_reads && is_replicated && map.reads_backups(&self.placement);
        self.step = match call.kind {
            Kind::Put if self.own.is_none() && !is_replicated => Step::Write,
            Kind::Put if self.own.is_none() && self.may_recall => Step::Recall,
            _ if peeks
                && self.may_peek
                && (fleet.is_leased() || planted(Mistake::PeekWithoutLease))
                && self.doubt.is_none() =>
            {
                Step::Peek
            }
            _ => Step::Look,
        };
        Verdict::Going
    }

    /// What this step asks of the holder at a position.
    pub fn order<'a>(&'a self, call: &Call<'a>, at: usize) -> Option<Order<'a>> {
        let (seen, key) = (&self.seen[at], call.key);
        // A damaged backup is copied again, but a damaged head is the key.
        let mends = at > 0 || self.is_mending;
        let probe = probe(key, call.kind.reads_value(), mends);
        let read = |is_source: bool| {
            let kind = match call.kind {
                _ if self.own.is_some() => None,
                Kind::Reconcile { compares } => compares.then_some(Kind::Get),
                _ if !is_source => None,
                Kind::Increment { .. } => Some(Kind::GetPlain),
                Kind::Expire => Some(Kind::Get),
                kind => kind.reads_value().then_some(kind),
            };
            Order::new(kind.map_or(probe, |kind| Call::new(kind, key, &[])))
        };
        let coming = Some(*call).filter(|it| at > 0 && it.kind.changes_key() && self.own.is_none());
        match self.step {
            Step::Start => None,
            Step::Peek => (at > 0).then(|| read(at == 1)),
            Step::Recall => (at > 0).then_some(Order { call: None, coming, ..Order::new(probe) }),
            Step::Look => Some(Order { coming, ..read(at == self.source) }),
            Step::Claim => (at > 0 && !seen.place.is_claimed())
                .then(|| Order::at(Call::new(Kind::Claim, key, &[]), seen, Version::NONE)),
            Step::Recheck if at == self.source && self.lacks_value() => {
                Some(Order::new(Call::get(key)))
            }
            Step::Recheck => (at == 0).then_some(Order::new(probe)),
            Step::Copy if at == 0 || !self.must_change(call, at) => None,
            Step::Copy => Some(match content(&self.seen[0]) {
                None => Order::at(Call::new(Kind::Remove, key, &[]), seen, Version::NONE),
                Some((version, expiry)) => {
                    let value = match &self.read {
                        Some((_, value)) if self.lacks_value() => Value::Whole(value),
                        _ => self.own_value(call),
                    };
                    let store = Call { value, ..Call::new(Kind::Store, key, &[]) };
                    Order::at(store.until(expiry), seen, version)
                }
            }),
            Step::Write => (at == 0).then(|| {
                let kind = match call.kind {
                    Kind::Put => Kind::Put,
                    kind if kind.writes_record() => Kind::Store,
                    _ => Kind::Remove,
                };
                let write = Call { kind, key, value: self.own_value(call), ttl: self.ttl };
                Order { begins: true, ..Order::at(write, seen, self.version) }
            }),
        }
    }

    fn own_value<'a>(&'a self, call: &Call<'a>) -> Value<'a> {
        match call.kind {
            Kind::Increment { .. } | Kind::Expire => Value::Whole(&self.derived),
            _ => call.value,
        }
    }

    /// Whether the head holds a value that is not this call's own.
    fn lacks_value(&self) -> bool {
        let head = content(&self.seen[0]);
        head.is_some() && self.own.as_ref().is_none_or(|own| own.content != head)
    }

    /// Whether a backup must be swapped before what the head holds counts as committed.
    ///
    /// Absence has no version, so a copy of an older value may still be on its way to a backup that
    /// agrees. A helper's goes to a claimed slot. A writer's own may go to an empty one, and can
    /// count as late for anyone but a later writer.
    fn must_change(&self, call: &Call<'_>, at: usize) -> bool {
        let (head, backup) = (content(&self.seen[0]), &self.seen[at]);
        let relies_on_absence = backup.place.is_claimed() && !call.kind.creates_key();
        content(backup) != head
            || head.is_none() && self.may_help && (self.own.is_some() || relies_on_absence)
    }

    fn is_agreed(&self, call: &Call<'_>) -> bool {
        !(1..self.holders().len()).any(|at| self.must_change(call, at))
    }

    fn places(&self) -> impl Iterator<Item = &Place> {
        self.seen[1..self.holders().len()].iter().map(|it| &it.place)
    }

    /// Ends it. Once the head has its write, any helper may yet commit that.
    pub fn fail(&self, error: Error) -> Verdict {
        Verdict::Finished(Outcome::Failed(match error {
            Error::NotApplied(why) if self.has_written() => Error::MaybeApplied(why),
            error if self.has_written() => Error::MaybeApplied(error.to_string().into()),
            error => error,
        }))
    }
}

fn unleased() -> Error {
    Error::not_applied("a cluster that evicts serves only while etcd confirms its map")
}
