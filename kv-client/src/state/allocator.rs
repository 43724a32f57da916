//! A session's allocator of segments: its requests to the node, and the spares that it holds for
//! any of its lanes.
//!
//! A request is a round trip through the node's CPU, which a write should never wait for. So the
//! allocator asks for spares ahead of need. Each spare is memory that no other client can use, so
//! a session has none until it has filled a segment, and their number then follows the rate of
//! writing. A recall from the node takes them all back.

use fabric::hooks::{Mistake, planted};
use layouts::{
    Expiries, Geometry,
    control::{Contents, Fate, Grant, SegmentRequest, ToNode, WholeGrant},
    index::KeyHash,
    record,
};

use super::blocks::BlockPool;

/// The node's answer to a request that a lane waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer<T = Grant> {
    NotYet,
    Refused,
    Granted(T),
}

#[derive(Debug)]
struct OpenRequest {
    request: SegmentRequest,
    /// Whether a lane waits for the answer. If none does, a grant becomes a spare.
    is_awaited: bool,
    answer: Answer,
}

#[derive(Debug)]
pub struct Allocator {
    pub blocks: BlockPool,
    requests: Vec<OpenRequest>,
    /// The requests for a large value's whole segments that lanes wait for, by number.
    whole_requests: Vec<(u64, Answer<WholeGrant>)>,
    spares: Vec<Grant>,
    last_number: u64,
    /// How many spares for records to aim at. It grows as they are used, so that a busy writer
    /// asks for several at once and an occasional writer holds none.
    spares_wanted: usize,
    most_spares: usize,
    /// In a store that evicts, every segment in hand has cost some keys, so fewer are held.
    evicts: bool,
    segment_bytes: u32,
    page_bytes: u32,
}

impl Allocator {
    pub fn new(geometry: &Geometry) -> Self {
        let evicts = geometry.shape().evicts;
        let segments_per_spare = if evicts { 160 } else { 40 };
        Self {
            blocks: BlockPool::new(geometry),
            requests: Vec::new(),
            whole_requests: Vec::new(),
            spares: Vec::new(),
            last_number: 0,
            spares_wanted: 0,
            most_spares: (geometry.segments() as usize / segments_per_spare).clamp(1, 12),
            evicts,
            segment_bytes: geometry.segment_bytes(),
            page_bytes: geometry.page_bytes(),
        }
    }

    /// Asks for a segment that a lane will wait for. Returns the number by which to find the answer.
    pub fn request(&mut self, contents: Contents, bytes: u32, outbox: &mut Vec<ToNode>) -> u64 {
        let number = self.next_number();
        self.send(SegmentRequest { number, contents, bytes, blocking: true }, outbox);
        number
    }

    /// Notes that a lane has run out of room for records, and so is likely to again.
    pub fn note_filled(&mut self) {
        self.spares_wanted = self.most_spares.min(self.spares_wanted + 1);
    }

    /// Asks for spares if too few are in hand or on their way. Says whether it did.
    pub fn request_spares(&mut self, contents: Contents, outbox: &mut Vec<ToNode>) -> bool {
        let (wanted, bytes) = match contents {
            Contents::Records => (self.spares_wanted, record::MIN_BYTES),
            Contents::Pages => (self.spares_wanted.min(1), 2 * self.page_bytes),
            Contents::MovedRecords if !self.evicts => {
                (self.spares_wanted.min(2), self.segment_bytes / 4)
            }
            Contents::MovedRecords | Contents::MovedPages => return false,
        };
        if wanted == 0 || self.spares_of(contents) > wanted / 3 {
            return false;
        }
        self.top_up(contents, wanted, bytes, outbox)
    }

    /// How many are in hand or on their way.
    fn spares_of(&self, contents: Contents) -> usize {
        let coming = self.requests.iter().filter(|it| !it.is_awaited).map(|it| it.request.contents);
        let in_hand = self.spares.iter().map(|grant| grant.extent.contents);
        in_hand.chain(coming).filter(|&it| it == contents).count()
    }

    /// Asks for spares with this much room, until there are so many. Says whether it did.
    pub fn top_up(
        &mut self,
        contents: Contents,
        wanted: usize,
        bytes: u32,
        outbox: &mut Vec<ToNode>,
    ) -> bool {
        let have = self.spares_of(contents);
        for _ in have..wanted {
            let number = self.next_number();
            self.send(SegmentRequest { number, contents, bytes, blocking: false }, outbox);
        }
        have < wanted
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn send(&mut self, request: SegmentRequest, outbox: &mut Vec<ToNode>) {
        let is_awaited = request.blocking;
        self.requests.push(OpenRequest { request, is_awaited, answer: Answer::NotYet });
        outbox.push(ToNode::Request(request));
    }

    fn position(&self, number: u64) -> Option<usize> {
        self.requests.iter().position(|it| it.request.number == number)
    }

    /// Takes the node's answer. Says whether it fits a request that is open.
    pub fn receive(&mut self, number: u64, grant: Option<Grant>) -> bool {
        let Some(index) = self.position(number) else { return false };
        let OpenRequest { request, is_awaited, answer } = self.requests[index];
        let suits = |grant| self.suits(&grant, request.contents, request.bytes);
        if answer != Answer::NotYet || !grant.is_none_or(suits) {
            return false;
        }
        if is_awaited {
            self.requests[index].answer = grant.map_or(Answer::Refused, Answer::Granted);
        } else {
            self.requests.remove(index);
            self.spares.extend(grant);
        }
        true
    }

    /// Whether any lane waits for memory.
    pub fn is_awaited(&self) -> bool {
        !self.whole_requests.is_empty()
            || self.blocks.is_awaited()
            || self.requests.iter().any(|it| it.is_awaited)
    }

    /// Whether the lane that waits for a request has its answer, or a spare that will do.
    pub fn is_satisfied(&self, number: u64) -> bool {
        self.position(number).is_none_or(|index| {
            let OpenRequest { request, answer, .. } = self.requests[index];
            answer != Answer::NotYet
                || self.spares.iter().any(|it| self.suits(it, request.contents, request.bytes))
        })
    }

    /// Ends the wait for a request. The node may still grant it, and the segment would then belong
    /// to no lane, so the request stays open as one for a spare.
    pub fn collect(&mut self, number: u64) -> Answer {
        let Some(index) = self.position(number) else { return Answer::NotYet };
        if self.requests[index].answer != Answer::NotYet {
            return self.requests.remove(index).answer;
        }
        self.requests[index].is_awaited = false;
        let SegmentRequest { contents, bytes, .. } = self.requests[index].request;
        self.take_spare(contents, bytes).map_or(Answer::NotYet, Answer::Granted)
    }

    /// Asks for the whole segments of a large value. Returns the number by which to find the answer.
    pub fn request_whole(&mut self, hash: KeyHash, segments: u32, outbox: &mut Vec<ToNode>) -> u64 {
        let number = self.next_number();
        self.whole_requests.push((number, Answer::NotYet));
        outbox.push(ToNode::RequestWhole { number, segments, hash });
        number
    }

    /// Takes the node's answer. The node frees whole segments only when their value is reported
    /// dead, so a grant that no lane waits for any more is reported at once.
    pub fn receive_whole(
        &mut self,
        number: u64,
        grant: Option<WholeGrant>,
        outbox: &mut Vec<ToNode>,
    ) {
        match self.whole_requests.iter_mut().find(|it| **it == (number, Answer::NotYet)) {
            Some((_, answer)) => *answer = grant.map_or(Answer::Refused, Answer::Granted),
            None => outbox.extend(grant.map(|it| ToNode::Large(it.version, Fate::Dead))),
        }
    }

    pub fn has_whole_answer(&self, number: u64) -> bool {
        !self.whole_requests.contains(&(number, Answer::NotYet))
    }

    /// Ends the wait for whole segments.
    pub fn collect_whole(&mut self, number: u64) -> Answer<WholeGrant> {
        let index = self.whole_requests.iter().position(|it| it.0 == number);
        index.map_or(Answer::NotYet, |index| self.whole_requests.remove(index).1)
    }

    pub fn take_spare(&mut self, contents: Contents, bytes: u32) -> Option<Grant> {
        let index = self.spares.iter().position(|grant| self.suits(grant, contents, bytes))?;
        Some(self.spares.remove(index))
    }

    pub fn return_spares(&mut self, outbox: &mut Vec<ToNode>) {
        self.spares_wanted = 0;
        self.blocks.return_spares(outbox);
        outbox.extend(self.spares.drain(..).map(|it| return_segment(it, Expiries::default())));
    }

    /// After a suspension: forgets all that the node has taken back or will not answer. A lane that
    /// waits finds no answer, and asks again.
    pub fn forget_all(&mut self, outbox: &mut Vec<ToNode>) {
        self.return_spares(outbox);
        self.requests.retain(|it| {
            planted(Mistake::KeepGrantAfterSuspension) && matches!(it.answer, Answer::Granted(_))
        });
        // Blocks and whole segments stay their writer's.
        self.blocks.forget_requests();
        self.whole_requests.retain(|it| it.1 != Answer::NotYet);
    }

    fn suits(&self, grant: &Grant, contents: Contents, bytes: u32) -> bool {
        grant.extent.contents == contents
            && self.segment_bytes.checked_sub(grant.extent.used).is_some_and(|room| room >= bytes)
    }
}

/// The message that gives a segment back to the node.
pub fn return_segment(grant: Grant, expiries: Expiries) -> ToNode {
    ToNode::Return { segment: grant.extent.segment, used: grant.extent.used, expiries }
}
