//! What a client and a node say to each other, off the data path.
//!
//! Each side of a connection first sends a [`Greeting`]. Frames follow: a 32-bit length, then a
//! postcard value. The client's first frame is an [`Opening`]. In a session, each later frame is a
//! list of [`ToNode`] or of [`ToClient`].

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    ClientId, Epoch, SegmentId, Shape,
    lane::{LaneRequest, Offers},
};

/// The versions of the wire protocol that this build speaks.
pub const PROTOCOL_VERSIONS: RangeInclusive<u16> = 1..=1;
/// The longest frame of a session. It holds a number for each segment of the largest region.
pub const MAX_FRAME_BYTES: usize = 64 << 20;
/// The longest [`Opening`].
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

/// What a connection is for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Opening {
    /// A client's control connection, answered with a [`Welcome`]. Closing it fences the client.
    Session,
    /// One more lane for a session. The transport answers.
    Lane(Ticket, LaneRequest),
    /// Answered with [`NodeStats`].
    Stats,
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

/// What a segment is filled with. What cleaning moves is long-lived, so it is kept apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Contents {
    /// Records as they are written.
    Records,
    /// Pages of a growing index.
    Pages,
    /// Records that outlived a segment.
    MovedRecords,
    /// Pages that take another's place and add nothing.
    MovedPages,
}

impl Contents {
    /// Every kind, in the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Records, Self::Pages, Self::MovedRecords, Self::MovedPages];

    /// Whether these are pages of the index.
    pub fn is_pages(self) -> bool {
        matches!(self, Self::Pages | Self::MovedPages)
    }

    /// The other kind that has the same format, and so can share a segment.
    pub fn counterpart(self) -> Self {
        match self {
            Self::Records => Self::MovedRecords,
            Self::MovedRecords => Self::Records,
            Self::Pages => Self::MovedPages,
            Self::MovedPages => Self::Pages,
        }
    }

    /// Whether writing these frees as much as it takes, so that it may use the reserve.
    pub fn is_moved(self) -> bool {
        matches!(self, Self::MovedRecords | Self::MovedPages)
    }
}

/// A segment, and how much of it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// The segment.
    pub segment: SegmentId,
    /// What it is filled with.
    pub contents: Contents,
    /// The offset of its first unwritten byte.
    pub used: u32,
}

/// The right to append to a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// Where to append.
    pub extent: Extent,
    /// A new record's version is this plus its offset in units of the smallest record.
    pub first_version: u64,
}

/// A request for a segment. Each gets one [`ToClient::Answer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Want {
    /// Chosen by the client, and repeated in the answer.
    pub number: u64,
    /// What it is for.
    pub contents: Contents,
    /// The least room that will do.
    pub bytes: u32,
    /// Whether a call waits for it. If not, it is refused at once when memory is short.
    pub blocking: bool,
}

/// A hint that bytes of a segment are no longer needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadBytes {
    /// The segment.
    pub segment: SegmentId,
    /// Its generation when they died. The node drops a hint about an earlier one.
    pub generation: Epoch,
    /// How many.
    pub bytes: u32,
}

/// Background work that the node gives a client. It ends with [`ToNode::JobEnded`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Job {
    /// Move what is live out of these segments.
    Clean(Vec<Extent>),
    /// Count the live bytes that a slice of the index names, since hints were lost.
    Census {
        /// The lowest hash to count.
        from: u64,
        /// The most pages to read.
        pages: u32,
    },
}

/// What a client tells its node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum ToNode {
    /// Answers a ping.
    Pong,
    /// No call or cache holds an address in any segment retired up to this epoch.
    Acknowledge(Epoch),
    /// Asks for a segment.
    Want(Want),
    /// Gives a segment back. Every write in it has a known outcome.
    Return { segment: SegmentId, used: u32 },
    /// Hints for choosing what to clean.
    Dead(Vec<DeadBytes>),
    /// Some bytes may have died uncounted.
    HintsLost,
    /// Everything that a recall asked for has been sent.
    Recalled,
    /// Nothing names anything in this victim any more.
    Cleaned { segment: SegmentId, moved_bytes: u32 },
    /// The live bytes that a slice names, by segment, and the hash at which the next starts.
    Census { live: Vec<(SegmentId, u32)>, next: Option<u64> },
    /// The job is over; `stuck` if the client could not finish it.
    JobEnded { stuck: bool },
    /// The client has sent all its hints, and is about to close the connection.
    Goodbye,
}

/// What a node tells a client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum ToClient {
    /// To be answered within the lease.
    Ping,
    /// These segments now have the generation `epoch`; `pages` if any held pages. To be
    /// acknowledged within the lease.
    Retired { epoch: Epoch, segments: Vec<SegmentId>, pages: bool },
    /// A segment for the want with this number, or none.
    Answer { want: u64, grant: Option<Grant> },
    /// Memory is short: return every segment and send every hint, within the lease.
    Recall,
    /// Work to do in the background.
    Job(Job),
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
    /// Connected clients.
    pub clients: u64,
    /// Clients that have died, or been cut off, since the start.
    pub fenced_clients: u64,
    /// Segments cleaned since the start.
    pub cleaned_segments: u64,
    /// Bytes that cleaning has moved since the start.
    pub moved_bytes: u64,
    /// The CPU time that the node has used, in microseconds.
    pub cpu_micros: u64,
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
