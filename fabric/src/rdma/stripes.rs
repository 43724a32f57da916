//! Carries out one copy to or from registered memory, over one card or several.
//!
//! The copy is cut into **stripes**, which go to the cards in turn. Each ends with a signalled request,
//! so its bytes can be checked while later stripes are in flight.
//!
//! The hazard: a card uses the caller's buffers after the copy has ended. So a lane that still has a
//! request in flight at that time loses its queue pair.

use std::{collections::VecDeque, fmt, ops::Range, sync::Arc};

use super::{
    RdmaLane,
    dialler::Way,
    requests::Buffer,
    send_queue::{Incomplete, SendQueue},
    verbs::Registration,
};
use crate::{Areas, Buffers, Deadline, Direct, LaneError, Piece, Watcher, areas::Area};

/// A stripe is no shorter, since each costs a doorbell and a completion.
pub const LEAST_STRIPE_BYTES: usize = 64 << 10;
/// Nor is one longer, since the last is checked while the wire is idle.
const MOST_STRIPE_BYTES: usize = 1 << 20;

/// A lane, and the card that it is on.
#[derive(Debug)]
pub struct CardLane {
    pub lane: RdmaLane,
    pub way: Way,
}

/// A lane's part in a copy.
struct Card<'a> {
    /// Taken from the lane until the copy ends, and none after a failure. It is declared first, so that
    /// it is dropped before the registrations.
    queue: Option<SendQueue>,
    own: &'a mut CardLane,
    /// One for each area of the copy.
    registrations: Vec<Arc<Registration>>,
    /// How many requests it has been given and has not completed.
    in_flight: usize,
}

/// Requests that are posted together.
struct Stripe {
    card: usize,
    requests: Range<usize>,
    /// Once it has completed, so have all the pieces before this one.
    next_piece: usize,
}

pub struct Stripes<'a, 'b, 'c> {
    cards: Vec<Card<'a>>,
    direct: &'a mut Direct<'b, 'c>,
    pieces: Vec<Piece>,
    /// Those that have not completed, of which the first `posted` are in flight.
    stripes: VecDeque<Stripe>,
    posted: usize,
    /// How many pieces the watcher has seen.
    shown: usize,
    failure: Option<LaneError>,
    _areas: Vec<Arc<Area>>,
}

impl<'a, 'b, 'c> Stripes<'a, 'b, 'c> {
    /// Prepares a copy on as many of the lanes as are worth it. None if the first cannot take it.
    ///
    /// A WRITE can complete before it is in the node's memory, and only its own queue pair's later verbs
    /// wait for it. So the WRITEs on any lane but the first are followed by a READ, as are those on the
    /// first if `must_land`.
    pub fn new(
        lanes: impl Iterator<Item = &'a mut CardLane>,
        direct: &'a mut Direct<'b, 'c>,
        known: &Areas,
        must_land: bool,
    ) -> Option<Self> {
        let (mut areas, mut area_of) = (Vec::<Arc<Area>>::new(), Vec::new());
        for buffer in direct.buffers() {
            let found = areas.iter().rposition(|it| it.holds(buffer));
            area_of.push(found.unwrap_or(areas.len()));
            if found.is_none() {
                areas.push(known.holding(buffer)?);
            }
        }
        let card = |own: &'a mut CardLane| {
            let each = areas.iter().map(|it| it.pins.on(own.way.device()));
            let registrations = each.collect::<Option<_>>()?;
            Some(Card { queue: Some(own.lane.lend_queue()?), own, registrations, in_flight: 0 })
        };
        let (mut lanes, bytes) = (lanes.map(card), direct.bytes());
        let mut cards = vec![lanes.next()??];
        cards.extend(lanes.flatten().take((bytes / LEAST_STRIPE_BYTES).saturating_sub(1)));
        let stripe_bytes = (bytes / cards.len() / 4).next_power_of_two();
        let stripe_bytes = stripe_bytes.clamp(LEAST_STRIPE_BYTES, MOST_STRIPE_BYTES);
        let (pieces, (stripes, posted, shown, failure)) =
            (direct.pieces(stripe_bytes), Default::default());
        let mut this =
            Self { cards, direct, pieces, stripes, posted, shown, failure, _areas: areas };
        this.prepare(&area_of, stripe_bytes, must_land).map(|()| this)
    }

    fn prepare(&mut self, area_of: &[usize], stripe_bytes: usize, must_land: bool) -> Option<()> {
        let starts: Vec<_> = match &mut self.direct.buffers {
            Buffers::Read(all) => {
                all.iter_mut().map(|it| it.as_mut_ptr().expose_provenance()).collect()
            }
            Buffers::Write(all) => all.iter().map(|it| it.as_ptr().expose_provenance()).collect(),
        };
        let (writes, mut next_piece) = (self.direct.writes(), 0);
        self.cards.iter_mut().flat_map(|it| &mut it.queue).for_each(|it| it.requests.clear());
        for number in (0..self.cards.len()).cycle() {
            let Card { queue, registrations, .. } = &mut self.cards[number];
            let (requests, mut bytes) = (&mut queue.as_mut()?.requests, 0);
            let (first, first_piece) = (requests.count(), next_piece);
            while let Some(piece) = self.pieces.get(next_piece).filter(|_| bytes < stripe_bytes) {
                let start = (starts[piece.buffer] + piece.range.start) as u64;
                let buffer =
                    Buffer { start, key: registrations[area_of[piece.buffer]].local_key() };
                requests.add_direct(writes, piece.address, buffer, piece.range.len() as u32)?;
                (next_piece, bytes) = (next_piece + 1, bytes + piece.range.len());
            }
            self.add_stripes(number, first, first_piece..next_piece)?;
            if next_piece == self.pieces.len() {
                break;
            }
        }
        for number in (usize::from(!must_land)..self.cards.len()).filter(|_| writes) {
            let Card { queue, own, .. } = &mut self.cards[number];
            let requests = &mut queue.as_mut()?.requests;
            let first = requests.count();
            requests.add_landing(own.way.device().scratch()?);
            self.add_stripes(number, first, next_piece..next_piece)?;
        }
        Some(())
    }

    /// Makes stripes of a card's requests from `first` on, each of which fits in half of its queue.
    fn add_stripes(&mut self, card: usize, first: usize, pieces: Range<usize>) -> Option<()> {
        let queue = self.cards[card].queue.as_ref()?;
        let (count, most) = (queue.requests.count(), queue.depth.div_ceil(2));
        self.stripes.extend((first..count).step_by(most).map(|start| Stripe {
            card,
            requests: start..count.min(start + most),
            next_piece: if start + most < count { pieces.start } else { pieces.end },
        }));
        Some(())
    }

    /// See [`Copying::advance`](crate::Copying::advance). After a failure it still waits for the other
    /// cards, since a WRITE that was left in flight could land at any time.
    pub fn advance(
        &mut self,
        watcher: &mut Watcher<'_>,
        deadline: &mut Deadline,
    ) -> Result<(), LaneError> {
        self.post();
        while self.posted > 0 {
            if self.direct.writes() {
                self.show(self.stripes[self.posted - 1].next_piece, watcher);
            }
            let Stripe { card, ref requests, next_piece } = self.stripes[0];
            match self.cards[card].queue.as_ref().map(|it| it.wait(deadline)) {
                Some(Err(Incomplete::Late)) => return Err(LaneError::TimedOut),
                Some(Err(cause)) => self.fail(card, cause),
                Some(Ok(())) => self.cards[card].complete(requests.len()),
                None => {}
            }
            self.stripes.pop_front();
            self.posted -= 1;
            self.post();
            if self.failure.is_none() {
                self.show(next_piece, watcher);
            }
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Posts the next stripes, for as long as their cards have room.
    fn post(&mut self) {
        while let Some(Stripe { card: number, requests, .. }) = self.stripes.get(self.posted)
            && let Card { queue: Some(queue), in_flight, .. } = &mut self.cards[*number]
            && *in_flight + requests.len() <= queue.depth
            && self.failure.is_none()
        {
            (*in_flight, self.posted) = (*in_flight + requests.len(), self.posted + 1);
            // SAFETY: `direct` is borrowed and registered until this is dropped, which destroys the queue
            // pair unless the requests have completed.
            if let Err(cause) = unsafe { queue.post_range(requests.clone()) } {
                self.fail(*number, cause);
            }
        }
    }

    fn show(&mut self, end: usize, watcher: &mut Watcher<'_>) {
        for piece in self.pieces.get(self.shown..end).unwrap_or_default() {
            watcher(&self.direct.buffer(piece.buffer)[piece.range.clone()]);
        }
        self.shown = self.shown.max(end);
    }

    fn fail(&mut self, card: usize, cause: Incomplete) {
        let Card { queue, own, .. } = &mut self.cards[card];
        *queue = None;
        let error = own.lane.finish(cause, self.direct.writes());
        // A queue pair that could not be destroyed might yet write to the caller's buffers.
        let device = own.way.device();
        if device.domain.has_stray_pair() {
            device.pinned.unpin_all(device);
        }
        // A lane that broke may have a WRITE in flight, which outweighs a suspension.
        if self.failure.as_ref().is_none_or(|it| *it == LaneError::Suspended) {
            self.failure = Some(error);
        }
    }

    /// Finishes each lane that has requests in flight.
    pub fn give_up(&mut self) -> LaneError {
        for card in 0..self.cards.len() {
            if self.cards[card].in_flight > 0 && self.cards[card].queue.is_some() {
                self.fail(card, Incomplete::failed(Incomplete::Late));
            }
        }
        self.failure.clone().unwrap_or(LaneError::TimedOut)
    }
}

impl Card<'_> {
    fn complete(&mut self, requests: usize) {
        self.in_flight -= requests;
        self.queue.as_ref().inspect(|it| _ = it.silence.take());
    }
}

impl Drop for Stripes<'_, '_, '_> {
    fn drop(&mut self) {
        self.give_up();
        for Card { queue, own, .. } in &mut self.cards {
            queue.take().into_iter().for_each(|it| own.lane.take_queue_back(it));
        }
    }
}

impl fmt::Debug for Stripes<'_, '_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stripes({} left)", self.stripes.len())
    }
}
