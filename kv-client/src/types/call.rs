//! The calls of a batch.

use std::{ops::Range, slice, time::Duration};

use layouts::{Moment, Version, metrics::Operation};

use super::{Edit, Revision, Ttl};

/// Some of the buffers that come with a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Buffers(u32, u32);

/// No value is that long, and no batch has so many buffers.
fn saturated(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

impl Buffers {
    fn new(range: Range<usize>) -> Self {
        Self(saturated(range.start), saturated(range.end))
    }

    pub(crate) fn range(self) -> Range<usize> {
        self.0 as usize..self.1 as usize
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.0 < other.1 && other.0 < self.1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Get,
    /// Answers a bulk value as `Contains` would, so that it holds up no other call of its window.
    GetPlain,
    GetInto(Buffers),
    /// The bytes of the value between two offsets.
    GetRange(u32, u32),
    /// Those from an offset on, for as long as the buffers have room.
    GetRangeInto(u32, Buffers),
    Contains,
    Touch,
    Metadata,
    Delete,
    DeleteVersion(Version),
    Put,
    PutIfAbsent,
    PutOrTouch,
    CompareAndSwap(Version),
    /// The write of an update.
    IfUnchanged(Revision, Edit),
    Increment {
        by: i64,
        /// Whether the call's time to live is only for a key that has none.
        keeps_expiry: bool,
        /// Whether it stands for several increments, and `by` is their sum.
        is_merged: bool,
        /// Whether it has lost to other writers of its key before.
        is_contended: bool,
    },
    Expire,
}

/// What a call does with the value that its key holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ValueUse {
    None,
    /// It gives the value, or a part of it, to its caller.
    Returned,
    /// It decides by the value, unless that is bulk.
    Examined,
    /// It writes the value again.
    Copied,
}

/// What a call counts as, in a store that evicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    None,
    /// The key is kept for another turn.
    Read,
    /// It is also kept for the next writes, however many other keys have been read.
    Touch,
}

/// What must be known of a call before its key has been read. `protocol::op::rules` has the rest.
impl Kind {
    #[inline]
    fn increment(by: i64, keeps_expiry: bool) -> Self {
        Self::Increment { by, keeps_expiry, is_merged: false, is_contended: false }
    }

    /// Whether it stores something in a key that is absent.
    #[inline]
    pub(crate) fn creates_key(self) -> bool {
        matches!(self, Self::Put | Self::PutIfAbsent | Self::PutOrTouch | Self::Increment { .. })
    }

    #[inline]
    pub(crate) fn writes_record(self) -> bool {
        self.creates_key()
            || matches!(self, Self::CompareAndSwap(_) | Self::Expire)
            || matches!(self, Self::IfUnchanged(_, Edit::Store | Edit::Renew))
    }

    pub(crate) fn changes_key(self) -> bool {
        self.writes_record()
            || matches!(self, Self::Delete | Self::DeleteVersion(_) | Self::IfUnchanged(..))
    }

    #[inline(always)]
    pub(crate) fn is_increment(self) -> bool {
        matches!(self, Self::Increment { .. })
    }

    /// Whether it removes a damaged record. It can, because it needs nothing of the old one.
    #[inline]
    pub(crate) fn heals(self) -> bool {
        matches!(self, Self::Put | Self::Delete)
    }

    #[inline]
    pub(crate) fn value_use(self) -> ValueUse {
        match self {
            Self::Get | Self::GetPlain | Self::GetInto(_) => ValueUse::Returned,
            Self::GetRange(..) | Self::GetRangeInto(..) => ValueUse::Returned,
            Self::Increment { .. } => ValueUse::Examined,
            Self::Expire | Self::IfUnchanged(_, Edit::Renew) => ValueUse::Copied,
            Self::Contains
            | Self::Touch
            | Self::PutOrTouch
            | Self::Metadata
            | Self::Delete
            | Self::DeleteVersion(_)
            | Self::Put
            | Self::PutIfAbsent
            | Self::IfUnchanged(_, Edit::Store | Edit::Delete)
            | Self::CompareAndSwap(_) => ValueUse::None,
        }
    }

    #[inline(always)]
    pub(crate) fn usage(self) -> Usage {
        match self {
            Self::Touch | Self::PutOrTouch => Usage::Touch,
            _ if self.value_use() == ValueUse::Returned => Usage::Read,
            _ => Usage::None,
        }
    }

    /// The buffers that it fills.
    #[inline]
    pub(crate) fn buffers(self) -> Option<Buffers> {
        if let Self::GetInto(own) | Self::GetRangeInto(_, own) = self { Some(own) } else { None }
    }

    /// The same call, with these in their place.
    #[cfg(feature = "cluster")]
    pub(crate) fn with_buffers(mut self, buffers: Range<usize>) -> Self {
        if let Self::GetInto(own) | Self::GetRangeInto(_, own) = &mut self {
            *own = Buffers::new(buffers);
        }
        self
    }

    /// Its label in the metrics.
    #[inline(always)]
    pub(crate) fn label(self) -> Operation {
        match self {
            Self::Get | Self::GetPlain | Self::GetInto(_) => Operation::Get,
            Self::GetRange(..) | Self::GetRangeInto(..) => Operation::Get,
            Self::Contains | Self::Touch => Operation::Contains,
            Self::Metadata => Operation::Metadata,
            Self::Put => Operation::Put,
            Self::PutIfAbsent | Self::PutOrTouch => Operation::PutIfAbsent,
            Self::CompareAndSwap(_) | Self::IfUnchanged(_, Edit::Store) => {
                Operation::CompareAndSwap
            }
            Self::Delete | Self::DeleteVersion(_) | Self::IfUnchanged(_, Edit::Delete) => {
                Operation::Delete
            }
            Self::Increment { .. } => Operation::Increment,
            Self::Expire | Self::IfUnchanged(_, Edit::Renew) => Operation::Expire,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Value<'a> {
    Whole(&'a [u8]),
    Parts(&'a [&'a [u8]]),
}

impl<'a> Value<'a> {
    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Whole(value) => value.len(),
            Self::Parts(parts) => parts.iter().fold(0, |sum, it| it.len().saturating_add(sum)),
        }
    }

    pub(crate) fn parts(&self) -> &[&'a [u8]] {
        match self {
            Self::Whole(value) => slice::from_ref(value),
            Self::Parts(parts) => parts,
        }
    }
}

/// One call for [`Client::batch`](crate::Client::batch). Each does what the client's method of the
/// same name does.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub(crate) kind: Kind,
    pub(crate) key: &'a [u8],
    pub(crate) value: Value<'a>,
    pub(crate) ttl: Ttl,
}

impl<'a> Call<'a> {
    pub(crate) fn until(self, expiry: Moment) -> Self {
        Self { ttl: Ttl::At(expiry), ..self }
    }

    #[inline(always)]
    pub(crate) fn new(kind: Kind, key: &'a [u8], value: &'a [u8]) -> Self {
        Self { kind, key, value: Value::Whole(value), ttl: Ttl::Unset }
    }

    /// Replies [`Reply::Value`](crate::Reply::Value) or `Missing`.
    #[inline]
    pub fn get(key: &'a [u8]) -> Self {
        Self::new(Kind::Get, key, &[])
    }

    /// Like [`Call::get`], but replies `Present` for a value that moves in steps, which is never one of under
    /// 64 KiB and always one of over 128 KiB. So the batch stays quick, and its replies small.
    #[inline]
    #[doc(hidden)]
    pub fn get_small(key: &'a [u8]) -> Self {
        Self::new(Kind::GetPlain, key, &[])
    }

    /// Spreads the value over these of the buffers that are given to
    /// [`Client::batch_into`](crate::Client::batch_into). Replies `Filled` or `Missing`.
    #[inline]
    pub fn get_into(key: &'a [u8], buffers: Range<usize>) -> Self {
        Self::new(Kind::GetInto(Buffers::new(buffers)), key, &[])
    }

    /// Replies `Value` or `Missing`.
    pub fn get_range(key: &'a [u8], range: Range<usize>) -> Self {
        Self::new(Kind::GetRange(saturated(range.start), saturated(range.end)), key, &[])
    }

    /// Like [`Call::get_into`], for the value's bytes from `start` on, and no more than the buffers hold.
    pub fn get_range_into(key: &'a [u8], start: usize, buffers: Range<usize>) -> Self {
        Self::new(Kind::GetRangeInto(saturated(start), Buffers::new(buffers)), key, &[])
    }

    /// Replies `Present` or `Missing`.
    #[inline]
    pub fn contains(key: &'a [u8]) -> Self {
        Self::new(Kind::Contains, key, &[])
    }

    /// Replies `Present` or `Missing`.
    #[inline]
    pub fn touch(key: &'a [u8]) -> Self {
        Self::new(Kind::Touch, key, &[])
    }

    /// Replies `Described` or `Missing`.
    #[inline]
    pub fn metadata(key: &'a [u8]) -> Self {
        Self::new(Kind::Metadata, key, &[])
    }

    /// Replies `Written`.
    #[inline]
    pub fn put(key: &'a [u8], value: &'a [u8]) -> Self {
        Self::new(Kind::Put, key, value)
    }

    /// Replies `Written` or `Rejected`.
    #[inline]
    pub fn put_if_absent(key: &'a [u8], value: &'a [u8]) -> Self {
        Self::new(Kind::PutIfAbsent, key, value)
    }

    /// Replies `Written` or `Rejected`.
    #[inline]
    pub fn put_or_touch(key: &'a [u8], value: &'a [u8]) -> Self {
        Self::new(Kind::PutOrTouch, key, value)
    }

    /// Replies `Written` or `Rejected`.
    #[inline]
    pub fn compare_and_swap(key: &'a [u8], version: Version, value: &'a [u8]) -> Self {
        Self::new(Kind::CompareAndSwap(version), key, value)
    }

    /// Replies `Deleted` or `Missing`.
    #[inline]
    pub fn delete(key: &'a [u8]) -> Self {
        Self::new(Kind::Delete, key, &[])
    }

    /// Replies `Deleted` or `Rejected`.
    #[inline]
    pub fn delete_version(key: &'a [u8], version: Version) -> Self {
        Self::new(Kind::DeleteVersion(version), key, &[])
    }

    /// Replies `Counted`.
    #[inline]
    pub fn increment(key: &'a [u8], by: i64) -> Self {
        Self::new(Kind::increment(by, false), key, &[])
    }

    /// Replies `Counted`.
    #[inline]
    pub fn increment_within(key: &'a [u8], by: i64, window: Duration) -> Self {
        Self::new(Kind::increment(by, true), key, &[]).ttl(window)
    }

    /// Replies `Present` or `Missing`.
    #[inline]
    pub fn expire(key: &'a [u8], ttl: impl Into<Option<Duration>>) -> Self {
        Self::new(Kind::Expire, key, &[]).ttl(ttl)
    }

    /// Gives what this call stores a time to live.
    #[inline]
    #[must_use]
    pub fn ttl(self, ttl: impl Into<Option<Duration>>) -> Self {
        Self { ttl: Ttl::new(ttl.into()), ..self }
    }

    /// Has this call store these parts, one after another, in place of its value.
    #[inline]
    #[must_use]
    pub fn parts(self, parts: &'a [&'a [u8]]) -> Self {
        Self { value: Value::Parts(parts), ..self }
    }

    /// The call with a handle's time to live, if it is a write that has none of its own.
    #[inline(always)]
    pub(crate) fn or_ttl(self, ttl: Ttl) -> Self {
        let is_set = self.ttl != Ttl::Unset || matches!(self.kind, Kind::Expire);
        if is_set { self } else { Self { ttl, ..self } }
    }
}

/// A copy of a call that owns its bytes.
#[derive(Clone, Debug)]
pub struct OwnedCall {
    shell: Call<'static>,
    key_bytes: usize,
    /// The key, then the value.
    bytes: Vec<u8>,
}

impl OwnedCall {
    /// Copies a call.
    pub fn new(call: &Call<'_>) -> Self {
        let mut bytes = Vec::with_capacity(call.key.len() + call.value.len());
        [call.key].iter().chain(call.value.parts()).for_each(|it| bytes.extend_from_slice(it));
        let shell = Call { ttl: call.ttl, ..Call::new(call.kind, &[], &[]) };
        Self { shell, key_bytes: call.key.len(), bytes }
    }

    /// The call again.
    pub fn call(&self) -> Call<'_> {
        let (key, value) = self.bytes.split_at(self.key_bytes);
        Call { key, value: Value::Whole(value), ..self.shell }
    }
}
