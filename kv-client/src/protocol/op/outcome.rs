//! What calls come to, and where the values that they read go.

use std::ops::Range;

use fabric::Cost;
use layouts::{Moment, Version};

use super::holdup::Holdup;
use crate::{
    Error, Metadata,
    protocol::large::scatter,
    types::{Buffers, Kind},
};

/// What a call came to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Outcome {
    /// It has changed nothing, and is still to be done.
    #[default]
    Pending,
    /// The value is this range of the window's values, and has this expiry.
    Value(Range<usize>, Version, Moment),
    /// The value is this many bytes of the call's own buffers.
    Filled(usize, Version),
    Present(Version),
    Described(Metadata),
    Missing,
    Written(Version),
    Deleted,
    Rejected(Option<Version>),
    Counted(i64, Version),
    Failed(Error),
    /// It has changed nothing, and is to be made again in a later window. So are the later calls of
    /// this window on its key.
    PutOff(Holdup),
}

impl Outcome {
    /// Whether the call is still to be done.
    #[inline]
    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Pending)
    }

    /// It, with a copy of any value that it names among a window's values.
    pub fn to_answer(&self, values: &[u8]) -> Result<(Self, Vec<u8>), Error> {
        match *self {
            Self::Failed(ref error) => Err(error.clone()),
            Self::Value(ref range, version, expiry) => {
                Ok((Self::Value(0..range.len(), version, expiry), values[range.clone()].to_vec()))
            }
            _ => Ok((self.clone(), Vec::new())),
        }
    }

    /// Why the call was put off, if it was.
    #[inline]
    pub fn holdup(&self) -> Option<Holdup> {
        if let Self::PutOff(holdup) = *self { Some(holdup) } else { None }
    }
}

/// A call's outcome, and what it posted to get there.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct CallResult {
    pub outcome: Outcome,
    pub cost: Cost,
}

impl CallResult {
    /// The result of a call that has not begun.
    pub const PENDING: Self = Self { outcome: Outcome::Pending, cost: Cost::new(0, 0, 0) };
}

/// Where a window's calls put the values that they read.
#[derive(Debug)]
pub struct Sink<'a, 'b> {
    /// Those of calls with no buffers of their own, one after another.
    pub values: &'a mut Vec<u8>,
    /// The buffers that calls name.
    pub buffers: &'a mut [&'b mut [u8]],
}

impl<'a, 'b> Sink<'a, 'b> {
    /// One with no buffers.
    #[inline(always)]
    pub fn new(values: &'a mut Vec<u8>) -> Self {
        Self { values, buffers: &mut [] }
    }

    #[inline(always)]
    pub(crate) fn append(&mut self, value: &[u8], version: Version, expiry: Moment) -> Outcome {
        let start = self.values.len();
        self.values.extend_from_slice(value);
        Outcome::Value(start..self.values.len(), version, expiry)
    }

    /// Puts a value where a call of this kind wants it.
    #[inline(always)]
    pub(crate) fn deliver(
        &mut self,
        kind: Kind,
        value: &[u8],
        version: Version,
        expiry: Moment,
    ) -> Result<Outcome, Error> {
        match kind {
            Kind::Get | Kind::GetPlain => Ok(self.append(value, version, expiry)),
            _ => self.deliver_part(kind, value, version, expiry),
        }
    }

    fn deliver_part(
        &mut self,
        kind: Kind,
        value: &[u8],
        version: Version,
        expiry: Moment,
    ) -> Result<Outcome, Error> {
        let part = &value[self.wanted(kind, value.len())?];
        let Some(own) = kind.buffers() else { return Ok(self.append(part, version, expiry)) };
        scatter(part, self.own_buffers(own), 0);
        Ok(Outcome::Filled(part.len(), version))
    }

    pub(crate) fn own_buffers(&mut self, own: Buffers) -> &mut [&'b mut [u8]] {
        self.buffers.get_mut(own.range()).unwrap_or_default()
    }

    /// Which bytes a call wants of a value of this length, if it has room for them.
    pub(crate) fn wanted(&mut self, kind: Kind, needed: usize) -> Result<Range<usize>, Error> {
        let own = kind.buffers().map(|it| &*self.own_buffers(it)).unwrap_or_default();
        let capacity: usize = own.iter().map(|it| it.len()).sum();
        let (start, end) = match kind {
            Kind::GetInto(_) if capacity < needed => {
                return Err(Error::BufferTooSmall { needed, capacity });
            }
            Kind::GetRange(start, end) => (start as usize, end.max(start) as usize),
            Kind::GetRangeInto(start, _) => {
                (start as usize, capacity.saturating_add(start as usize))
            }
            _ => (0, needed),
        };
        Ok(start.min(needed)..end.min(needed))
    }
}
