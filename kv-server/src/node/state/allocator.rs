//! The requests for segments that wait, the next version, and the recalls.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    time::Duration,
};

use layouts::{
    ClientId, SegmentId,
    control::{BlockRequest, BlockSource, Contents, SegmentRequest},
};

use super::members::Activity;

/// The free segments that one cleaner may need: one for records and one for pages.
pub const SEGMENTS_PER_CLEANER: usize = 2;
/// A large value is granted its segments only if these are left for records and pages.
pub const LEFT_BY_WHOLE: usize = 1;

/// The queues of requests, in the order in which they are served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Cleaners, and writers who need room for the record of a large value. Others wait for the
    /// memory that their work frees, so they wait for nobody.
    Urgent,
    /// Every other request that a call waits for. Only the first can be served.
    InTurn,
    /// Requests ahead of need. They are answered in the step in which they come.
    Spares,
}

/// What a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// Room in one segment.
    Room,
    /// The whole segments of the large value with this version.
    Whole { version: u64, segments: usize },
    /// Blocks, of which the fewest and the most fill so many segments.
    Blocks { request: BlockRequest, segments: [usize; 2] },
}

impl Want {
    /// For a large value: the fewest segments that will do, and the most that it can use.
    pub fn segments(self) -> Option<[usize; 2]> {
        match self {
            Self::Room => None,
            Self::Whole { segments, .. } => Some([segments; 2]),
            Self::Blocks { segments, .. } => Some(segments),
        }
    }
}

/// A request that has no answer yet.
#[derive(Clone, Copy, Debug)]
pub struct Waiting {
    pub client: ClientId,
    pub request: SegmentRequest,
    pub want: Want,
    pub queue: Queue,
    /// Its client's, when it asked.
    pub activity: Activity,
    /// Only a recall with a higher number than this can justify refusing the request.
    pub recalls_before: u64,
    /// For a large value that has had to wait: whether it would fit if all known garbage were cleaned.
    pub could_fit: Option<bool>,
}

impl Waiting {
    /// How many segments it is expected to fill.
    fn demand(&self) -> usize {
        self.want.segments().map_or((self.activity != Activity::Rare).into(), |[_, most]| most)
    }
}

/// Why a request cannot be granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// Too many segments are open, so it must have one of those.
    Crowded,
    /// Too few segments are free.
    Starved,
}

#[derive(Debug, Default)]
pub struct Allocator {
    queues: [VecDeque<Waiting>; 3],
    /// How many requests each client has in the queues.
    by_client: BTreeMap<ClientId, usize>,
    /// How many are for one segment of each kind of contents.
    by_contents: [usize; Contents::ALL.len()],
    demand: usize,
    /// Whether some request met [`Obstacle::Crowded`] in this step.
    pub is_crowded: bool,
    /// Whether some request met [`Obstacle::Starved`] in this step.
    pub is_starved: bool,
    pub next_version: u64,
    /// The clients that owe the answer to a recall, and the segments that they held.
    pub recalling: BTreeMap<ClientId, Vec<SegmentId>>,
    /// These count the recalls that go to every client.
    pub recalls_started: u64,
    pub recalls_done: u64,
    /// Recalls up to this number can justify no refusal. See [`Self::outdate_recalls`].
    recalls_outdated: u64,
    /// The most room of any grant since the last of them began. What is left of it could serve a
    /// request that is no larger, so such a request may be refused only after another.
    pub most_given: u32,
    pub next_recall: Duration,
}

impl Allocator {
    pub fn new(first_version: u64) -> Self {
        Self { next_version: first_version, ..Self::default() }
    }

    pub fn queue(&self, queue: Queue) -> &VecDeque<Waiting> {
        &self.queues[queue as usize]
    }

    /// The request whose turn it is.
    pub fn next_in_turn(&mut self) -> Option<&mut Waiting> {
        self.queues[Queue::InTurn as usize].front_mut()
    }

    pub fn push(&mut self, waiting: Waiting) {
        *self.by_client.entry(waiting.client).or_default() += 1;
        self.by_contents[waiting.request.contents as usize] +=
            usize::from(waiting.want == Want::Room);
        self.demand += waiting.demand();
        self.queues[waiting.queue as usize].push_back(waiting);
    }

    pub fn remove(&mut self, queue: Queue, place: usize) -> Option<Waiting> {
        let waiting = self.queues[queue as usize].remove(place)?;
        match self.requests_of(waiting.client) {
            1 => self.by_client.remove(&waiting.client),
            count => self.by_client.insert(waiting.client, count - 1),
        };
        self.by_contents[waiting.request.contents as usize] -=
            usize::from(waiting.want == Want::Room);
        self.demand -= waiting.demand();
        Some(waiting)
    }

    /// Takes the requests that pass a test out of a queue.
    pub fn extract(&mut self, queue: Queue, test: impl Fn(&Waiting) -> bool) -> Vec<Waiting> {
        let mut extracted = Vec::new();
        for _ in 0..self.queue(queue).len() {
            match self.queue(queue).front().is_some_and(&test) {
                true => extracted.extend(self.remove(queue, 0)),
                false => self.queues[queue as usize].rotate_left(1),
            }
        }
        extracted
    }

    pub fn forget(&mut self, client: ClientId) {
        for queue in [Queue::Urgent, Queue::InTurn, Queue::Spares] {
            if self.requests_of(client) > 0 {
                self.extract(queue, |it| it.client == client);
            }
        }
    }

    pub fn requests_of(&self, client: ClientId) -> usize {
        self.by_client.get(&client).copied().unwrap_or(0)
    }

    pub fn requests_for(&self, contents: Contents) -> usize {
        self.by_contents[contents as usize]
    }

    /// The first client after this one, in the order of their numbers, that waits.
    pub fn waiting_client_after(&self, client: Option<ClientId>) -> Option<ClientId> {
        let start = client.map_or(Bound::Unbounded, Bound::Excluded);
        self.by_client.range((start, Bound::Unbounded)).next().map(|(&client, _)| client)
    }

    /// How many segments the waiting requests are expected to fill.
    pub fn demand(&self) -> usize {
        self.demand
    }

    /// How many free segments the request whose turn it is needs, if it is for a large value.
    pub fn whole_segments_needed(&self) -> usize {
        let next = self.queue(Queue::InTurn).front().filter(|it| it.could_fit != Some(false));
        next.and_then(|it| it.want.segments()).map_or(0, |[_, most]| most + LEFT_BY_WHOLE)
    }

    /// The same, unless the holes between used blocks can serve it.
    pub fn empty_segments_needed(&self) -> usize {
        match self.queue(Queue::InTurn).front().map(|it| it.want) {
            Some(Want::Blocks { request, .. }) if request.source == BlockSource::Any => 0,
            _ => self.whole_segments_needed(),
        }
    }

    /// A fence or the end of a job may have left room or garbage that earlier recalls did not see, so
    /// those recalls no longer prove that the store is full.
    pub fn outdate_recalls(&mut self) {
        self.recalls_outdated = self.recalls_started;
    }

    pub fn has_tried_recall(&self, waiting: &Waiting) -> bool {
        self.recalls_done > waiting.recalls_before.max(self.recalls_outdated)
            && waiting.request.bytes > self.most_given
    }
}
