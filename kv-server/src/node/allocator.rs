//! The node's allocator: answers requests for segments, in the order in which they came.
//!
//! Three things must not happen.
//!
//! - If writers took the last free segments, cleaners would have nowhere to move records, and no
//!   segment would ever be freed again. So only moved data may use the reserve.
//! - Memory comes free a few segments at a time. If later requests took each one, a large value would
//!   starve. So nothing is granted past a request that waits, except to [`Queue::Urgent`].
//! - A thousand writers with a segment each would leave no room for keys. So once memory is short, only
//!   so many segments are opened, and writers [take turns](super::recalls) with those.

use fabric::hooks::{Mistake, planted, reached};
use layouts::{
    ClientId, SegmentId,
    control::{BlockRequest, BlockSource, Contents, Grant, SegmentRequest, ToClient, WholeGrant},
    index::KeyHash,
    record,
};

use super::{
    machine::{Action, Node},
    state::{Activity, LEFT_BY_WHOLE, Obstacle, Queue, SEGMENTS_PER_CLEANER, Waiting, Want},
};

/// The most segments and large values that one client may hold or wait for.
const MOST_PER_CLIENT: usize = 2048;

impl Node {
    /// Queues a request, or refuses it if the client holds or awaits too many segments.
    pub(super) fn enqueue(&mut self, client: ClientId, request: SegmentRequest, want: Want) {
        let member = &self.members[&client];
        let large_writes = self.large.writers().filter(|&it| it == client).count();
        let is_urgent = match request.contents.is_moved() {
            true => member.job.is_some(),
            false => want == Want::Room && (large_writes > 0 || self.blocks.has_lent_to(client)),
        };
        let queue = match (request.blocking, is_urgent) {
            (false, _) => Queue::Spares,
            (true, true) => Queue::Urgent,
            (true, false) => Queue::InTurn,
        };
        let (activity, recalls_before) =
            (self.activity(client, request.contents), self.allocator.recalls_started);
        let waiting =
            Waiting { client, request, want, queue, activity, recalls_before, could_fit: None };
        match member.open.len() + large_writes + self.allocator.requests_of(client) {
            ..MOST_PER_CLIENT => self.allocator.push(waiting),
            _ => self.refuse(&waiting),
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
        self.enqueue(client, request, Want::Whole { version, segments: segments as usize });
    }

    pub(super) fn enqueue_blocks(&mut self, client: ClientId, request: BlockRequest) {
        let BlockRequest { number, least, most, source } = request;
        let blocking = matches!(source, BlockSource::Any | BlockSource::EmptySegments);
        let (contents, bytes) = (Contents::Records, self.geometry.segment_bytes());
        let segments = [least, most].map(|it| self.segments_for(it.into()));
        self.enqueue(
            client,
            SegmentRequest { number, contents, bytes, blocking },
            Want::Blocks { request, segments },
        );
    }

    /// Grants the requests that can be granted, and refuses the other requests for spares.
    pub(super) fn serve_requests(&mut self) {
        (self.allocator.is_crowded, self.allocator.is_starved) = (false, false);
        for queue in [Queue::Urgent, Queue::InTurn] {
            let mut place = 0;
            while let Some(&waiting) = self.allocator.queue(queue).get(place) {
                match self.serve(&waiting) {
                    Ok(()) => {
                        self.allocator.remove(queue, place);
                        continue;
                    }
                    Err(Obstacle::Crowded) => self.allocator.is_crowded = true,
                    Err(Obstacle::Starved) => self.allocator.is_starved = true,
                }
                if queue == Queue::InTurn && !planted(Mistake::ServeOutOfTurn) {
                    break;
                }
                place += 1;
            }
        }
        if self.allocator.next_in_turn().is_some_and(|it| it.could_fit.is_none()) {
            self.weigh_large_value();
        }
        while let Some(mut waiting) = self.allocator.remove(Queue::Spares, 0) {
            // A client asks for a spare just before it returns the segment that it has filled.
            waiting.activity = self.activity(waiting.client, waiting.request.contents);
            let served = match waiting.want {
                Want::Blocks { request, .. } => self.lend(&waiting, request).ok(),
                _ => self.find_spare(&waiting).map(|id| self.grant(&waiting, id)),
            };
            served.unwrap_or_else(|| self.refuse(&waiting));
        }
    }

    /// Answers a request that a call waits for, unless something is in its way.
    fn serve(&mut self, waiting: &Waiting) -> Result<(), Obstacle> {
        let served = match waiting.want {
            Want::Room => self.find_room(waiting).map(|id| self.grant(waiting, id)),
            Want::Blocks { request, .. } => self.lend(waiting, request),
            Want::Whole { version, segments } => self.grant_whole(waiting, version, segments),
        };
        match waiting.want.segments() {
            Some([least, _]) if served.is_err() && self.could_never_fit(least) => {
                self.refuse(waiting)
            }
            _ => served?,
        }
        Ok(())
    }

    /// Whether a large value would not fit even if every key were evicted. Without this check, such a
    /// request would empty the store. The index never takes half of a store.
    fn could_never_fit(&self, whole_segments: usize) -> bool {
        let (all, needed) =
            (self.segments.all().len(), self.policy.reserve + whole_segments + LEFT_BY_WHOLE);
        self.geometry.shape().evicts
            && needed > all / 2
            && needed + self.segments.least_for(Contents::is_pages) > all
    }

    /// The segment to grant. New data leaves the reserve free, and only a cleaner may take the last
    /// free segments.
    fn find_room(&self, waiting: &Waiting) -> Result<SegmentId, Obstacle> {
        let SegmentRequest { contents, bytes, .. } = waiting.request;
        let (segments, size) = (&self.segments, self.geometry.segment_bytes());
        let keep = match contents.is_moved() {
            false => self.policy.reserve,
            true if self.is_from_cleaner(waiting) => 0,
            true => SEGMENTS_PER_CLEANER,
        };
        // A recall can serve this request only if a segment with its kind of contents is open.
        let is_crowded = segments.holdings.count() >= self.policy.open_limit
            && segments.holdings.has_any(contents)
            && !self.is_from_cleaner(waiting);
        let keep = if is_crowded { self.policy.plenty() } else { keep };
        // New records in a segment of moved ones make later cleaning dearer, and take room that a
        // cleaner may need. So new data goes there only after a recall, and if cleaners have room.
        let may_mix = contents.is_moved()
            || self.allocator.recalls_done > waiting.recalls_before
                && segments.free_count() >= SEGMENTS_PER_CLEANER * self.cleaners.len().max(1);
        (segments.partial(contents, bytes.max(size / 64)))
            .or(segments.free_above(keep))
            .or_else(|| segments.partial(contents, bytes))
            .or_else(|| segments.partial(contents.counterpart(), bytes).filter(|_| may_mix))
            .ok_or(if is_crowded { Obstacle::Crowded } else { Obstacle::Starved })
    }

    /// A spare may never be written to. So unless memory is plentiful, only a client that has been
    /// writing gets one, and some segments are left for others to open.
    fn find_spare(&self, waiting: &Waiting) -> Option<SegmentId> {
        let SegmentRequest { contents, bytes, .. } = waiting.request;
        let (segments, policy) = (&self.segments, &self.policy);
        let is_earned = waiting.activity != Activity::Rare
            && segments.holdings.count() < policy.open_limit * 3 / 4;
        if self.allocator.is_crowded || self.allocator.is_starved {
            return None;
        } else if !is_earned && segments.free_count() <= policy.plenty() {
            reached("a spare was not earned");
            return None;
        }
        let partial = segments.partial(contents, bytes.max(self.geometry.segment_bytes() / 4));
        partial.or(segments.free_above(policy.reserve))
    }

    pub(super) fn is_from_cleaner(&self, waiting: &Waiting) -> bool {
        waiting.queue == Queue::Urgent
            && waiting.request.contents.is_moved()
            && self.cleaners.contains(&waiting.client)
    }

    fn grant(&mut self, &Waiting { client, request, activity, .. }: &Waiting, id: SegmentId) {
        let (size, segment) = (self.geometry.segment_bytes(), &self.segments[id]);
        let room = size - (segment.used - segment.garbage());
        self.allocator.most_given = self.allocator.most_given.max(room);
        self.segments.open(id, self.begin_turn(client, request.contents, activity));
        self.members.entry(client).and_modify(|member| _ = member.open.insert(id));
        let first_version = self.allocator.next_version;
        if request.contents == Contents::Records {
            self.blocks.openings_since_loan = self.blocks.openings_since_loan.saturating_add(1);
            self.allocator.next_version += u64::from(size / record::MIN_BYTES);
        }
        let grant = Some(Grant { extent: self.segments.extent(id), first_version });
        self.actions
            .push(Action::Send(client, ToClient::Answer { request: request.number, grant }));
    }

    fn grant_whole(
        &mut self,
        waiting: &Waiting,
        version: u64,
        count: usize,
    ) -> Result<(), Obstacle> {
        if self.segments.free_count() < self.policy.reserve + count + LEFT_BY_WHOLE {
            return Err(Obstacle::Starved);
        }
        self.allocator.most_given = self.geometry.segment_bytes();
        self.policy.pace.add(count as u64 * u64::from(self.geometry.segment_bytes()));
        let segments = self.large.grant(version, count, &mut self.segments);
        let grant = Some(WholeGrant { version: version.into(), segments });
        let answer = ToClient::WholeAnswer { request: waiting.request.number, grant };
        self.actions.push(Action::Send(waiting.client, answer));
        Ok(())
    }

    pub(super) fn refuse(&mut self, &Waiting { client, request, want, .. }: &Waiting) {
        let answer = match want {
            Want::Room => ToClient::Answer { request: request.number, grant: None },
            Want::Whole { version, .. } => {
                self.large.remove(version);
                ToClient::WholeAnswer { request: request.number, grant: None }
            }
            Want::Blocks { .. } => ToClient::Blocks { request: request.number, runs: Vec::new() },
        };
        self.actions.push(Action::Send(client, answer));
    }
}
