//! What each step of a task asks of each holder. The head is holder 0.

use std::rc::Rc;

use super::{Purpose, Step, Task, content};
use crate::{
    Call,
    cluster::protocol::{
        batch::Request,
        replica::{Action, Swap},
    },
    protocol::{index::Needs, op::rules::Change},
    types::{Kind, ValueUse},
};

impl Task {
    pub fn request<'a>(&self, call: &Call<'a>, holder: usize) -> Option<Request<'a>> {
        let (key, token, is_backup) = (call.key, self.seen[holder].token, holder > 0);
        let upcoming_write =
            Some(*call).filter(|it| is_backup && it.kind.changes_key() && self.own.is_none());
        let swap = |call, swap| Request::new(call, Action::Swap(token, swap));
        let put = Call { value: call.value, ..Call::put(key, &[]) };
        match self.step {
            Step::Start => None,
            Step::Peek => is_backup.then(|| self.read(call, holder, 1)),
            Step::CachedTokens => is_backup.then(|| Request {
                action: None,
                upcoming_write,
                ..self.probe(call, holder)
            }),
            Step::Look => Some(Request { upcoming_write, ..self.read(call, holder, self.source) }),
            Step::Claim => {
                (is_backup && !token.is_claimed()).then(|| swap(Call::put(key, &[]), Swap::Claim))
            }
            Step::Recheck if holder == self.source && self.lacks_value() => {
                Some(plain_read(Kind::Get, key))
            }
            Step::Recheck => (!is_backup).then(|| self.probe(call, holder)),
            Step::Copy if !is_backup || !self.must_change(call, holder) => None,
            Step::Copy => Some(match content(&self.seen[0]) {
                None => swap(Call::delete(key), Swap::Remove),
                Some((version, expiry)) => {
                    let value = match &self.read {
                        Some((_, value)) if self.lacks_value() => Some(value.clone()),
                        _ => self.own_value(),
                    };
                    Request { value, ..swap(put.until(expiry), Swap::Store(version)) }
                }
            }),
            Step::Write if is_backup => None,
            Step::Write => {
                let put = Call { ttl: self.change.ttl(call), ..put };
                let request = match self.change {
                    Change::Overwrite => Request::new(put, Action::Overwrite(self.version)),
                    change if change.writes_record() => swap(put, Swap::Store(self.version)),
                    _ => swap(Call::delete(key), Swap::Remove),
                };
                Some(Request { begins_write: true, value: self.own_value(), ..request })
            }
        }
    }

    /// Reads as much of the value as the task needs from `source`, and only the metadata of any other.
    fn read<'a>(&self, call: &Call<'a>, holder: usize, source: usize) -> Request<'a> {
        let kind = match call.kind.value_use() {
            _ if self.purpose == Purpose::Compare => Kind::Get,
            _ if self.own.is_some() || holder != source => return self.probe(call, holder),
            ValueUse::None => return self.probe(call, holder),
            ValueUse::Returned => call.kind,
            ValueUse::Examined => Kind::GetPlain,
            ValueUse::Copied => Kind::Get,
        };
        plain_read(kind, call.key)
    }

    /// Reads the key's metadata and its token.
    fn probe<'a>(&self, call: &Call<'a>, holder: usize) -> Request<'a> {
        let needs = Needs {
            // Each replica evicts by itself, so a read must count as a use on all of them.
            usage: call.kind.usage(),
            // A damaged backup is copied again, but the head's record is the key's value.
            healing: holder > 0 || self.is_healing,
            cached_slot: call.kind.changes_key(),
            ..Needs::of(Kind::Metadata)
        };
        Request::new(Call::metadata(call.key), Action::Read(needs))
    }

    /// The value that it writes, unless that is its call's.
    fn own_value(&self) -> Option<Rc<Vec<u8>>> {
        self.derived_value
            .clone()
            .filter(|_| matches!(self.change, Change::Count { .. } | Change::Renew))
    }
}

fn plain_read(kind: Kind, key: &[u8]) -> Request<'_> {
    Request::new(Call::new(kind, key, &[]), Action::Read(Needs::of(kind)))
}
