//! One call on one key of a cluster, as a state machine. Each step goes to its nodes at once.
//!
//! ```text
//! a read          Peek ────────────────────────────────────────────────> the answer
//! any call        Look ─> (Claim ─> Recheck ─> Copy) ─> decide ────────> the answer
//!                          only if the holders differ     │
//!                                                         v
//! a cached PUT    CachedTokens ───────────────────────> Write ─> Copy ─> the answer
//! ```
//!
//! Whenever a token is rejected, or the backups of a `Peek` differ, the task starts over at `Look`.
//!
//! The hazard: a copy to a backup is late, and overwrites a newer value there. So a copy is a CAS
//! whose token was taken *before* the head was seen to hold what is copied. Any newer write to that
//! backup has voided the token (R1). That is why a helper reads the head again, in `Recheck`.
//!
//! This file starts a task, `requests` says what each step asks, and `replies` chooses the next step.

mod replies;
mod requests;

use std::rc::Rc;

use fabric::hooks::{Mistake, planted};
use layouts::{Moment, Version};
use membership::{MOST_HOLDERS, Map, NodeId, Placement, Stage};

use super::{
    doubts::Doubt,
    replica::{CasToken, Observation},
    transport::ReplicaTransport,
};
use crate::{
    Call, Error,
    protocol::op::{
        Holdup, Outcome,
        rules::{self, Change, Current, Effect},
    },
};

/// What a holder has of a key. Two that are equal and present are the same write.
type Content = Option<(Version, Moment)>;

fn content(seen: &Observation) -> Content {
    seen.found.map(|it| (it.version, it.expiry))
}

/// What a task is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Its call.
    Call,
    /// To make the key's replicas equal. It is rejected if they were not: with the head's version, if
    /// a member has no room for that.
    Reconcile,
    /// The same, and it also reads and compares their values.
    Compare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Start,
    /// Reads the backups alone. What all of them have is committed.
    Peek,
    /// Takes the backups' tokens from the address caches.
    CachedTokens,
    /// Reads every holder.
    Look,
    /// Gives the key a slot on each backup that has none. A copy into an empty slot could not be
    /// found by a reader that is about to answer "absent", and so could not be stopped (R2).
    Claim,
    /// Reads the head again, now that the backups' tokens are known.
    Recheck,
    /// Makes the backups equal to the head.
    Copy,
    /// Changes the key on the head.
    Write,
}

/// How a step has left a task.
#[derive(Debug)]
pub enum Verdict {
    Going,
    /// It starts over after a pause. This is why.
    Stalled(Holdup, Error),
    Finished(Outcome),
}

/// The task's own write, once the head has taken it.
#[derive(Debug)]
struct OwnWrite {
    content: Content,
    /// The head, while every map since has had the same one. Under another head, holders that agree
    /// do not show that this write was ever among them.
    head: Option<NodeId>,
    map: u64,
}

#[derive(Debug)]
pub struct Task {
    purpose: Purpose,
    step: Step,
    /// The nodes that it consults, the head first.
    placement: Placement,
    evicts: bool,
    /// What each of them was last seen to hold.
    seen: [Observation; MOST_HOLDERS],
    /// Which holder the value is read from, and how many have had a damaged one.
    source: usize,
    damaged: usize,
    /// What that read came to, if it is of what the head was last seen to hold.
    read: Option<(Outcome, Rc<Vec<u8>>)>,
    /// The change that it makes on the head, its version, and its value unless that is the call's.
    change: Change,
    version: Version,
    derived_value: Option<Rc<Vec<u8>>>,
    own: Option<OwnWrite>,
    /// Why a backup could not take that write.
    refusal: Option<Error>,
    /// An earlier write of this client's on the key, whose fate this call must settle.
    doubt: Option<Doubt>,
    may_peek: bool,
    may_use_cached_tokens: bool,
    /// Whether it can finish another client's write.
    may_help: bool,
    /// Whether it has begun to remove a damaged record from the head, which deletes the key.
    is_healing: bool,
    /// Whether it has found the holders to differ.
    has_differed: bool,
    rejections: u32,
}

impl Task {
    pub fn new(call: &Call<'_>, purpose: Purpose) -> Self {
        Self {
            purpose,
            step: Step::Start,
            placement: Placement::default(),
            evicts: false,
            seen: [Observation::NONE; _],
            source: 0,
            damaged: 0,
            read: None,
            change: match rules::decide(call, Current::Unread) {
                Effect::Change(change) => change,
                _ => Change::Store,
            },
            version: Version::NONE,
            derived_value: None,
            own: None,
            refusal: None,
            doubt: None,
            may_peek: true,
            may_use_cached_tokens: true,
            may_help: true,
            is_healing: false,
            has_differed: false,
            rejections: 0,
        }
    }

    /// Has it go to every holder, since a read of the backups has not settled its call.
    pub fn forgo_peek(&mut self) {
        self.may_peek = false;
    }

    /// Has it go on from a write of its call's that this head has taken, under the map with this number.
    pub fn take_over_write(&mut self, content: (Version, Moment), head: NodeId, map: u64) {
        self.version = content.0;
        self.own = Some(OwnWrite { content: Some(content), head: Some(head), map });
    }

    /// Whether it may have changed the key.
    pub fn has_written(&self) -> bool {
        self.own.is_some() || self.is_healing
    }

    /// Whether its tokens keep being rejected. Two keys that vie for a page's last slot can do that
    /// to each other for ever, so such tasks take turns.
    pub fn is_unlucky(&self) -> bool {
        self.rejections >= 3
    }

    /// Whether it is a write that other writers of its key have come before so many times.
    pub fn has_lost(&self, call: &Call<'_>, times: u32) -> bool {
        self.rejections >= times && call.kind.changes_key() && !self.is_under_way()
    }

    pub fn is_under_way(&self) -> bool {
        self.step != Step::Start
    }

    pub fn holders(&self) -> &[u16] {
        &self.placement.holders
    }

    /// Chooses its first step under a map, unless it is under way.
    pub fn start(
        &mut self,
        call: &Call<'_>,
        map: &Map,
        transport: &impl ReplicaTransport,
    ) -> Verdict {
        if self.is_under_way() {
            return Verdict::Going;
        }
        let mut placement = map.placements[map.partition(call.key)].clone();
        let Some(head) = placement.members().first().map(|&it| map.node(it)) else {
            let why = Error::not_applied("the key's partition has no node yet");
            return Verdict::Stalled(Holdup::Map, why);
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
        if map.evicts() && !transport.is_leased() {
            return self.await_lease(transport);
        }
        let only_reads = !call.kind.changes_key() && self.purpose == Purpose::Call;
        // A joiner is still being filled, so what it lacks means nothing.
        if only_reads && placement.stage == Stage::Changed {
            placement.holders.truncate(placement.members.into());
        }
        if placement != self.placement {
            (self.source, self.damaged, self.seen) = (0, 0, [Observation::NONE; _]);
        }
        (self.placement, self.evicts, self.read) = (placement, map.evicts(), None);
        if call.kind.writes_record() && self.own.is_none() {
            self.version = transport.new_version();
        }
        if self.own.is_none() && !planted(Mistake::ForgetWriteInDoubt) {
            self.doubt = transport.doubts().on(call.key);
        }
        let is_replicated = self.holders().len() > 1;
        let overwrites = self.is_overwrite() && self.own.is_none();
        // A card goes on serving the memory of a node that has been dropped from the map. Only the
        // lease shows that the backups are still the key's (R4).
        let peeks = only_reads
            && is_replicated
            && map.reads_backups(&self.placement)
            && self.may_peek
            && self.doubt.is_none()
            && (transport.is_leased() || planted(Mistake::PeekWithoutLease));
        self.step = if overwrites && !is_replicated {
            Step::Write
        } else if overwrites && self.may_use_cached_tokens {
            Step::CachedTokens
        } else if peeks {
            Step::Peek
        } else {
            Step::Look
        };
        Verdict::Going
    }

    /// Whether it is a plain PUT, which needs nothing of the old value.
    fn is_overwrite(&self) -> bool {
        self.change == Change::Overwrite
    }

    /// Whether the head holds a value that is not this call's own.
    fn lacks_value(&self) -> bool {
        let head = content(&self.seen[0]);
        head.is_some() && self.own.as_ref().is_none_or(|own| own.content != head)
    }

    /// Whether a backup must be swapped before what the head holds counts as committed.
    ///
    /// If both lack the key they may still need it (R2). Absence has no version, so a copy of an
    /// older value may be on its way to that backup, and would bring the key back. Making the slot
    /// dead voids that copy's token. A helper copies only into a claimed slot, so a reader need kill
    /// only those. A writer's own copy may go to an empty slot, which only a later writer must kill.
    fn must_change(&self, call: &Call<'_>, holder: usize) -> bool {
        let (head, backup) = (content(&self.seen[0]), &self.seen[holder]);
        let relies_on_absence = backup.token.is_claimed() && !call.kind.creates_key();
        content(backup) != head
            || head.is_none() && self.may_help && (self.own.is_some() || relies_on_absence)
    }

    fn is_agreed(&self, call: &Call<'_>) -> bool {
        !(1..self.holders().len()).any(|holder| self.must_change(call, holder))
    }

    fn backup_tokens(&self) -> impl Iterator<Item = &CasToken> {
        self.seen[1..self.holders().len()].iter().map(|it| &it.token)
    }

    /// Ends it. Once the head has its write, any helper may yet commit that, so it is in doubt.
    pub fn fail(&self, error: Error) -> Verdict {
        Verdict::Finished(Outcome::Failed(match error {
            Error::NotApplied(why) if self.has_written() => Error::MaybeApplied(why),
            error if self.has_written() => Error::MaybeApplied(error.to_string().into()),
            error => error,
        }))
    }

    fn await_lease(&self, transport: &impl ReplicaTransport) -> Verdict {
        let why = "a cluster that evicts serves only while etcd confirms its map";
        match transport.without_lease(Error::not_applied(why)) {
            error @ Error::NotApplied(_) => Verdict::Stalled(Holdup::Map, error),
            error => self.fail(error),
        }
    }
}
