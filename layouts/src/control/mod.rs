//! What a client and a node say to each other, off the data path.
//!
//! Each side of a connection first sends a [`Greeting`]. Frames follow: a 32-bit length, then a
//! postcard value. The node sends a [`Challenge`], after which TLS may begin. The client sends a
//! [`Hello`], and the node two [`Answer`]s: whether it may come in, and if so what it asked for. In a
//! session, each later frame is a list of [`ToNode`] or of [`ToClient`].

mod session;

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub use self::session::*;
use crate::{
    ClientId, Epoch, Moment, Shape,
    lane::{LaneRequest, Offers},
};

/// The versions of the wire protocol that this build speaks.
const PROTOCOL_VERSIONS: RangeInclusive<u16> = 1..=1;
/// The longest frame of a session. It holds a number for each segment of the largest region.
pub const MAX_FRAME_BYTES: usize = 64 << 20;
/// The longest frame of a session that only reads. It holds a report.
pub const MAX_READERS_FRAME_BYTES: usize = 256 << 10;
/// The longest [`Challenge`] or [`Hello`].
pub const MAX_OPENING_BYTES: usize = 4096;
/// The size of the length that starts a frame.
pub const FRAME_PREFIX_BYTES: usize = 4;

/// Bytes that are not the message that was due.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum WireError {
    #[error("the peer does not speak FarKV's protocol")]
    NotFarKv,
    #[error(
        "the peer speaks protocol versions {} to {} and this build {} to {}; upgrade the older",
        .0.start(), .0.end(), PROTOCOL_VERSIONS.start(), PROTOCOL_VERSIONS.end()
    )]
    Incompatible(RangeInclusive<u16>),
    #[error("a frame of {bytes} bytes is over the limit of {limit}")]
    TooLong { bytes: usize, limit: usize },
    #[error("a frame is malformed")]
    Malformed,
}

/// The first bytes in each direction: a magic number, and the oldest and newest version spoken.
#[derive(Debug)]
pub struct Greeting;

impl Greeting {
    /// Its size, in every version.
    pub const BYTES: usize = 12;
    const MAGIC: [u8; 8] = *b"FarKVnet";

    /// This build's greeting.
    pub fn ours() -> Vec<u8> {
        let (oldest, newest) = PROTOCOL_VERSIONS.into_inner();
        [&Self::MAGIC[..], &oldest.to_le_bytes(), &newest.to_le_bytes()].concat()
    }

    /// The newest version that both this build and the sender of a greeting speak.
    pub fn settle(theirs: &[u8; Self::BYTES]) -> Result<u16, WireError> {
        let [magic @ .., a, b, c, d] = *theirs;
        if magic != Self::MAGIC {
            return Err(WireError::NotFarKv);
        }
        let theirs = u16::from_le_bytes([a, b])..=u16::from_le_bytes([c, d]);
        let common = PROTOCOL_VERSIONS.rev().find(|version| theirs.contains(version));
        common.ok_or(WireError::Incompatible(theirs))
    }
}

/// Appends a message's frame to `out`.
pub fn encode_frame<T: Serialize + ?Sized>(message: &T, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; FRAME_PREFIX_BYTES]);
    postcard::to_io(message, &mut *out).expect("every message has an encoding, and a Vec grows");
    let length = (out.len() - start - FRAME_PREFIX_BYTES) as u32;
    out[start..start + FRAME_PREFIX_BYTES].copy_from_slice(&length.to_le_bytes());
}

/// The size of the frame that starts `bytes`, its prefix included, as far as they tell.
pub fn frame_bytes(bytes: &[u8], limit: usize) -> Result<usize, WireError> {
    match bytes.first_chunk().map_or(0, |prefix| u32::from_le_bytes(*prefix) as usize) {
        bytes if bytes > limit => Err(WireError::TooLong { bytes, limit }),
        bytes => Ok(FRAME_PREFIX_BYTES + bytes),
    }
}

/// Takes the first message out of `input`, if all of its frame is there.
pub fn take_frame<T: DeserializeOwned>(
    input: &mut Vec<u8>,
    limit: usize,
) -> Result<Option<T>, WireError> {
    let end = frame_bytes(input, limit)?;
    let Some(body) = input.get(FRAME_PREFIX_BYTES..end) else { return Ok(None) };
    let Ok((message, [])) = postcard::take_from_bytes(body) else {
        return Err(WireError::Malformed);
    };
    input.drain(..end);
    Ok(Some(message))
}

/// The answer to an [`Opening`]: what it asked for, or why the node refuses.
pub type Answer<T> = Result<T, String>;

/// What a node says to anyone who connects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Challenge {
    /// Never the same twice.
    pub nonce: [u8; 16],
    /// Whether all that follows is in TLS.
    pub tls: bool,
    /// Why it is taking no clients for now, if it is not.
    pub pause: Option<String>,
    /// Empty, and ignored. This frame is sent before a version is settled, so it can grow only here.
    pub more: Vec<u8>,
}

/// A client's first frame.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// What it wants.
    pub opening: Opening,
    /// If it has a token: the HMAC-SHA-256, under that, of `FarKVkey` and the nonce.
    pub proof: Option<[u8; 32]>,
}

/// What a client may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// It cannot change a byte of the region.
    Read,
    /// Anything.
    Write,
}

/// What a connection is for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Opening {
    /// A client's control connection, answered with a [`Welcome`]. Closing it fences the client.
    Session,
    /// One more lane for a session. The transport answers.
    Lane(Ticket, LaneRequest),
    /// Answered with [`NodeStats`].
    Stats,
    /// Answered with the clients' [`Metrics`](crate::metrics::Metrics).
    Metrics,
    /// A session that begins only once this one is fenced.
    Successor(Ticket),
    /// A session with a node of a cluster, which may be a successor too.
    Member(Membership, Option<Ticket>),
}

/// What a client of a cluster takes a node to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// The identity of its store.
    pub node: u64,
    /// The number of the client's map. The node first fences every session of an earlier one.
    pub map: u64,
}

/// Proves that a lane belongs to a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// The session.
    pub client: ClientId,
    /// Known only to the node and that client.
    pub secret: [u8; 16],
}

/// The state of the store at which a session starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Admission {
    /// The region's layout.
    pub shape: Shape,
    /// The latest retirement, which counts as acknowledged.
    pub epoch: Epoch,
    /// The generation of each segment.
    pub generations: Vec<Epoch>,
    /// The time.
    pub now: Moment,
    /// How long the client may take to answer, in microseconds.
    pub lease_micros: u64,
    /// Whether every change must be flushed to persistent memory before it counts.
    pub flushes: bool,
    /// Whether the client keeps this store in step with others.
    pub is_replica: bool,
    /// What the client may do.
    pub access: Access,
}

/// The start of a session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    /// Opens lanes.
    pub ticket: Ticket,
    /// The transports that the node serves.
    pub offers: Offers,
    /// The state of the store.
    pub admission: Admission,
}

/// What a node knows of its store without reading the index.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStats {
    /// The size of the region.
    pub region_bytes: u64,
    /// The size of a segment.
    pub segment_bytes: u64,
    /// How many segments there are.
    pub segments: u64,
    /// Segments that hold nothing, the reserve among them.
    pub free_segments: u64,
    /// Segments that clients are appending to.
    pub open_segments: u64,
    /// Segments that are being cleaned.
    pub cleaning_segments: u64,
    /// Cleaned segments that some client may still hold an address in.
    pub retired_segments: u64,
    /// Segments that the node cannot account for. Anything but zero is a fault.
    pub lost_segments: u64,
    /// Bytes written to segments not yet cleaned, as far as clients have reported them.
    pub used_bytes: u64,
    /// Those of them in the whole segments of large values.
    pub large_bytes: u64,
    /// Connected clients.
    pub clients: u64,
    /// Clients that have died, or been cut off, since the start.
    pub fenced_clients: u64,
    /// Segments cleaned since the start.
    pub cleaned_segments: u64,
    /// Bytes that cleaning has moved since the start.
    pub moved_bytes: u64,
    /// Keys evicted since the start.
    pub evicted_keys: u64,
    /// Connections that it has turned away for their tokens.
    pub denied_connections: u64,
    /// The CPU time that the node has used, in microseconds.
    pub cpu_micros: u64,
}

impl NodeStats {
    /// Counts two nodes as one, whose segments have the mean size.
    pub fn add(&mut self, other: &Self) {
        let bytes = [&*self, other].map(|it| it.segments.saturating_mul(it.segment_bytes));
        macro_rules! add {
            ($($field:ident),*) => {
                let Self { segment_bytes: _, $($field),* } = other;
                $(self.$field = self.$field.saturating_add(*$field);)*
            };
        }
        add!(
            region_bytes,
            segments,
            free_segments,
            open_segments,
            cleaning_segments,
            retired_segments,
            lost_segments,
            used_bytes,
            large_bytes,
            clients,
            fenced_clients,
            cleaned_segments,
            moved_bytes,
            evicted_keys,
            denied_connections,
            cpu_micros
        );
        self.segment_bytes = bytes[0].saturating_add(bytes[1]) / self.segments.max(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greetings_settle_on_the_newest_common_version() {
        assert_eq!(Greeting::settle(b"FarKVnet\x01\0\x09\0"), Ok(1));
        assert_eq!(Greeting::settle(b"FarKVnet\x02\0\x09\0"), Err(WireError::Incompatible(2..=9)));
        assert_eq!(Greeting::settle(b"GET / HTTP/1"), Err(WireError::NotFarKv));
    }

    #[test]
    fn a_frame_is_taken_only_when_whole() {
        let message = vec![ToNode::Acknowledge(Epoch(300)), ToNode::Goodbye];
        let (mut wire, mut input) = (Vec::new(), Vec::new());
        encode_frame(&message, &mut wire);
        for byte in wire {
            assert_eq!(take_frame::<Vec<ToNode>>(&mut input, 99), Ok(None));
            input.push(byte);
        }
        assert!(matches!(take_frame::<u8>(&mut input, 2), Err(WireError::TooLong { .. })));
        assert_eq!(take_frame(&mut input, 99), Ok(Some(message)));
        assert!(input.is_empty());
    }
}
