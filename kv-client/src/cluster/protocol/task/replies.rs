//! What a task makes of the replies of one step.

use std::{mem::replace, rc::Rc};

use fabric::hooks::{Mistake, planted, reached};
use layouts::Version;
use membership::{MOST_HOLDERS, Stage};

use super::{OwnWrite, Purpose, Step, Task, Verdict, content};
use crate::{
    Call, Error, Metadata,
    cluster::protocol::{
        batch::{MOVED_BYTES, Reply},
        replica::Observation,
        transport::ReplicaTransport,
    },
    protocol::op::{
        Holdup, Outcome, Sink,
        rules::{self, Change, Current, Effect},
    },
    types::Kind,
};

/// By the position of each one's holder.
pub type Replies = [Option<Reply>; MOST_HOLDERS];

impl Task {
    pub fn absorb(
        &mut self,
        call: &Call<'_>,
        mut replies: Replies,
        transport: &impl ReplicaTransport,
        sink: &mut Sink<'_, '_>,
    ) -> Verdict {
        let (step, before) = (replace(&mut self.step, Step::Start), self.seen);
        let (mut failure, mut starved, mut is_rejected) = (None, None, false);
        for (holder, reply) in replies.iter_mut().enumerate() {
            let Some(reply) = reply else { continue };
            self.may_help &= reply.may_write;
            if !reply.may_write && call.kind.changes_key() {
                return self.fail(Error::read_only());
            }
            match &reply.outcome {
                Outcome::Failed(error) => _ = failure.get_or_insert((holder, error.clone())),
                Outcome::PutOff(Holdup::Memory(_)) => starved = Some(holder),
                Outcome::Rejected(_) | Outcome::PutOff(_) => is_rejected = true,
                _ => self.seen[holder] = reply.observation,
            }
        }
        if matches!(step, Step::CachedTokens | Step::Look) {
            self.refusal = replies.iter_mut().flatten().find_map(|it| it.refusal.take());
        }
        let id = |node| transport.map().node(node).id.0;
        if let Some((holder, error)) = failure {
            self.seen = before;
            return self.absorb_failure(call, step, (holder, id(self.holders()[holder])), error);
        } else if let Some(holder) = starved {
            self.seen = before;
            let holdup = Holdup::Memory(id(self.holders()[holder]));
            return Verdict::Stalled(holdup, Error::no_memory_in_time());
        } else if is_rejected {
            reached("a replica had changed");
            self.rejections += 1;
            return Verdict::Going;
        }
        let has_mixed_values = self.purpose == Purpose::Compare
            && step == Step::Look
            && replies.iter().flatten().any(|it| {
                replies[0].as_ref().is_some_and(|head| {
                    content(&head.observation) == content(&it.observation) && head.value != it.value
                })
            });
        if has_mixed_values {
            return self
                .fail(Error::corrupt("its replicas have different values under one version"));
        }
        if matches!(step, Step::Peek | Step::Look | Step::Recheck) {
            let source = replies[if step == Step::Peek { 1 } else { self.source }].take();
            self.read = source.map(|it| (it.outcome, Rc::new(it.value)));
        }

        match step {
            Step::Start => Verdict::Going,
            Step::Peek => {
                let backups = &self.seen[1..self.holders().len()];
                // A backup may have lost a key that the head has, if its clock is ahead.
                let is_committed = backups
                    .iter()
                    .all(|it| it.found.is_some() && content(it) == content(&backups[0]));
                if is_committed && (transport.is_leased() || planted(Mistake::PeekWithoutLease)) {
                    return self.decide(call, self.seen[1], sink);
                }
                self.may_peek = false;
                Verdict::Going
            }
            Step::CachedTokens if self.backup_tokens().all(|it| it.is_claimed()) => {
                self.write(call)
            }
            Step::CachedTokens => {
                self.may_use_cached_tokens = false;
                Verdict::Going
            }
            Step::Look if self.is_agreed(call) => self.conclude(call, transport, sink),
            Step::Look if !self.may_help => self.read_around(call, &before, transport, sink),
            Step::Look => self.help(call),
            Step::Claim => self.go(Step::Recheck),
            Step::Recheck => {
                let has_value = matches!(self.read, Some((Outcome::Value(..), _)));
                // If the value came from a backup, that backup's token is no older than the look at the
                // head, so R1 forbids a copy to it. It must already hold what the head does.
                let is_mixed = content(&self.seen[self.source]) != content(&self.seen[0]);
                if self.lacks_value() && !has_value || is_mixed || self.needs_claims() {
                    reached("the head changed while it was being copied");
                    self.source = 0;
                    Verdict::Going
                } else if self.is_agreed(call) {
                    self.conclude(call, transport, sink)
                } else {
                    self.go(Step::Copy)
                }
            }
            Step::Copy => self.conclude(call, transport, sink),
            Step::Write => {
                let map = transport.map();
                let head = Some(map.node(self.holders()[0]).id);
                self.own =
                    Some(OwnWrite { content: content(&self.seen[0]), head, map: map.number });
                if self.is_agreed(call) {
                    self.conclude(call, transport, sink)
                } else {
                    self.go(Step::Copy)
                }
            }
        }
    }

    fn go(&mut self, step: Step) -> Verdict {
        self.step = step;
        Verdict::Going
    }

    /// Whether a helper would have to copy a value into a slot that is not the key's (R2).
    fn needs_claims(&self) -> bool {
        self.seen[0].found.is_some() && !self.backup_tokens().all(|it| it.is_claimed())
    }

    /// The holders differ, or agree only that the key is absent.
    fn help(&mut self, call: &Call<'_>) -> Verdict {
        let is_everywhere_absent =
            self.seen[..self.holders().len()].iter().all(|it| it.found.is_none());
        self.has_differed |= !is_everywhere_absent;
        if is_everywhere_absent {
            reached("absence was made final");
            self.go(Step::Copy)
        } else if self.needs_claims() {
            reached("a helper claimed a slot");
            self.go(Step::Claim)
        } else if planted(Mistake::CopyWithoutRecheck)
            && (!self.lacks_value() || call.kind == Kind::Get)
        {
            self.go(Step::Copy)
        } else {
            self.go(Step::Recheck)
        }
    }

    /// For a call that cannot finish the write that it has met, as a read-only client cannot. That write
    /// is not committed, so the call answers with what the backups still hold. It may do so only if
    /// two looks in a row saw the same, since the holders are not read at one moment.
    fn read_around(
        &mut self,
        call: &Call<'_>,
        before: &[Observation],
        transport: &impl ReplicaTransport,
        sink: &mut Sink<'_, '_>,
    ) -> Verdict {
        let all = &self.seen[..self.holders().len()];
        let is_still = all.iter().map(content).eq(before[..all.len()].iter().map(content));
        let mut behind = (0..all.len()).filter(|&holder| content(&all[holder]) != content(&all[0]));
        let first = behind.next().unwrap_or_default();
        let is_plain = behind.all(|holder| content(&all[holder]) == content(&all[first]));
        if is_still && self.purpose != Purpose::Call {
            return Verdict::Finished(Outcome::Rejected(None));
        } else if is_still
            && (self.placement.stage != Stage::Settled || !is_plain || self.doubt.is_some())
        {
            let why = Error::not_applied("the key has a write that this client cannot finish");
            return Verdict::Stalled(Holdup::Map, why);
        } else if replace(&mut self.source, first) != first || !is_still {
            return Verdict::Going;
        } else if self.evicts && !transport.is_leased() {
            return self.await_lease(transport);
        }
        reached("a reader went round an unfinished write");
        self.decide(call, self.seen[first], sink)
    }

    /// What the head was last seen to hold is committed.
    fn conclude(
        &mut self,
        call: &Call<'_>,
        transport: &impl ReplicaTransport,
        sink: &mut Sink<'_, '_>,
    ) -> Verdict {
        if self.evicts && !transport.is_leased() {
            return self.await_lease(transport);
        }
        self.doubt.take().inspect(|&doubt| transport.doubts().settle(call.key, doubt));
        let head = self.seen[0];
        if let Some(own) = &self.own {
            if own.head.is_none() && (own.content.is_none() || own.content != content(&head)) {
                reached("a write's head was replaced");
                return self
                    .fail(Error::not_applied("the key's node was replaced during the write"));
            }
            return Verdict::Finished(self.change.outcome(self.version));
        }
        if self.purpose != Purpose::Call && self.has_differed {
            return Verdict::Finished(Outcome::Rejected(None));
        } else if let Some(outcome) =
            rules::if_healed(call).filter(|_| self.is_healing && head.found.is_none())
        {
            return Verdict::Finished(outcome);
        }
        self.decide(call, head, sink)
    }

    /// Applies the call to what a holder has, which is committed.
    fn decide(&mut self, call: &Call<'_>, seen: Observation, sink: &mut Sink<'_, '_>) -> Verdict {
        let read = self.read.take().map(|(read, value)| (read, Rc::unwrap_or_clone(value)));
        let (read, value) = read.unwrap_or_default();
        let has_value = matches!(read, Outcome::Value(..));
        let outcome =
            match (rules::decide(call, current(&seen, has_value.then_some(&value))), seen.found) {
                (Effect::Answer(outcome), _) => outcome,
                (Effect::Describe, Some(found)) => Outcome::Described(found),
                // The holder has put the value in the call's own buffers.
                (Effect::ReturnValue, _) if !has_value => read,
                (Effect::ReturnValue, Some(found)) => deliver(call.kind, value, found, sink),
                (Effect::Change(change), found) => {
                    match (change, found) {
                        (Change::Count { sum, .. }, _) => {
                            self.derived_value =
                                Some(Rc::new(rules::decimal(sum, &mut [0; _]).into()))
                        }
                        (Change::Renew, Some(found)) => {
                            (self.version, self.derived_value) = (found.version, Some(value.into()))
                        }
                        _ => {}
                    }
                    self.change = change;
                    return self.write(call);
                }
                (effect, _) => unreachable!("what a holder has gave {effect:?}"),
            };
        Verdict::Finished(outcome)
    }

    /// Goes to the head, unless a backup has said that it could not take the write.
    fn write(&mut self, call: &Call<'_>) -> Verdict {
        match self.refusal.take().filter(|_| call.kind.writes_record()) {
            Some(error) => self.fail(error),
            None => self.go(Step::Write),
        }
    }

    /// Goes round a holder's failure where that is safe, and otherwise stalls or fails.
    fn absorb_failure(
        &mut self,
        call: &Call<'_>,
        step: Step,
        (holder, node): (usize, u64),
        error: Error,
    ) -> Verdict {
        let deletes_head = matches!(
            rules::decide(call, current(&self.seen[0], None)),
            Effect::Change(Change::Delete)
        );
        let is_helping =
            matches!(step, Step::Claim | Step::Recheck | Step::Copy) && self.own.is_none();
        match error {
            Error::MaybeApplied(_) if step == Step::Write => self.fail(error),
            Error::NotApplied(why) | Error::MaybeApplied(why) => {
                Verdict::Stalled(Holdup::Node(node), Error::NotApplied(why))
            }
            Error::Corrupt(_) | Error::BufferTooSmall { .. } if step == Step::Peek => {
                self.may_peek = false;
                Verdict::Going
            }
            Error::Corrupt(_)
                if (step, holder) == (Step::Look, 0) && call.kind.heals() && !self.is_healing =>
            {
                let refusal = self.refusal.take().filter(|_| call.kind.writes_record());
                self.is_healing = refusal.is_none();
                refusal.map_or(Verdict::Going, |it| self.fail(it))
            }
            Error::Corrupt(_)
                if holder == self.source
                    && step != Step::Write
                    && self.damaged + 1 < self.placement.members.into()
                    && self.purpose != Purpose::Compare =>
            {
                self.damaged += 1;
                self.source = self.damaged;
                Verdict::Going
            }
            // What cannot be copied can still be replaced, and a full store still deletes.
            Error::Corrupt(_) if is_helping && self.is_overwrite() => self.write(call),
            Error::Corrupt(_) | Error::Full | Error::ValueTooLarge { .. }
                if is_helping && deletes_head =>
            {
                reached("a delete went past a write that a backup had no room for");
                self.change = Change::Delete;
                self.write(call)
            }
            Error::Full | Error::ValueTooLarge { .. }
                if is_helping && !call.kind.changes_key() && self.purpose == Purpose::Call =>
            {
                self.may_help = false;
                Verdict::Going
            }
            Error::Full | Error::ValueTooLarge { .. }
                if self.purpose != Purpose::Call && holder < self.placement.members.into() =>
            {
                Verdict::Finished(Outcome::Rejected(Some(
                    self.seen[0].found.map_or(Version::NONE, |it| it.version),
                )))
            }
            error => self.fail(error),
        }
    }
}

fn current<'a>(seen: &Observation, value: Option<&'a [u8]>) -> Current<'a> {
    seen.found.map_or(Current::Absent, |it| Current::Stored {
        version: it.version,
        expiry: it.expiry,
        value,
    })
}

/// Gives the caller a value that a holder returned, with no copy if it is long and the first.
fn deliver(kind: Kind, value: Vec<u8>, found: Metadata, sink: &mut Sink<'_, '_>) -> Outcome {
    // The holder has cut a range out already, unless the task had to read the whole value.
    let kind = if value.len() == found.bytes as usize { kind } else { Kind::Get };
    if value.len() >= MOVED_BYTES
        && sink.values.is_empty()
        && matches!(kind, Kind::Get | Kind::GetPlain)
    {
        *sink.values = value;
        return Outcome::Value(0..sink.values.len(), found.version, found.expiry);
    }
    sink.deliver(kind, &value, found.version, found.expiry).unwrap_or_else(Outcome::Failed)
}
