//! The node's allocator: answers requests for segments, and decides when the store is full.
//!
//! Two things must not happen. If writers took the last free segments, cleaners would have nowhere
//! to move records, and no segment would ever be freed again. So only moved data may use the reserve.
//!
//! And a write must not fail as "full" while room is idle in a client's open segment, or is garbage
//! that no client has reported. So a blocking request is refused only when no job, fence or
//! retirement is under way, every client has answered a recall that began after the request, and no
//! victim would yield enough. A request for a spare segment never waits.

use std::{mem::take, time::Duration};

use fabric::hooks::reached;
use layouts::{
    ClientId, SegmentId,
    control::{Contents, Grant, SegmentRequest, ToClient, WholeGrant},
    index::KeyHash,
    record,
};

use super::{
    machine::{Action, Node},
    state::{Duty, LEFT_BY_WHOLE, SEGMENTS_PER_CLEANER, Waiting},
};

/// The most segments and large values that one client may hold or wait for.
const MOST_PER_CLIENT: usize = 2048;
/// A recall wakes every client, so the pause between two grows with their number.
const RECALL_PAUSE_PER_CLIENT: Duration = Duration::from_micros(200);

impl Node {
    /// Queues a request, or refuses it if the client holds or awaits too many segments.
    pub(super) fn enqueue(
        &mut self,
        client: ClientId,
        request: SegmentRequest,
        whole: Option<(u64, usize)>,
    ) {
        let waiting =
            Waiting { client, request, whole, recalls_before: self.allocator.recalls_started };
        let others = self.allocator.waiting_clients().chain(self.large.writers());
        match (self.members[&client].open.len() + others.filter(|&it| it == client).count(), whole)
        {
            (..MOST_PER_CLIENT, _) => self.allocator.waiting.push(waiting),
            (_, Some(_)) => self.refuse_whole(&waiting),
            (_, None) => self.answer(&waiting, None),
        }
    }

    pub(super) fn enqueue_whole(
        &mut self,
        client: ClientId,
        number: u64,
        segments: u32,
        hash: KeyHash,
    ) {
        let (version, bytes) = (self.allocator.next_version, self.geometry.segment_bytes());
        self.allocator.next_version += 1;
        self.large.announce(version, hash, client);
        let request = SegmentRequest { number, contents: Contents::Records, bytes, blocking: true };
        self.enqueue(client, request, Some((version, segments as usize)));
    }

    /// Grants the requests that fit: blocking requests first, and oldest first. Refuses the requests
    /// for spare segments that do not fit.
    pub(super) fn serve_requests(&mut self) {
        if self.allocator.recalls_done < self.allocator.recalls_started
            && !self.anyone_owes(Duty::Recall)
        {
            self.allocator.recalls_done = self.allocator.recalls_started;
        }
        let mut requests = take(&mut self.allocator.waiting);
        requests.sort_by_key(|waiting| !waiting.request.blocking);
        let (mut most_given, mut held_back) = (0, 0);
        for waiting in requests {
            if let Some((_, count)) = waiting.whole {
                let keep = self.policy.reserve + held_back + count + LEFT_BY_WHOLE - 1;
                if self.segments.free_above(keep).is_some() {
                    most_given = self.geometry.segment_bytes();
                    self.grant_whole(&waiting);
                } else if self.could_never_fit(count) {
                    self.refuse_whole(&waiting);
                } else {
                    // Eviction frees segments a few at a time. If later requests took each one, the
                    // large value would starve.
                    held_back +=
                        if self.geometry.shape().evicts { count + LEFT_BY_WHOLE } else { 0 };
                    self.allocator.waiting.push(waiting);
                }
                continue;
            }
            let found = self.find_room(&waiting, held_back);
            if let Some(segment) = found.map(|id| &self.segments[id]) {
                let live = segment.used - segment.garbage();
                most_given = most_given.max(self.geometry.segment_bytes() - live);
            }
            match found {
                None if waiting.request.blocking => self.allocator.waiting.push(waiting),
                found => self.answer(&waiting, found),
            }
        }
        // Room that was just granted to one client could have served another request. That request
        // may be refused only after a new recall has brought back what is left of the room.
        for waiting in self.allocator.waiting.iter_mut().filter(|it| it.request.bytes <= most_given)
        {
            waiting.recalls_before = self.allocator.recalls_started;
        }
    }

    /// Whether a large value would not fit even if every key were evicted. Without this check, such a
    /// request would empty the store. The index never takes half of a store.
    fn could_never_fit(&self, whole_segments: usize) -> bool {
        let (all, needed) =
            (self.segments.all().len(), self.policy.reserve + whole_segments + LEFT_BY_WHOLE);
        self.geometry.shape().evicts
            && needed > all / 2
            && needed + self.segments.least_for_index() > all
    }

    /// The segment to grant, if any. New data leaves the reserve free, and also the `held_back`
    /// segments that a large value waits for. Only a cleaner may take the last free segments.
    fn find_room(&self, waiting: &Waiting, held_back: usize) -> Option<SegmentId> {
        let SegmentRequest { contents, bytes, blocking, .. } = waiting.request;
        let (segments, size) = (&self.segments, self.geometry.segment_bytes());
        if !blocking {
            let partial = segments.partial(contents, bytes.max(size / 4));
            return partial
                .or(segments
                    .free_above(self.policy.reserve + self.allocator.whole_segments_needed()));
        }
        let for_cleaners = SEGMENTS_PER_CLEANER * self.cleaners().max(1);
        let keep = match contents.is_moved() {
            false if held_back == 0 || self.large.writers().any(|it| it == waiting.client) => {
                self.policy.reserve
            }
            false => self.policy.reserve + held_back,
            true if self.is_from_cleaner(waiting) => 0,
            true => SEGMENTS_PER_CLEANER,
        };
        // New records in a segment of moved ones make later cleaning dearer, and take room that a
        // cleaner may need. So new data goes there only after a recall, and if cleaners have room.
        let may_mix = contents.is_moved()
            || self.allocator.recalls_done > waiting.recalls_before
                && segments.free_count() >= for_cleaners;
        (segments.partial(contents, bytes.max(size / 64)))
            .or(segments.free_above(keep))
            .or_else(|| segments.partial(contents, bytes))
            .or_else(|| segments.partial(contents.counterpart(), bytes).filter(|_| may_mix))
    }

    fn is_from_cleaner(&self, waiting: &Waiting) -> bool {
        waiting.request.contents.is_moved() && self.members[&waiting.client].job.is_some()
    }

    fn answer(&mut self, &Waiting { client, request, .. }: &Waiting, segment: Option<SegmentId>) {
        let grant = segment.map(|id| {
            self.segments.open(id, client, request.contents);
            self.members.entry(client).and_modify(|member| _ = member.open.insert(id));
            let first_version = self.allocator.next_version;
            if request.contents == Contents::Records {
                let records = self.geometry.segment_bytes() / record::MIN_BYTES;
                self.allocator.next_version += u64::from(records);
            }
            Grant { extent: self.segments.extent(id), first_version }
        });
        self.actions
            .push(Action::Send(client, ToClient::Answer { request: request.number, grant }));
    }

    fn grant_whole(&mut self, &Waiting { client, request, whole, .. }: &Waiting) {
        let Some((version, count)) = whole else { return };
        let segments = self.large.grant(version, count, &mut self.segments);
        let grant = Some(WholeGrant { version: version.into(), segments });
        let answer = ToClient::WholeAnswer { request: request.number, grant };
        self.actions.push(Action::Send(client, answer));
    }

    fn refuse_whole(&mut self, &Waiting { client, request, whole, .. }: &Waiting) {
        let Some((version, _)) = whole else { return };
        self.large.remove(version);
        let answer = ToClient::WholeAnswer { request: request.number, grant: None };
        self.actions.push(Action::Send(client, answer));
    }

    /// Takes the next step for requests that still wait: a recall, then a job of last resort, then a
    /// refusal. Returns how soon to come back, if that depends on time alone.
    pub(super) fn relieve_shortage(&mut self) -> Option<Duration> {
        // A store that evicts is never short of memory, so idle clients would keep their open
        // segments for ever. Recall those segments once for each pass of the log through the
        // region.
        if self.geometry.shape().evicts && self.segments.seals >= self.allocator.next_idle_recall {
            let is_first = self.allocator.next_idle_recall == 0;
            self.allocator.next_idle_recall =
                self.segments.seals + u64::from(self.geometry.segments());
            if !is_first && !self.anyone_owes(Duty::Recall) {
                self.recall();
            }
        }
        if self.allocator.waiting.is_empty() || self.memory_is_coming() {
            return None;
        }
        let (tried, untried) = take(&mut self.allocator.waiting)
            .into_iter()
            .partition::<Vec<_>, _>(|waiting| self.allocator.has_tried_recall(waiting));
        self.allocator.waiting = untried;
        // While a cleaner is blocked, its client can take no job of last resort. So no writer is
        // refused until the cleaner's own request has been through a recall.
        if tried.is_empty()
            || self.cleaners() > 0 && !tried.iter().any(|it| self.is_from_cleaner(it))
        {
            self.allocator.waiting.splice(..0, tried);
            return self.recall();
        }
        // Refusing a blocked cleaner makes it give its victim up, so that another victim can be
        // tried. Writers keep waiting meanwhile.
        let (cleaners, others) =
            tried.into_iter().partition::<Vec<_>, _>(|it| self.is_from_cleaner(it));
        let has_hope = !cleaners.is_empty()
            || others.iter().any(|it| self.assign_last_resort(it.client, it.request.bytes))
            || self.will_have_more_to_evict(&others);
        let (kept, refused) = if has_hope { (others, cleaners) } else { (Vec::new(), others) };
        self.allocator.waiting.splice(..0, kept);
        // Refuse only the first large value, if there is one: the segments that were held back for it
        // may serve the other requests.
        let first_whole = refused.iter().position(|it| it.whole.is_some());
        for (place, waiting) in refused.into_iter().enumerate() {
            reached("a want was refused");
            match first_whole {
                Some(first) if first == place => self.refuse_whole(&waiting),
                Some(_) => self.allocator.waiting.push(waiting),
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

    /// Whether a retirement, recall, fence or job is under way that may free memory. The job of a
    /// cleaner that itself waits for a segment does not count, or the node would wait for ever.
    fn memory_is_coming(&self) -> bool {
        let waiting = &self.allocator.waiting;
        let is_blocked = |id| waiting.iter().any(|it| it.client == id && self.is_from_cleaner(it));
        self.retirements.under_way() > 0
            || self.allocator.recalls_done < self.allocator.recalls_started
            || (self.members.iter())
                .any(|(&id, member)| member.is_leaving || member.job.is_some() && !is_blocked(id))
    }

    fn recall(&mut self) -> Option<Duration> {
        if self.now < self.allocator.next_recall {
            return Some(self.allocator.next_recall - self.now);
        }
        reached("segments were recalled");
        self.allocator.next_recall = self.now + RECALL_PAUSE_PER_CLIENT * self.members.len() as u32;
        self.allocator.recalls_started += 1;
        self.ask_everyone(Duty::Recall, &ToClient::Recall);
        None
    }
}
