//! The segments that a session has asked for, and those that it has in hand for any lane.

use layouts::{
    Expiries, Geometry,
    control::{Contents, Fate, Grant, ToNode, Want, WholeGrant},
    index::KeyHash,
    record,
};

use super::logs::give_back;

/// How a want that a call waits for stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answered<T = Grant> {
    NotYet,
    Refused,
    Granted(T),
}

#[derive(Debug)]
struct Request {
    want: Want,
    is_awaited: bool,
    answer: Answered,
}

#[derive(Debug)]
pub struct Supply {
    requests: Vec<Request>,
    /// The wants of whole segments that calls wait for, by number.
    wholes: Vec<(u64, Answered<WholeGrant>)>,
    spares: Vec<Grant>,
    last_number: u64,
    /// How many spares for records to aim at. It grows as they are used, so that a busy writer
    /// asks for several at once and an occasional one holds little.
    stock: usize,
    most_stock: usize,
    stocks_moved: bool,
    segment_bytes: u32,
    page_bytes: u32,
}

impl Supply {
    pub fn new(geometry: &Geometry) -> Self {
        // In a store that evicts, every segment in hand has cost some keys.
        let share = if geometry.shape().evicts { 160 } else { 40 };
        Self {
            requests: Vec::new(),
            wholes: Vec::new(),
            spares: Vec::new(),
            last_number: 0,
            stock: 1,
            most_stock: (geometry.segments() as usize / share).clamp(1, 12),
            stocks_moved: !geometry.shape().evicts,
            segment_bytes: geometry.segment_bytes(),
            page_bytes: geometry.page_bytes(),
        }
    }

    /// Asks for a segment, and returns the number by which to find the answer.
    pub fn ask(
        &mut self,
        contents: Contents,
        bytes: u32,
        blocking: bool,
        out: &mut Vec<ToNode>,
    ) -> u64 {
        self.last_number += 1;
        let want = Want { number: self.last_number, contents, bytes, blocking };
        self.requests.push(Request { want, is_awaited: blocking, answer: Answered::NotYet });
        out.push(ToNode::Want(want));
        want.number
    }

    /// Asks for spares if too few are in hand or on their way. Says whether it did.
    pub fn restock(&mut self, contents: Contents, out: &mut Vec<ToNode>) -> bool {
        let (stock, bytes) = match contents {
            Contents::Records => (self.stock, record::MIN_BYTES),
            Contents::Pages => (1, 2 * self.page_bytes),
            Contents::MovedRecords if self.stocks_moved => {
                (self.stock.min(2), self.segment_bytes / 4)
            }
            Contents::MovedRecords | Contents::MovedPages => return false,
        };
        let coming = self.requests.iter().filter(|it| !it.is_awaited).map(|it| it.want.contents);
        let in_hand = self.spares.iter().map(|grant| grant.extent.contents);
        let have = in_hand.chain(coming).filter(|&it| it == contents).count();
        let is_low = have <= stock / 3;
        if is_low {
            (have..stock).for_each(|_| _ = self.ask(contents, bytes, false, out));
        }
        is_low
    }

    /// Takes the node's answer. Says whether the client had asked for such a thing.
    pub fn answer(&mut self, number: u64, grant: Option<Grant>) -> bool {
        let Some(index) = self.requests.iter().position(|it| it.want.number == number) else {
            return false;
        };
        let Request { want, is_awaited, answer } = self.requests[index];
        let suits = |grant| self.suits(&grant, want.contents, want.bytes);
        if answer != Answered::NotYet || !grant.is_none_or(suits) {
            return false;
        }
        if is_awaited {
            self.requests[index].answer = grant.map_or(Answered::Refused, Answered::Granted);
        } else {
            self.requests.remove(index);
            self.spares.extend(grant);
        }
        true
    }

    /// Whether any call waits for memory.
    pub fn is_awaited(&self) -> bool {
        !self.wholes.is_empty() || self.requests.iter().any(|it| it.is_awaited)
    }

    /// Whether the caller that waits for this want has an answer, or a spare that will do.
    pub fn can_go_on(&self, number: u64) -> bool {
        self.requests.iter().filter(|it| it.want.number == number).all(
            |Request { want, answer, .. }| {
                *answer != Answered::NotYet
                    || self.spares.iter().any(|grant| self.suits(grant, want.contents, want.bytes))
            },
        )
    }

    /// Ends the wait for a want. If it is granted later, that makes a spare.
    pub fn collect(&mut self, number: u64) -> Answered {
        let Some(index) = self.requests.iter().position(|it| it.want.number == number) else {
            return Answered::NotYet;
        };
        if self.requests[index].answer != Answered::NotYet {
            return self.requests.remove(index).answer;
        }
        self.requests[index].is_awaited = false;
        let Want { contents, bytes, .. } = self.requests[index].want;
        self.take_spare(contents, bytes).map_or(Answered::NotYet, Answered::Granted)
    }

    /// Asks for the whole segments of a large value.
    pub fn ask_whole(&mut self, hash: KeyHash, segments: u32, out: &mut Vec<ToNode>) -> u64 {
        self.last_number += 1;
        self.wholes.push((self.last_number, Answered::NotYet));
        out.push(ToNode::WantWhole { number: self.last_number, segments, hash });
        self.last_number
    }

    /// Takes the node's answer. What no call waits for any more goes straight back.
    pub fn answer_whole(&mut self, number: u64, grant: Option<WholeGrant>, out: &mut Vec<ToNode>) {
        match self.wholes.iter_mut().find(|it| **it == (number, Answered::NotYet)) {
            Some((_, answer)) => *answer = grant.map_or(Answered::Refused, Answered::Granted),
            None => out.extend(grant.map(|it| ToNode::Large(it.version, Fate::Dead))),
        }
    }

    pub fn has_whole_answer(&self, number: u64) -> bool {
        !self.wholes.contains(&(number, Answered::NotYet))
    }

    /// Ends the wait for whole segments.
    pub fn collect_whole(&mut self, number: u64) -> Answered<WholeGrant> {
        let index = self.wholes.iter().position(|it| it.0 == number);
        index.map_or(Answered::NotYet, |index| self.wholes.remove(index).1)
    }

    pub fn take_spare(&mut self, contents: Contents, bytes: u32) -> Option<Grant> {
        let index = self.spares.iter().position(|grant| self.suits(grant, contents, bytes))?;
        if contents == Contents::Records {
            self.stock = self.most_stock.min(self.stock + 1);
        }
        Some(self.spares.remove(index))
    }

    pub fn give_back_spares(&mut self, out: &mut Vec<ToNode>) {
        self.stock = 1;
        out.extend(self.spares.drain(..).map(|grant| give_back(grant, Expiries::default())));
    }

    fn suits(&self, grant: &Grant, contents: Contents, bytes: u32) -> bool {
        grant.extent.contents == contents
            && self.segment_bytes.checked_sub(grant.extent.used).is_some_and(|room| room >= bytes)
    }
}
