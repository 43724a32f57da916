//! What calls come to, and where the values that they read go.

use std::ops::Range;

use fabric::Cost;
use layouts::{Moment, Version};

use super::holdup::Holdup;
use crate::{
    Error, Metadata,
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
            Kind::GetInto(own) => self.fill(own, value, version),
            _ => Ok(self.append(value, version, expiry)),
        }
    }

    fn fill(&mut self, own: Buffers, value: &[u8], version: Version) -> Result<Outcome, Error> {
        let mut rest = value;
        for buffer in self.buffers_for(own, value.len())? {
            let part;
            (part, rest) = rest.split_at(rest.len().min(buffer.len()));
            buffer[..part.len()].copy_from_slice(part);
        }
        Ok(Outcome::Filled(value.len(), version))
    }

    /// A call's own buffers, if they hold a value of this length.
    pub(super) fn buffers_for(
        &mut self,
        own: Buffers,
        needed: usize,
    ) -> Result<&mut [&'b mut [u8]], Error> {
        let buffers = self.buffers.get_mut(own.range()).unwrap_or_default();
        match buffers.iter().map(|it| it.len()).sum() {
            capacity if capacity < needed => Err(Error::BufferTooSmall { needed, capacity }),
            _ => Ok(buffers),
        }
    }
}
