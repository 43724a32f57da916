//! What a cluster needs of each of its nodes: to look at a key in one call, and to change it in a
//! later one only if nothing else has.
//!
//! A place outlasts its call as an entry of the address cache does. No word comes back to a slot
//! while neither's segment has been retired, so a CAS that succeeds proves that nothing has changed.

#![cfg_attr(not(feature = "cluster"), allow(dead_code))]

use fabric::hooks::reached;
use layouts::{
    Address, Epoch, Version,
    control::Contents,
    index::Slot,
    record::{HEADER_BYTES, OPTIONAL_BYTES},
};

use super::{
    Conduit, Outcome, Stop, Worker, calls,
    lookup::{Sight, Source},
    operation::{Operation, Step, describe},
};
use crate::{Call, Error, Metadata, state::Context, types::Kind};

/// A key's slot, or the empty one that it would take, and the word that was seen there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    slot: Address,
    word: Slot,
    tag: Epoch,
    /// Zero if it cannot be swapped.
    session: u64,
}

impl Place {
    pub const NONE: Self = Self { slot: Address(0), word: Slot::EMPTY, tag: Epoch(0), session: 0 };

    /// Whether the slot is the key's own, and so goes on being found by it.
    pub fn is_claimed(&self) -> bool {
        self.word.names_record()
    }
}

/// What a call found of its key, or left.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub found: Option<Metadata>,
    pub place: Place,
}

impl Sighting {
    pub const NONE: Self = Self { found: None, place: Place::NONE };
}

/// What a write to a replica is told beyond its call.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub place: Place,
    pub version: Version,
}

impl Terms {
    pub const NONE: Self = Self { place: Place::NONE, version: Version::NONE };
}

impl Operation {
    /// Goes straight to the CAS, if the place of its terms can still be trusted.
    #[cold]
    pub(super) fn go_to_place(&mut self, cx: &Context) {
        let Place { slot, word, tag, session } = self.terms.place;
        if session == cx.session.number && cx.stands(slot, word, tag) {
            (self.lookup.slot, self.lookup.word, self.lookup.source) = (slot, word, Source::Seen);
            self.step = Step::Swap;
        }
    }

    /// Its CAS has failed. A frozen page is looked at, for someone must rebuild it.
    #[cold]
    pub(super) fn lose_place(&mut self, found: Slot) -> Option<Outcome> {
        self.terms.place = Place::NONE;
        self.restart();
        (!found.is_frozen()).then_some(Outcome::Rejected(None))
    }

    /// It has no place, and is rejected once the next look at its key could find one.
    #[cold]
    pub(super) fn decide_displaced(&mut self, sight: &Sight<'_>) -> Option<Outcome> {
        match sight {
            Sight::Nothing => None,
            _ if self.lookup.can_be_swapped() => Some(Outcome::Rejected(None)),
            _ => {
                reached("a replica's page had to be rebuilt first");
                self.step = Step::Rebuild;
                None
            }
        }
    }
}

impl<C: Conduit> Worker<C> {
    /// Sets the terms of the call at `index` of the next window.
    pub(crate) fn set_terms(&mut self, index: usize, terms: Terms) {
        self.operations.resize_with(self.operations.len().max(index + 1), || Operation::BLANK);
        self.operations[index].terms = terms;
    }

    /// What a call of the last window found. `tag` is the session's epoch before that began.
    pub(crate) fn sighting(
        &self,
        index: usize,
        kind: Kind,
        outcome: &Outcome,
        tag: Epoch,
    ) -> Sighting {
        let Operation { lookup, header, .. } = &self.operations[index];
        let found = match *outcome {
            _ if kind == Kind::Claim => None,
            Outcome::Described(metadata) => Some(metadata),
            Outcome::Value(_, version, _)
            | Outcome::Filled(_, version)
            | Outcome::Present(version)
            | Outcome::Written(version) => {
                Some(Metadata { version, ..describe(*header, || self.cx.session.clock.now()) })
            }
            _ => None,
        };
        let is_usable = lookup.can_be_swapped() && lookup.word != Slot::DEAD;
        let session = if is_usable { self.cx.session.number } else { 0 };
        Sighting { found, place: Place { slot: lookup.slot, word: lookup.word, tag, session } }
    }

    /// Where the address cache has a key.
    pub(crate) fn recall(&self, key: &[u8]) -> Option<Place> {
        let (slot, word, tag) = self.cx.cached(self.cx.identify(key))?;
        Some(Place { slot, word, tag, session: self.cx.session.number })
    }

    /// Refuses a write that this node would. Otherwise says about how much of a segment it needs.
    pub(crate) fn size_up(&self, call: &Call<'_>) -> Result<usize, Error> {
        calls::check(call, &self.cx)?;
        Ok((HEADER_BYTES + OPTIONAL_BYTES + 16 + call.key.len() + call.value.len()) / 16 * 17)
    }

    /// Has the lane hold room for records, so that a full node is known of before they are written.
    pub(crate) async fn reserve(&mut self, bytes: u32) -> Result<(), Stop> {
        let starved = Stop::Starved(Contents::Records, bytes);
        self.call(async |this| {
            this.cx.make_room(Contents::Records, bytes).then_some(()).ok_or(starved.clone())
        })
        .await
    }
}
