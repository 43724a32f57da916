//! Answers requests for segments, and decides when the store is full.
//!
//! A request that a call waits for is refused only when nothing under way will free memory, every
//! client has since given back its segments and hints, and cleaning would gain too little.

use std::{mem::take, time::Duration};

use fabric::hooks::reached;
use layouts::{
    ClientId, SegmentId,
    control::{Contents, Grant, SegmentRequest, ToClient, WholeGrant},
    index::KeyHash,
    record,
};

use super::{Action, Node, members::Duty};

/// The free segments that one cleaner may need: one for records and one for pages.
pub const SEGMENTS_PER_CLEANER: usize = 2;
/// A large value is granted its segments only if these are left for records and pages.
const LEFT_BY_WHOLE: usize = 1;
/// The most segments and large values that one client may hold or wait for.
const MOST_PER_CLIENT: usize = 2048;
/// A recall wakes every client, so the pause between two grows with their number.
const RECALL_PAUSE_PER_CLIENT: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug)]
struct Waiting {
    client: ClientId,
    request: SegmentRequest,
    /// For a large value: its version, and how many segments it needs.
    whole: Option<(u64, usize)>,
    recalls_before: u64,
}

#[derive(Debug, Default)]
pub struct Supply {
    waiting: Vec<Waiting>,
    pub next_version: u64,
    recalls_started: u64,
    recalls_done: u64,
    /// Recalls up to this one say nothing of the present.
    recalls_outdated: u64,
    next_recall: Duration,
    /// In a store that evicts, the count of seals at which to recall next.
    next_lap: u64,
}

impl Supply {
    pub fn new(first_version: u64) -> Self {
        Self { next_version: first_version, ..Self::default() }
    }

    /// How many segments the next large value waits for.
    pub fn whole_segments_wanted(&self) -> usize {
        self.waiting.iter().find_map(|it| it.whole).map_or(0, |(_, count)| count + LEFT_BY_WHOLE)
    }

    pub fn forget(&mut self, client: ClientId) {
        self.waiting.retain(|waiting| waiting.client != client);
    }

    pub fn outdate_recalls(&mut self) {
        self.recalls_outdated = self.recalls_started;
    }

    pub fn waiting_clients(&self) -> impl Iterator<Item = ClientId> {
        self.waiting.iter().map(|waiting| waiting.client)
    }

    fn has_tried_recall(&self, waiting: &Waiting) -> bool {
        self.recalls_done > waiting.recalls_before.max(self.recalls_outdated)
    }
}

impl Node {
    pub(super) fn request(
        &mut self,
        client: ClientId,
        request: SegmentRequest,
        whole: Option<(u64, usize)>,
    ) {
        let waiting =
            Waiting { client, request, whole, recalls_before: self.supply.recalls_started };
        let others = self.supply.waiting_clients().chain(self.large.writers());
        match (self.members[&client].open.len() + others.filter(|&it| it == client).count(), whole)
        {
            (..MOST_PER_CLIENT, _) => self.supply.waiting.push(waiting),
            (_, Some(_)) => self.answer_whole(&waiting, false),
            (_, None) => self.answer(&waiting, None),
        }
    }

    pub(super) fn request_whole(
        &mut self,
        client: ClientId,
        number: u64,
        segments: u32,
        hash: KeyHash,
    ) {
        let (version, bytes) = (self.supply.next_version, self.geometry.segment_bytes());
        self.supply.next_version += 1;
        self.large.announce(version, hash, client);
        let request = SegmentRequest { number, contents: Contents::Records, bytes, blocking: true };
        self.request(client, request, Some((version, segments as usize)));
    }

    /// Grants what can be granted, oldest first, and refuses spares that cannot.
    pub(super) fn serve_requests(&mut self) {
        if self.supply.recalls_done < self.supply.recalls_started && !self.anyone_owes(Duty::Recall)
        {
            self.supply.recalls_done = self.supply.recalls_started;
        }
        let mut requests = take(&mut self.supply.waiting);
        requests.sort_by_key(|waiting| !waiting.request.blocking);
        let (mut most_given, mut held_back) = (0, 0);
        for waiting in requests {
            if let Some((_, count)) = waiting.whole {
                let keep = self.policy.reserve + held_back + count + LEFT_BY_WHOLE - 1;
                if self.segments.free_above(keep).is_some() {
                    most_given = self.geometry.segment_bytes();
                    self.answer_whole(&waiting, true);
                } else if self.could_never_fit(count) {
                    self.answer_whole(&waiting, false);
                } else {
                    // Where eviction is sure to find them, later requests must not take them first.
                    held_back +=
                        if self.geometry.shape().evicts { count + LEFT_BY_WHOLE } else { 0 };
                    self.supply.waiting.push(waiting);
                }
                continue;
            }
            let found = self.find_room(&waiting, held_back);
            if let Some(segment) = found.map(|id| &self.segments[id]) {
                let live = segment.used - segment.garbage();
                most_given = most_given.max(self.geometry.segment_bytes() - live);
            }
            match found {
                None if waiting.request.blocking => self.supply.waiting.push(waiting),
                found => self.answer(&waiting, found),
            }
        }
        // Room that went to another is no proof of a full store: it must be recalled in its turn.
        for waiting in self.supply.waiting.iter_mut().filter(|it| it.request.bytes <= most_given) {
            waiting.recalls_before = self.supply.recalls_started;
        }
    }

    /// Whether evicting every key would be in vain. The index never takes half of a store.
    fn could_never_fit(&self, whole_segments: usize) -> bool {
        let (all, needed) =
            (self.segments.all().len(), self.policy.reserve + whole_segments + LEFT_BY_WHOLE);
        self.geometry.shape().evicts
            && needed > all / 2
            && needed + self.segments.least_for_index() > all
    }

    fn find_room(&self, waiting: &Waiting, held_back: usize) -> Option<SegmentId> {
        let SegmentRequest { contents, bytes, blocking, .. } = waiting.request;
        let (segments, size) = (&self.segments, self.geometry.segment_bytes());
        if !blocking {
            let partial = segments.partial(contents, bytes.max(size / 4));
            return partial.or(segments.free_above(self.policy.reserve + self.supply.whole_segments_wanted()));
        }
        let for_cleaners = SEGMENTS_PER_CLEANER * self.cleaners().max(1);
        let keep = match contents.is_moved() {
            false if held_back == 0 || self.large.writers().any(|it| it == waiting.client) => {
                self.policy.reserve
            }
            false => self.policy.reserve + held_back,
            true if self.is_cleaners(waiting) => 0,
            true => SEGMENTS_PER_CLEANER,
        };
        // Mixing fresh with long-lived data, and taking a cleaner's room, are the last resort.
        let may_mix = contents.is_moved()
            || self.supply.recalls_done > waiting.recalls_before
                && segments.free_count() >= for_cleaners;
        (segments.partial(contents, bytes.max(size / 64)))
            .or(segments.free_above(keep))
            .or_else(|| segments.partial(contents, bytes))
            .or_else(|| segments.partial(contents.counterpart(), bytes).filter(|_| may_mix))
    }

    fn is_cleaners(&self, waiting: &Waiting) -> bool {
        waiting.request.contents.is_moved() && self.members[&waiting.client].job.is_some()
    }

    fn answer(&mut self, &Waiting { client, request, .. }: &Waiting, segment: Option<SegmentId>) {
        let grant = segment.map(|id| {
            self.segments.open(id, client, request.contents);
            self.members.entry(client).and_modify(|member| _ = member.open.insert(id));
            let first_version = self.supply.next_version;
            if request.contents == Contents::Records {
                let records = self.geometry.segment_bytes() / record::MIN_BYTES;
                self.supply.next_version += u64::from(records);
            }
            Grant { extent: self.segments.extent(id), first_version }
        });
        self.actions
            .push(Action::Send(client, ToClient::Answer { request: request.number, grant }));
    }

    fn answer_whole(
        &mut self,
        &Waiting { client, request, whole, .. }: &Waiting,
        is_granted: bool,
    ) {
        let Some((version, count)) = whole else { return };
        let grant = is_granted.then(|| {
            let segments = self.large.grant(version, count, &mut self.segments);
            WholeGrant { version: version.into(), segments }
        });
        if !is_granted {
            self.large.remove(version);
        }
        self.actions
            .push(Action::Send(client, ToClient::WholeAnswer { request: request.number, grant }));
    }

    /// Takes the next step for requests that still wait. Returns how soon to come back, if that
    /// depends on time alone.
    pub(super) fn relieve_shortage(&mut self) -> Option<Duration> {
        // Eviction never runs short, so it would never take back what idle clients hold.
        if self.geometry.shape().evicts && self.segments.seals >= self.supply.next_lap {
            let is_first = self.supply.next_lap == 0;
            self.supply.next_lap = self.segments.seals + u64::from(self.geometry.segments());
            if !is_first && !self.anyone_owes(Duty::Recall) {
                self.recall();
            }
        }
        if self.supply.waiting.is_empty() || self.memory_is_coming() {
            return None;
        }
        let (tried, untried) = take(&mut self.supply.waiting)
            .into_iter()
            .partition::<Vec<_>, _>(|waiting| self.supply.has_tried_recall(waiting));
        self.supply.waiting = untried;
        // A blocked cleaner has its own recall first. Until then its client can take no other job.
        if tried.is_empty() || self.cleaners() > 0 && !tried.iter().any(|it| self.is_cleaners(it)) {
            self.supply.waiting.splice(..0, tried);
            return self.recall();
        }
        // A cleaner that cannot go on gives its victim up, so that another may be tried.
        let (cleaners, others) =
            tried.into_iter().partition::<Vec<_>, _>(|it| self.is_cleaners(it));
        let has_hope = !cleaners.is_empty()
            || others.iter().any(|it| self.assign_last_resort(it.client, it.request.bytes))
            || self.will_have_more_to_evict(&others);
        let (kept, refused) = if has_hope { (others, cleaners) } else { (Vec::new(), others) };
        self.supply.waiting.splice(..0, kept);
        // Those that a large value held back may be served once it is refused.
        let first_whole = refused.iter().position(|it| it.whole.is_some());
        for (place, waiting) in refused.into_iter().enumerate() {
            reached("a want was refused");
            match first_whole {
                Some(first) if first == place => self.answer_whole(&waiting, false),
                Some(_) => self.supply.waiting.push(waiting),
                None => self.answer(&waiting, None),
            }
        }
        (!has_hope).then_some(Duration::ZERO)
    }

    /// Whether a large value is being written by a client that does not wait for room itself.
    fn will_have_more_to_evict(&self, waiting: &[Waiting]) -> bool {
        let waits = |id| waiting.iter().any(|it| it.client == id && it.whole.is_none());
        self.geometry.shape().evicts
            && self.large.writers().any(|id| self.members.contains_key(&id) && !waits(id))
    }

    fn memory_is_coming(&self) -> bool {
        let waiting = &self.supply.waiting;
        let is_blocked = |id| waiting.iter().any(|it| it.client == id && self.is_cleaners(it));
        self.retirements.under_way() > 0
            || self.supply.recalls_done < self.supply.recalls_started
            || (self.members.iter())
                .any(|(&id, member)| member.is_leaving || member.job.is_some() && !is_blocked(id))
    }

    fn recall(&mut self) -> Option<Duration> {
        if self.now < self.supply.next_recall {
            return Some(self.supply.next_recall - self.now);
        }
        reached("segments were recalled");
        self.supply.next_recall = self.now + RECALL_PAUSE_PER_CLIENT * self.members.len() as u32;
        self.supply.recalls_started += 1;
        self.ask_everyone(Duty::Recall, &ToClient::Recall);
        None
    }
}
