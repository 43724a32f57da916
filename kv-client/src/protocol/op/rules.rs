//! What each kind of call means. One node and a cluster both decide by [`decide`], which is pure.

use std::io::Write;

use layouts::{Moment, Version};

use super::{holdup::Holdup, merge, outcome::Outcome};
use crate::{
    Call, Error, Revision,
    types::{Edit, Kind, Ttl},
};

/// What a key holds, as far as the caller has looked.
#[derive(Clone, Copy, Debug)]
pub enum Current<'a> {
    /// No record, or one that is deleted or has expired.
    Absent,
    /// The key's slot is live, and its record has not been read.
    Unread,
    Stored {
        version: Version,
        expiry: Moment,
        /// None if the value is bulk. It is read only for a kind whose [`Kind::value_use`] asks for it,
        /// and for any other it means nothing.
        value: Option<&'a [u8]>,
    },
}

/// What a call does to its key.
#[derive(Debug)]
pub enum Effect {
    /// It cannot tell until the record has been read.
    ReadRecord,
    /// It changes nothing, and comes to this.
    Answer(Outcome),
    /// It changes nothing, and returns the value.
    ReturnValue,
    /// It changes nothing, and returns the record's metadata.
    Describe,
    /// It makes this change, if the key has not changed meanwhile.
    Change(Change),
}

/// A change to a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// Stores the call's value, whatever the key holds.
    Overwrite,
    /// Stores the call's value, on a condition that has been seen to hold.
    Store,
    /// Stores this sum as decimal text. The key had this expiry.
    Count { sum: i64, old_expiry: Moment },
    /// Stores the same value and version again, with the call's time to live.
    Renew,
    /// Deletes a record that has been read.
    Delete,
    /// Deletes whatever the key holds. If that turns out to have expired, the key was absent.
    DeleteUnread,
}

/// What a call does to a key that holds this.
#[inline(always)]
pub fn decide(call: &Call<'_>, current: Current<'_>) -> Effect {
    use Current::{Absent, Stored, Unread};
    use Effect::{Answer, Change as Make};
    match (call.kind, current) {
        (Kind::Put, _) => Make(Change::Overwrite),
        (Kind::Delete, Unread) => Make(Change::DeleteUnread),
        (_, Unread) => Effect::ReadRecord,

        (Kind::PutIfAbsent | Kind::PutOrTouch, Absent) => Make(Change::Store),
        (Kind::Increment { by, .. }, Absent) => {
            Make(Change::Count { sum: by, old_expiry: Moment::NEVER })
        }
        (_, Absent) => Answer(if_absent(call)),

        (Kind::Contains | Kind::Touch, Stored { version, .. })
        | (Kind::GetPlain, Stored { version, value: None, .. }) => {
            Answer(Outcome::Present(version))
        }
        (Kind::Get | Kind::GetPlain | Kind::GetInto(_), Stored { .. })
        | (Kind::GetRange(..) | Kind::GetRangeInto(..), Stored { .. }) => Effect::ReturnValue,
        (Kind::Metadata, Stored { .. }) => Effect::Describe,
        (Kind::Delete, Stored { .. }) => Make(Change::Delete),
        (Kind::DeleteVersion(it), Stored { version, .. }) if it == version => Make(Change::Delete),
        (Kind::CompareAndSwap(it), Stored { version, .. }) if it == version => Make(Change::Store),
        (Kind::IfUnchanged(it, edit), Stored { version, expiry, .. })
            if it == Revision::of(version, expiry) =>
        {
            Make(match edit {
                Edit::Store => Change::Store,
                Edit::Renew => Change::Renew,
                Edit::Delete => Change::Delete,
            })
        }
        (
            Kind::PutIfAbsent
            | Kind::PutOrTouch
            | Kind::CompareAndSwap(_)
            | Kind::DeleteVersion(_)
            | Kind::IfUnchanged(..),
            Stored { version, .. },
        ) => Answer(Outcome::Rejected(Some(version))),
        (Kind::Expire, Stored { .. }) => Make(Change::Renew),
        (Kind::Increment { by, is_merged, .. }, Stored { expiry, value, .. }) => {
            match add(value, by) {
                sum if is_merged && merge::may_overflow(&sum) => {
                    Answer(Outcome::PutOff(Holdup::Overflow))
                }
                Ok(sum) => Make(Change::Count { sum, old_expiry: expiry }),
                Err(error) => Answer(Outcome::Failed(error)),
            }
        }
    }
}

/// What a call comes to that stores nothing in an absent key.
#[inline]
pub fn if_absent(call: &Call<'_>) -> Outcome {
    match call.kind {
        Kind::CompareAndSwap(_) | Kind::DeleteVersion(_) | Kind::IfUnchanged(..) => {
            Outcome::Rejected(None)
        }
        _ => Outcome::Missing,
    }
}

/// What a call comes to once it has removed its key's damaged record, unless it has more to do.
pub fn if_healed(call: &Call<'_>) -> Option<Outcome> {
    (call.kind == Kind::Delete).then_some(Outcome::Deleted)
}

fn add(value: Option<&[u8]>, by: i64) -> Result<i64, Error> {
    let number = value.and_then(|it| str::from_utf8(it).ok()?.parse::<i64>().ok());
    number.ok_or(Error::NotANumber)?.checked_add(by).ok_or(Error::Overflow)
}

/// The value of a [`Change::Count`].
pub fn decimal(number: i64, digits: &mut [u8; 20]) -> &[u8] {
    let mut rest = &mut digits[..];
    write!(rest, "{number}").expect("20 bytes hold any i64");
    let unused = rest.len();
    &digits[..digits.len() - unused]
}

impl Change {
    #[inline(always)]
    pub fn writes_record(self) -> bool {
        match self {
            Self::Overwrite | Self::Store | Self::Count { .. } | Self::Renew => true,
            Self::Delete | Self::DeleteUnread => false,
        }
    }

    /// The time to live of the record that it writes. An increment keeps the key's expiry, unless it
    /// was given a time to live that is to replace it.
    #[inline(always)]
    pub fn ttl(self, call: &Call<'_>) -> Ttl {
        match (self, call.kind) {
            (Self::Count { old_expiry, .. }, Kind::Increment { keeps_expiry, .. })
                if old_expiry != Moment::NEVER && (keeps_expiry || call.ttl == Ttl::Unset) =>
            {
                Ttl::At(old_expiry)
            }
            _ => call.ttl,
        }
    }

    /// What the call comes to once the change is made, and any record has this version.
    #[inline(always)]
    pub fn outcome(self, version: Version) -> Outcome {
        match self {
            Self::Overwrite | Self::Store => Outcome::Written(version),
            Self::Count { sum, .. } => Outcome::Counted(sum, version),
            Self::Renew => Outcome::Present(version),
            Self::Delete | Self::DeleteUnread => Outcome::Deleted,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The lookup and the cluster act on these properties before they ask [`decide`].
    #[test]
    fn what_each_kind_declares_is_what_its_rules_do() {
        let (key, version) = (b"key", Version::from(7));
        let stored = Current::Stored { version, expiry: Moment::NEVER, value: Some(b"1") };
        let edit =
            |it| Call::new(Kind::IfUnchanged(Revision::of(version, Moment::NEVER), it), key, b"");
        for call in [
            edit(Edit::Store),
            edit(Edit::Renew),
            edit(Edit::Delete),
            Call::get(key),
            Call::get_into(key, 0..1),
            Call::get_range(key, 0..1),
            Call::get_range_into(key, 0, 0..1),
            Call::contains(key),
            Call::touch(key),
            Call::put_or_touch(key, b""),
            Call::metadata(key),
            Call::put(key, b""),
            Call::put_if_absent(key, b""),
            Call::compare_and_swap(key, version, b""),
            Call::delete(key),
            Call::delete_version(key, version),
            Call::increment(key, 1),
            Call::increment_within(key, 1, Duration::MAX),
            Call::expire(key, None),
        ] {
            let change = |current| match decide(&call, current) {
                Effect::Change(change) => Some(change),
                _ => None,
            };
            let any = change(stored).or(change(Current::Absent));
            assert_eq!(call.kind.creates_key(), change(Current::Absent).is_some(), "{call:?}");
            assert_eq!(call.kind.changes_key(), any.is_some(), "{call:?}");
            assert_eq!(
                call.kind.writes_record(),
                any.is_some_and(Change::writes_record),
                "{call:?}"
            );
            assert_eq!(call.kind.heals(), change(Current::Unread).is_some(), "{call:?}");
        }
    }
}
