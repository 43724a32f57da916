//! What a task makes of the reports of one step.

use std::mem::{replace, take};

use fabric::hooks::{Mistake, planted, reached};
use layouts::Version;
use membership::{MOST_HOLDERS, Stage};

use super::{Own, Step, Task, Verdict, content, unleased};
use crate::{
    Call, Error,
    cluster::{
        Fleet,
        order::{MOVED_BYTES, Report},
    },
    protocol::{Outcome, Sighting, Sink, absent, add},
    types::{Kind, Ttl},
};

/// By the position of each one's holder.
pub type Reports<'a> = [Option<&'a mut Report>; MOST_HOLDERS];

impl Task {
    pub fn absorb(
        &mut self,
        call: &Call<'_>,
        mut reports: Reports<'_>,
        fleet: &impl Fleet,
        sink: &mut Sink<'_, '_>,
    ) -> Verdict {
        let (step, before) = (replace(&mut self.step, Step::Start), self.seen);
        let (mut failure, mut is_rejected) = (None, false);
        for (at, report) in reports.iter_mut().enumerate() {
            let Some(report) = report else { continue };
            self.may_help &= report.may_write;
            if !report.may_write && call.kind.changes_key() {
                return self.fail(Error::read_only());
            }
            match &report.outcome {
                Outcome::Failed(error) => _ = failure.get_or_insert((at, error.clone())),
                Outcome::Rejected(_) => is_rejected = true,
                _ => self.seen[at] = report.sighting,
            }
        }
        if matches!(step, Step::Recall | Step::Look) {
            self.refusal = reports.iter_mut().flatten().find_map(|it| it.refusal.take());
        }
        if let Some((at, error)) = failure {
            self.seen = before;
            return self.absorb_failure(call, step, at, error);
        } else if is_rejected {
            reached("a replica had changed");
            self.rejections += 1;
            return Verdict::Going;
        }
        let has_mixed_values = matches!(call.kind, Kind::Reconcile { compares: true })
            && step == Step::Look
            && reports.iter().flatten().any(|it| {
                reports[0].as_ref().is_some_and(|head| {
                    content(&head.sighting) == content(&it.sighting) && head.value != it.value
                })
            });
        if has_mixed_values {
            return self
                .fail(Error::corrupt("its replicas have different values under one version"));
        }
        if matches!(step, Step::Peek | Step::Look | Step::Recheck) {
            let source = reports[if step == Step::Peek { 1 } else { self.source }].take();
            self.read = source.map(|it| (take(&mut it.outcome), take(&mut it.value)));
        }

        match step {
            Step::Start => Verdict::Going,
            Step::Peek => {
                let backups = &self.seen[1..self.holders().len()];
                // A backup may have lost a key that the head has, if its clock is ahead.
                let is_committed = backups
                    .iter()
                    .all(|it| it.found.is_some() && content(it) == content(&backups[0]));
                if is_committed && (fleet.is_leased() || planted(Mistake::PeekWithoutLease)) {
                    return self.answer(call, self.seen[1], sink);
                }
                self.may_peek = false;
                Verdict::Going
            }
            Step::Recall if self.places().all(|it| it.is_claimed()) => self.write(call),
            Step::Recall => {
                self.may_recall = false;
                Verdict::Going
            }
            Step::Look if self.is_agreed(call) => self.conclude(call, fleet, sink),
            Step::Look if !self.may_help => self.observe(call, &before, fleet, sink),
            Step::Look => self.help(call),
            Step::Claim => self.go(Step::Recheck),
            Step::Recheck => {
                let has_value = matches!(self.read, Some((Outcome::Value(..), _)));
                // A backup that the value came from was seen no earlier than the head, and cannot be swapped.
                let is_mixed = content(&self.seen[self.source]) != content(&self.seen[0]);
                if self.lacks_value() && !has_value || is_mixed || self.needs_claims() {
                    reached("the head changed while it was being copied");
                    self.source = 0;
                    Verdict::Going
                } else if self.is_agreed(call) {
                    self.conclude(call, fleet, sink)
                } else {
                    self.go(Step::Copy)
                }
            }
            Step::Copy => self.conclude(call, fleet, sink),
            Step::Write => {
                let map = fleet.map();
                let head = Some(map.node(self.holders()[0]).id);
                self.own = Some(Own { content: content(&self.seen[0]), head, map: map.number });
                if self.is_agreed(call) {
                    self.conclude(call, fleet, sink)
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

    fn needs_claims(&self) -> bool {
        self.seen[0].found.is_some() && !self.places().all(|it| it.is_claimed())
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

    /// For a call that cannot finish the write that it has met: what is committed meanwhile.
    fn observe(
        &mut self,
        call: &Call<'_>,
        before: &[Sighting],
        fleet: &impl Fleet,
        sink: &mut Sink<'_, '_>,
    ) -> Verdict {
        let all = &self.seen[..self.holders().len()];
        let is_still = all.iter().map(content).eq(before[..all.len()].iter().map(content));
        let mut behind = (0..all.len()).filter(|&at| content(&all[at]) != content(&all[0]));
        let first = behind.next().unwrap_or_default();
        let is_plain = behind.all(|at| content(&all[at]) == content(&all[first]));
        if is_still && matches!(call.kind, Kind::Reconcile { .. }) {
            return Verdict::Finished(Outcome::Rejected(None));
        } else if is_still
            && (self.placement.stage != Stage::Settled || !is_plain || self.doubt.is_some())
        {
            return Verdict::Stalled(Error::not_applied(
                "the key has a write that this client cannot finish",
            ));
        } else if replace(&mut self.source, first) != first || !is_still {
            return Verdict::Going;
        } else if self.evicts && !fleet.is_leased() {
            return Verdict::Stalled(unleased());
        }
        reached("a reader went round an unfinished write");
        self.answer(call, self.seen[first], sink)
    }

    /// What the head was last seen to hold is committed.
    fn conclude(
        &mut self,
        call: &Call<'_>,
        fleet: &impl Fleet,
        sink: &mut Sink<'_, '_>,
    ) -> Verdict {
        if self.evicts && !fleet.is_leased() {
            return Verdict::Stalled(unleased());
        }
        self.doubt.take().inspect(|&doubt| fleet.doubts().settle(call.key, doubt));
        let head = self.seen[0];
        if let Some(own) = &self.own {
            if own.head.is_none() && (own.content.is_none() || own.content != content(&head)) {
                reached("a write's head was replaced");
                return self
                    .fail(Error::not_applied("the key's node was replaced during the write"));
            }
            return Verdict::Finished(match call.kind {
                Kind::Delete | Kind::DeleteVersion(_) => Outcome::Deleted,
                Kind::Increment { .. } => Outcome::Counted(self.sum, self.version),
                Kind::Expire => Outcome::Present(self.version),
                _ => Outcome::Written(self.version),
            });
        }
        match (call.kind, head.found) {
            (Kind::Reconcile { .. }, _) if self.has_differed => {
                return Verdict::Finished(Outcome::Rejected(None));
            }
            (kind, _) if !kind.changes_key() => return self.answer(call, head, sink),
            (Kind::Put, _) | (Kind::PutIfAbsent, None) | (Kind::Delete, Some(_)) => {}
            (Kind::CompareAndSwap(it) | Kind::DeleteVersion(it), Some(found))
                if it == found.version => {}
            (Kind::Increment { by, .. }, None) => self.set_sum(by),
            (Kind::Delete, None) if self.is_mending => return Verdict::Finished(Outcome::Deleted),
            (_, None) => return Verdict::Finished(absent(call)),
            (Kind::Increment { by, .. }, Some(found)) => {
                let value = self.read.as_ref().filter(|it| matches!(it.0, Outcome::Value(..)));
                match add(value.map(|it| &it.1[..]), by) {
                    Ok(sum) => self.set_sum(sum),
                    Err(error) => return self.fail(error),
                }
                if call.keeps(found.expiry) {
                    self.ttl = Ttl::At(found.expiry);
                }
            }
            (Kind::Expire, Some(found)) => {
                (self.version, self.derived) =
                    (found.version, self.read.take().unwrap_or_default().1);
            }
            (_, Some(found)) => return Verdict::Finished(Outcome::Rejected(Some(found.version))),
        }
        self.write(call)
    }

    fn set_sum(&mut self, sum: i64) {
        (self.sum, self.derived) = (sum, sum.to_string().into_bytes());
    }

    fn write(&mut self, call: &Call<'_>) -> Verdict {
        match self.refusal.take().filter(|_| call.kind.writes_record()) {
            Some(error) => self.fail(error),
            None => self.go(Step::Write),
        }
    }

    /// Ends a read with what a holder has.
    fn answer(&mut self, call: &Call<'_>, seen: Sighting, sink: &mut Sink<'_, '_>) -> Verdict {
        let (outcome, value) = self.read.take().unwrap_or_default();
        let Some(found) = seen.found else { return Verdict::Finished(Outcome::Missing) };
        Verdict::Finished(match (call.kind, outcome) {
            (Kind::Metadata, _) => Outcome::Described(found),
            (Kind::GetInto(own), Outcome::Value(..)) => {
                sink.fill(own, &value, found.version).unwrap_or_else(Outcome::Failed)
            }
            (Kind::Get | Kind::GetPlain, Outcome::Value(..))
                if value.len() >= MOVED_BYTES && sink.values.is_empty() =>
            {
                *sink.values = value;
                Outcome::Value(0..sink.values.len(), found.version, found.expiry)
            }
            (Kind::Get | Kind::GetPlain, Outcome::Value(..)) => {
                sink.append(&value, found.version, found.expiry)
            }
            (Kind::GetInto(_), filled) => filled,
            _ => Outcome::Present(found.version),
        })
    }

    fn absorb_failure(&mut self, call: &Call<'_>, step: Step, at: usize, error: Error) -> Verdict {
        let removes = matches!(call.kind, Kind::Delete)
            || matches!((call.kind, self.seen[0].found), (Kind::DeleteVersion(it), Some(found)) if it == found.version);
        let is_helping =
            matches!(step, Step::Claim | Step::Recheck | Step::Copy) && self.own.is_none();
        match error {
            Error::MaybeApplied(_) if step == Step::Write => self.fail(error),
            Error::NotApplied(why) | Error::MaybeApplied(why) => {
                Verdict::Stalled(Error::NotApplied(why))
            }
            Error::Corrupt(_) | Error::BufferTooSmall { .. } if step == Step::Peek => {
                self.may_peek = false;
                Verdict::Going
            }
            Error::Corrupt(_)
                if (step, at) == (Step::Look, 0)
                    && matches!(call.kind, Kind::Put | Kind::Delete)
                    && !self.is_mending =>
            {
                let refusal = self.refusal.take().filter(|_| call.kind == Kind::Put);
                self.is_mending = refusal.is_none();
                refusal.map_or(Verdict::Going, |it| self.fail(it))
            }
            Error::Corrupt(_)
                if at == self.source
                    && step != Step::Write
                    && self.damaged + 1 < self.placement.members.into()
                    && call.kind != (Kind::Reconcile { compares: true }) =>
            {
                self.damaged += 1;
                self.source = self.damaged;
                Verdict::Going
            }
            // What cannot be copied can still be replaced, and a full store still deletes.
            Error::Corrupt(_) if is_helping && call.kind == Kind::Put => self.write(call),
            Error::Corrupt(_) | Error::Full | Error::ValueTooLarge { .. }
                if is_helping && removes && self.seen[0].found.is_some() =>
            {
                reached("a delete went past a write that a backup had no room for");
                self.write(call)
            }
            Error::Full | Error::ValueTooLarge { .. }
                if is_helping
                    && !call.kind.changes_key()
                    && !matches!(call.kind, Kind::Reconcile { .. }) =>
            {
                self.may_help = false;
                Verdict::Going
            }
            Error::Full | Error::ValueTooLarge { .. }
                if matches!(call.kind, Kind::Reconcile { .. })
                    && at < self.placement.members.into() =>
            {
                Verdict::Finished(Outcome::Rejected(Some(
                    self.seen[0].found.map_or(Version::NONE, |it| it.version),
                )))
            }
            error => self.fail(error),
        }
    }
}
