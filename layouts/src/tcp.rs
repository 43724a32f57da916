//! The frames of a `tcp` lane: one request for each batch, then one reply.
//!
//! ```text
//! request  | list bytes u32 | data bytes u32 | list of verbs | the data of each WRITE |
//! verb     | kind u32 | bytes u32 | address u64 |, and for a CAS | expected u64 | new u64 |
//! reply    | status u32 | data bytes u32 | the result of each READ and CAS |
//! ```
//!
//! Each verb's data is [`padded`] as in a batch's buffer, so a client sends and receives in place.
//! A [`Reply::Refused`] is the last, and needs no request.
//! A touch or a mark has its byte in place of a length, and no data. Only region format 2 has marks.
//!
//! A **stream** is a request of only READs or only WRITEs, of any bytes. Its data has no padding and goes
//! straight between the socket and the region, so its status comes last. Wire protocol 1 has none.
//!
//! ```text
//! request  | list bytes u32 | all ones u32 | list of verbs | the data of each WRITE |
//! reply    | the result of each READ | status u32 | zero u32 |
//! ```

use std::ops::Range;

use crate::Address;

/// The size of the header of a request, and of a reply.
pub const HEADER_BYTES: usize = 8;
/// The size of the longest verb.
pub const MAX_VERB_BYTES: usize = 32;

const READ: u32 = 1;
const WRITE: u32 = 2;
const CAS: u32 = 3;
const TOUCH: u32 = 4;
const MARK: u32 = 5;

/// The room that a verb's data takes in a frame.
#[inline]
pub fn padded(bytes: u32) -> usize {
    (bytes as usize).next_multiple_of(16)
}

#[inline]
fn join(low: u32, high: u32) -> [u8; 8] {
    (u64::from(low) | u64::from(high) << 32).to_le_bytes()
}

#[inline]
fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

/// The header of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The size of the list of verbs.
    pub list_bytes: u32,
    /// The size of the data after it.
    pub data_bytes: u32,
}

impl Request {
    /// The most data that one stream moves.
    pub const MAX_STREAM_BYTES: u64 = 32 << 20;

    /// The header of a stream.
    pub fn stream(list_bytes: u32) -> Self {
        Self { list_bytes, data_bytes: u32::MAX }
    }

    /// Whether it is one.
    #[inline]
    pub fn is_stream(self) -> bool {
        self.data_bytes == u32::MAX
    }

    /// Its bytes.
    #[inline]
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        join(self.list_bytes, self.data_bytes)
    }

    /// Reads a header. The sizes are not checked.
    #[inline]
    pub fn decode(header: [u8; HEADER_BYTES]) -> Self {
        let (list_bytes, data_bytes) = split(u64::from_le_bytes(header));
        Self { list_bytes, data_bytes }
    }

    /// Where in the frame the list is.
    #[inline]
    pub fn list(self) -> Range<usize> {
        HEADER_BYTES..HEADER_BYTES + self.list_bytes as usize
    }

    /// Where in the frame the data is. The frame ends with it.
    #[inline]
    pub fn data(self) -> Range<usize> {
        self.list().end..self.list().end + self.data_bytes as usize
    }
}

/// One entry of a request's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum WireVerb {
    Read { address: Address, bytes: u32 },
    Write { address: Address, bytes: u32 },
    Cas { address: Address, expected: u64, new: u64 },
    Touch { address: Address, byte: u8 },
    Mark { address: Address, byte: u8 },
}

impl WireVerb {
    /// Appends it to a list.
    #[inline]
    pub fn encode(self, list: &mut Vec<u8>) {
        let (kind, bytes, address) = match self {
            Self::Read { address, bytes } => (READ, bytes, address),
            Self::Write { address, bytes } => (WRITE, bytes, address),
            Self::Cas { address, .. } => (CAS, 8, address),
            Self::Touch { address, byte } => (TOUCH, byte.into(), address),
            Self::Mark { address, byte } => (MARK, byte.into(), address),
        };
        list.extend_from_slice([join(kind, bytes), address.0.to_le_bytes()].as_flattened());
        if let Self::Cas { expected, new, .. } = self {
            list.extend_from_slice([expected.to_le_bytes(), new.to_le_bytes()].as_flattened());
        }
    }

    /// Takes the first verb off a list, unless it is malformed.
    #[inline]
    pub fn take(list: &mut &[u8]) -> Option<Self> {
        let mut word = || {
            let (word, rest) = list.split_first_chunk()?;
            *list = rest;
            Some(u64::from_le_bytes(*word))
        };
        let (head, address) = (split(word()?), Address(word()?));
        match head {
            (READ, bytes) => Some(Self::Read { address, bytes }),
            (WRITE, bytes) => Some(Self::Write { address, bytes }),
            (CAS, 8) => Some(Self::Cas { address, expected: word()?, new: word()? }),
            (TOUCH, byte) => Some(Self::Touch { address, byte: byte.try_into().ok()? }),
            (MARK, byte) => Some(Self::Mark { address, byte: byte.try_into().ok()? }),
            _ => None,
        }
    }
}

/// Why a node ends a lane. It has carried out no request that it has not answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Refusal {
    #[error("the node has fenced this client")]
    Fenced = 1,
    #[error("a verb is outside the region, or not on whole words")]
    OutOfRange = 2,
    #[error("the node got a request that is malformed or over the limits of a batch")]
    Malformed = 3,
    #[error("this client may only read")]
    ReadOnly = 4,
}

/// The header of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The batch was carried out, and this many bytes of results follow.
    Done(u32),
    /// The lane is over.
    Refused(Refusal),
    /// None of the batch was carried out, because its session is suspended. The lane goes on.
    Suspended,
}

impl Reply {
    /// Its bytes.
    #[inline]
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        match self {
            Self::Done(data_bytes) => join(0, data_bytes),
            Self::Refused(why) => join(why as u32, 0),
            Self::Suspended => join(5, 0),
        }
    }

    /// Reads a header, unless it is malformed.
    #[inline]
    pub fn decode(header: [u8; HEADER_BYTES]) -> Option<Self> {
        match split(u64::from_le_bytes(header)) {
            (0, data_bytes) => Some(Self::Done(data_bytes)),
            (1, 0) => Some(Self::Refused(Refusal::Fenced)),
            (2, 0) => Some(Self::Refused(Refusal::OutOfRange)),
            (3, 0) => Some(Self::Refused(Refusal::Malformed)),
            (4, 0) => Some(Self::Refused(Refusal::ReadOnly)),
            (5, 0) => Some(Self::Suspended),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verb_comes_back_only_from_all_of_its_bytes() {
        let address = Address(1 << 40);
        for verb in [
            WireVerb::Read { address, bytes: 128 },
            WireVerb::Write { address, bytes: 24 },
            WireVerb::Cas { address, expected: 7, new: u64::MAX },
            WireVerb::Touch { address, byte: 255 },
        ] {
            let mut list = Vec::new();
            verb.encode(&mut list);
            assert!(list.len() <= MAX_VERB_BYTES);
            assert_eq!(WireVerb::take(&mut &list[..]), Some(verb));
            assert!((0..list.len()).all(|cut| WireVerb::take(&mut &list[..cut]).is_none()));
        }
    }

    #[test]
    fn every_reply_comes_back_and_other_bytes_are_none() {
        let refusals =
            [Refusal::Fenced, Refusal::OutOfRange, Refusal::Malformed, Refusal::ReadOnly];
        for reply in
            refusals.map(Reply::Refused).into_iter().chain([Reply::Done(48), Reply::Suspended])
        {
            assert_eq!(Reply::decode(reply.encode()), Some(reply));
        }
        assert_eq!(Reply::decode(*b"HTTP/1.1"), None);
    }
}
