//! What a client and a node say to each other, off the data path.
//!
//! Each side of a connection first sends a [`Greeting`]. Frames follow: a 32-bit length, then a
//! postcard value. The node sends a [`Challenge`], after which TLS may begin. The client sends a
//! [`Hello`], and the node two [`Answer`]s: whether it may come in, and if so what it asked for. In a
//! session, each later frame is a list of [`ToNode`] or of [`ToClient`].

mod map;
mod session;
mod version;

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub use self::{map::*, session::*, version::*};
use crate::{
    ClientId, Epoch, Moment, Shape,
    lane::{LaneRequest, Offers},
};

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
        .0.start(), .0.end(), WireVersion::OLDEST, WireVersion::NEWEST
    )]
    Incompatible(RangeInclusive<u16>),
    #[error("the peer speaks protocol version {spoken}, and this needs {needed}; upgrade the peer")]
    TooOld { spoken: WireVersion, needed: WireVersion },
    #[error("a frame of {bytes} bytes is over the limit of {limit}")]
    TooLong { bytes: usize, limit: usize },
    #[error("a frame is malformed")]
    Malformed,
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
    /// This frame is sent before a version is settled, so it can grow only here. It is empty, or
    /// starts with [`Challenge::not_ready`] in postcard. Bytes after that are ignored.
    pub more: Vec<u8>,
}

impl Challenge {
    /// A frame over [`MAX_OPENING_BYTES`] would turn every client away, so a reason is cut to this.
    const MOST_REASON_BYTES: usize = 1000;

    /// Why the node is not ready, although it takes clients. Release 0.1 neither says nor reads it.
    pub fn not_ready(&self) -> Option<&str> {
        postcard::from_bytes(&self.more).ok().flatten()
    }

    /// Gives that reason.
    pub fn set_not_ready(&mut self, why: &str) {
        let why = &why[..why.floor_char_boundary(Self::MOST_REASON_BYTES)];
        self.more = postcard::to_stdvec(&Some(why)).expect("any text has an encoding");
    }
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
    /// Answered with a [`Profile`].
    Profile,
    /// A connection on which a client follows its cluster's map with [`MapQuery`]. It needs no
    /// session, since a client whose map is out of date is refused one. Answered with `()`.
    Maps,
}

/// What a node's process is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// Its release, such as `0.2.0`.
    pub version: String,
    /// How long it has been running, in microseconds.
    pub uptime_micros: u64,
    /// The number of its region's format.
    pub format: u32,
}

/// What a client of a cluster takes a node to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// The identity of its store.
    pub node: u64,
    /// The number of the client's map. Every session must first have left the earlier ones.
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
    /// Those of them in the blocks or whole segments of large values.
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
    fn a_challenge_stays_within_its_limit_and_later_notices_are_ignored() {
        let mut challenge = Challenge::default();
        assert_eq!(challenge.not_ready(), None);
        challenge.set_not_ready(&"é".repeat(MAX_OPENING_BYTES));
        challenge.more.extend([1, 2, 3]);
        let mut wire = Vec::new();
        encode_frame(&challenge, &mut wire);
        let read: Challenge = take_frame(&mut wire, MAX_OPENING_BYTES).unwrap().unwrap();
        assert_eq!(read.not_ready(), Some(&*"é".repeat(500)));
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
