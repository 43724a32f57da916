//! The versions of the wire protocol, and which messages each has.
//!
//! A later version only appends variants to [`Opening`], [`ToNode`] and [`ToClient`], so a message has
//! the same bytes in every version that has it. Each variant names its first version here.

use std::{fmt, ops::RangeInclusive};

use serde::Serialize;

use super::{Keep, Opening, ToClient, ToNode, WireError, encode_frame};
use crate::lane::LaneRequest;

/// A version of the wire protocol. The [`Greeting`]s settle one for each connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WireVersion(u16);

impl WireVersion {
    /// That of release 0.1.
    pub const V1: Self = Self(1);
    /// Adds [`Opening::Profile`], [`Opening::Maps`],
    /// [`ToClient::Card`], [`LaneRequest::RdmaOfClass`], and the messages
    /// that name a client, suspend it, take its session from one map to the next, deal with blocks, and ask for figures.
    pub const V2: Self = Self(2);
    /// The oldest that this build speaks.
    pub const OLDEST: Self = Self::V1;
    /// The newest that this build speaks.
    pub const NEWEST: Self = Self::V2;

    /// Whether a peer that speaks this version can read the message.
    pub fn has(self, message: &impl Message) -> bool {
        message.since() <= self
    }

    /// Appends one frame with those of a session's messages that this version has, if there are any.
    ///
    /// A peer ends a session at a message that it cannot read, so the others are left out. Whoever
    /// would wait for the answer to a message must first ask [`WireVersion::has`].
    pub fn encode_messages(self, messages: &[impl Message], out: &mut Vec<u8>) {
        let known: Vec<_> = messages.iter().filter(|it| self.has(*it)).collect();
        if !known.is_empty() {
            encode_frame(&known, out);
        }
    }
}

impl fmt::Display for WireVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Something that one end of a connection sends of its own accord. An answer has the version of
/// its request.
pub trait Message: Serialize {
    /// The first version that has it.
    fn since(&self) -> WireVersion;
}

impl Message for Opening {
    fn since(&self) -> WireVersion {
        use Opening::*;
        match self {
            Profile | Maps | Lane(_, LaneRequest::RdmaOfClass(..)) => WireVersion::V2,
            Session | Lane(..) | Stats | Metrics | Successor(_) | Member(..) => WireVersion::V1,
        }
    }
}

impl Message for ToNode {
    fn since(&self) -> WireVersion {
        use ToNode::*;
        match self {
            Pong
            | Acknowledge(_)
            | Request(_)
            | RequestWhole { .. }
            | Large(..)
            | Return { .. }
            | Dead(_)
            | HintsLost
            | Recalled
            | Cleaned { .. }
            | Census { .. }
            | JobEnded { .. }
            | Goodbye
            | Report(_) => WireVersion::V1,
            LeftMap | EnterMap(_) => WireVersion::V2,
            Identify { .. } | AskFigures(_) | WasRefused | Resume { .. } => WireVersion::V2,
            RequestBlocks(_) | Blocks(..) | Verified(_) | Spared(_) => WireVersion::V2,
        }
    }
}

impl Message for ToClient {
    fn since(&self) -> WireVersion {
        use ToClient::*;
        match self {
            Job(super::Job::VerifyBlocks(..) | super::Job::Evacuate(_))
            | Job(super::Job::Clean(_, Keep::ReadInPlace))
            | Blocks { .. }
            | Tick(_) => WireVersion::V2,
            Ping(_)
            | Retired { .. }
            | Answer { .. }
            | WholeAnswer { .. }
            | Recall
            | Job(_)
            | Outdated => WireVersion::V1,
            Card(_) | EnteredMap(_) | Figures(..) => WireVersion::V2,
            Suspended | Resumed { .. } => WireVersion::V2,
        }
    }
}

/// The first bytes in each direction: a magic number, and the oldest and newest version spoken.
#[derive(Debug)]
pub struct Greeting;

impl Greeting {
    /// Its size, in every version.
    pub const BYTES: usize = 12;
    const MAGIC: [u8; 8] = *b"FarKVnet";
    const SPOKEN: RangeInclusive<u16> = WireVersion::OLDEST.0..=WireVersion::NEWEST.0;

    /// This build's greeting.
    pub fn ours() -> Vec<u8> {
        let (oldest, newest) = Self::SPOKEN.into_inner();
        [&Self::MAGIC[..], &oldest.to_le_bytes(), &newest.to_le_bytes()].concat()
    }

    /// The newest version that both this build and the sender of a greeting speak.
    pub fn settle(theirs: &[u8; Self::BYTES]) -> Result<WireVersion, WireError> {
        let [magic @ .., a, b, c, d] = *theirs;
        if magic != Self::MAGIC {
            return Err(WireError::NotFarKv);
        }
        let theirs = u16::from_le_bytes([a, b])..=u16::from_le_bytes([c, d]);
        let common = Self::SPOKEN.rev().find(|version| theirs.contains(version));
        common.map(WireVersion).ok_or(WireError::Incompatible(theirs))
    }
}

#[cfg(test)]
mod tests {
    use super::{super::take_frame, *};

    #[test]
    fn greetings_settle_on_the_newest_common_version() {
        assert_eq!(Greeting::settle(b"FarKVnet\x01\0\x01\0"), Ok(WireVersion::V1));
        assert_eq!(Greeting::settle(b"FarKVnet\x01\0\x09\0"), Ok(WireVersion::NEWEST));
        assert_eq!(Greeting::settle(b"FarKVnet\x08\0\x09\0"), Err(WireError::Incompatible(8..=9)));
        assert_eq!(Greeting::settle(b"GET / HTTP/1"), Err(WireError::NotFarKv));
    }

    #[test]
    fn a_peer_is_sent_only_what_its_version_has() {
        let sent = |version: WireVersion, messages: &[Opening]| {
            let mut wire = Vec::new();
            version.encode_messages(messages, &mut wire);
            take_frame::<Vec<Opening>>(&mut wire, 99).unwrap()
        };
        let both = [Opening::Profile, Opening::Stats];
        assert_eq!(sent(WireVersion::V2, &both).unwrap(), both);
        assert_eq!(sent(WireVersion::V1, &both).unwrap(), [Opening::Stats]);
        assert_eq!(sent(WireVersion::V1, &both[..1]), None);
    }
}
