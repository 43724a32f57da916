//! What a cluster needs of each of its nodes: to look at a key in one call, and to change it in a
//! later call only if nothing else has. That is a compare-and-swap with a token, as in memcached.
//!
//! The hazard is ABA: between the two calls the lane is not pinned, so the slot's page or its record
//! may be cleaned and their addresses reused, and the old word could turn up again. So a token carries
//! the epoch at which its word was seen, as an entry of the address cache does, and is void once
//! either segment has been retired (I4).
//!
//! The address cache's tokens outlast a change of map. A CAS succeeds only if the slot has not changed
//! since its token was taken, so a read at the start of the new map would have given the same token.

use fabric::{Batch, hooks::reached};
use layouts::{Address, Epoch, Version, index::Slot, record::Header};

use crate::{
    Call, Metadata,
    protocol::{
        engine::Posted,
        index::{Finding, Needs},
        op::{CallMachine, NewWord, Obstacle, Operation, Outcome, Sink, Stepped, rules::Change},
    },
    state::{Context, SeenSlot, Session},
};

/// A key's slot, or the empty slot that the key would take, and the word that was seen there.
#[derive(Clone, Copy, Debug)]
pub struct CasToken {
    seen: SeenSlot,
    /// The session whose epochs it counts in. None if the slot cannot be swapped.
    session: Option<u64>,
}

impl CasToken {
    const NONE: Self = Self {
        seen: SeenSlot { address: Address(0), word: Slot::EMPTY, epoch: Epoch(0) },
        session: None,
    };

    /// The token that a session's address cache has for a key.
    pub fn cached(key: &[u8], session: &Session) -> Option<Self> {
        let seen = session.caches.as_ref()?.addresses.get(session.identify(key)?)?;
        Some(Self { seen, session: Some(session.number) }).filter(|it| it.is_valid(session))
    }

    /// Whether the slot is the key's own, so that any lookup of the key finds it.
    pub fn is_claimed(&self) -> bool {
        self.seen.word.names_record()
    }

    fn is_valid(&self, session: &Session) -> bool {
        self.session == Some(session.number) && session.is_unretired(self.seen)
    }
}

/// What a call found of its key on one holder, or left there.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub found: Option<Metadata>,
    pub token: CasToken,
}

impl Observation {
    pub const NONE: Self = Self { found: None, token: CasToken::NONE };
}

/// What a replica does with a call.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Carries out a call that changes nothing.
    Read(Needs),
    /// Carries out a plain PUT, whose record gets this version.
    Overwrite(Version),
    /// Swaps the token's slot, or is rejected if that has changed.
    Swap(CasToken, Swap),
}

/// What a token's slot is swapped to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swap {
    /// The call's value, with this version.
    Store(Version),
    /// A slot of the key's own, as a deleted key has.
    Claim,
    /// Dead.
    Remove,
}

/// One call on one replica: an [`Operation`], with a token in place of its own decision.
#[derive(Debug)]
pub struct ReplicaOperation {
    operation: Operation,
    action: Action,
    /// Of the record that it last read.
    header: Header,
}

impl ReplicaOperation {
    pub fn new(action: Action) -> Self {
        let mut operation = Operation::BLANK;
        operation.commit.given_version = match action {
            Action::Overwrite(version) | Action::Swap(_, Swap::Store(version)) => Some(version),
            Action::Swap(_, Swap::Claim) => Some(Version::NONE),
            Action::Read(_) | Action::Swap(_, Swap::Remove) => None,
        };
        Self { operation, action, header: Header::NONE }
    }

    /// What it saw on its way to an outcome. `epoch` is the session's from before it began.
    pub fn observation(
        &self,
        call: &Call<'_>,
        outcome: &Outcome,
        epoch: Epoch,
        session: &Session,
    ) -> Observation {
        let Operation { lookup, commit, .. } = &self.operation;
        let metadata =
            |version, bytes, expiry| Metadata::new(version, bytes, expiry, || session.clock.now());
        let found = match *outcome {
            Outcome::Described(metadata) => Some(metadata),
            Outcome::Value(_, version, _)
            | Outcome::Filled(_, version)
            | Outcome::Present(version) => {
                Some(metadata(version, self.header.value_bytes(), self.header.expiry()))
            }
            Outcome::Written(_) if matches!(self.action, Action::Swap(_, Swap::Claim)) => None,
            Outcome::Written(version) => Some(metadata(version, call.value.len(), commit.expiry)),
            _ => None,
        };
        let can_be_swapped = lookup.can_be_swapped() && lookup.word != Slot::DEAD;
        let seen = SeenSlot { address: lookup.slot, word: lookup.word, epoch };
        Observation {
            found,
            token: CasToken { seen, session: can_be_swapped.then_some(session.number) },
        }
    }

    fn needs(&self, call: &Call<'_>) -> Needs {
        if let Action::Read(needs) = self.action { needs } else { Needs::of(call.kind) }
    }

    /// A swap that cannot be made is rejected, and its task looks again. If the key's page is frozen
    /// or full, that look would give no token either, and the task would circle. So the swap first
    /// looks the key up itself, and rebuilds such a page.
    fn reject_swap(&mut self, call: &Call<'_>, batch: &Batch, cx: &mut Context) -> Stepped {
        let operation = &mut self.operation;
        if !operation.is_looking() {
            if let Action::Swap(token, _) = &mut self.action {
                *token = CasToken::NONE;
            }
            let is_frozen = operation.commit.found(batch).is_frozen();
            operation.restart();
            return Ok((!is_frozen).then_some(Outcome::Rejected(None)));
        }
        match operation.absorb_lookup(call, Needs::of(call.kind), batch, cx)? {
            Finding::Nothing => {}
            _ if operation.lookup.can_be_swapped() => return Ok(Some(Outcome::Rejected(None))),
            _ => {
                reached("a replica's page had to be rebuilt first");
                operation.rebuild_page();
            }
        }
        Ok(None)
    }
}

impl CallMachine for ReplicaOperation {
    fn operation(&mut self) -> &mut Operation {
        &mut self.operation
    }

    fn post(&mut self, call: &Call<'_>, batch: &mut Batch, cx: &mut Context) -> Posted<Obstacle> {
        if let Action::Swap(token, swap) = self.action
            && self.operation.is_starting()
        {
            let (change, word) = match swap {
                Swap::Store(_) => (Change::Store, NewWord::Live),
                Swap::Claim => (Change::Store, NewWord::Deleted),
                Swap::Remove => (Change::Delete, NewWord::Dead),
            };
            match token.is_valid(&cx.session) {
                true => self.operation.commit_at(token.seen, change, word, cx),
                false => self.operation.look_up(),
            }
        }
        self.operation.post(call, self.needs(call), batch, cx)
    }

    fn absorb(
        &mut self,
        call: &Call<'_>,
        batch: &Batch,
        sink: &mut Sink<'_, '_>,
        cx: &mut Context,
    ) -> Stepped {
        let needs = self.needs(call);
        if let Action::Swap(..) = self.action {
            return self.reject_swap(call, batch, cx);
        } else if !self.operation.is_looking() {
            return self.operation.absorb(call, needs, batch, sink, cx);
        }
        let finding = self.operation.absorb_lookup(call, needs, batch, cx)?;
        if let Finding::Record(header, _) = finding {
            self.header = header;
        }
        self.operation.decide(call, needs, finding, sink, cx)
    }
}
