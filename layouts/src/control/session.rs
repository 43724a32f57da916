//! The messages of a session: about memory, cleaning and the lease.

use serde::{Deserialize, Serialize};

use super::{NodeStats, Profile};
use crate::{
    Epoch, Expiries, Moment, Run, SegmentId, Version, index::KeyHash, metrics::Metrics,
    rdma::CardState, references::Tick,
};

/// How long a node waits for a client before it may suspend it, given the lease. Both are in microseconds.
pub fn least_patience(lease_micros: u64) -> u64 {
    (lease_micros / 64).min(250_000)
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
pub struct SegmentRequest {
    /// Chosen by the client, and repeated in the answer.
    pub number: u64,
    /// What it is for.
    pub contents: Contents,
    /// The least room that will do.
    pub bytes: u32,
    /// Whether a call waits for it. If not, it is refused at once when memory is short.
    pub blocking: bool,
}

/// The whole segments of a large value, which its writer must settle with [`ToNode::Large`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WholeGrant {
    /// The version that the write must have.
    pub version: Version,
    /// As many as were asked for.
    pub segments: Vec<SegmentId>,
}

/// What has become of a large value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    /// A slot has named it, with this expiry.
    Live(Moment),
    /// No slot names it, and none ever will.
    Dead,
    /// Its write has ended, and only the index can tell how.
    Unknown,
}

/// Which blocks a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlockSource {
    /// Any. A call waits for them.
    Any,
    /// Those of empty segments, for a value whose head cannot list more runs. A call waits for them.
    EmptySegments,
    /// Any, ahead of need. The request is refused at once when memory is short.
    Spare,
    /// Those between blocks in use, for a [`Job::Evacuate`]. The request is answered at once.
    Holes,
}

/// A request for blocks. Each gets one [`ToClient::Blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockRequest {
    /// Chosen by the client, and repeated in the answer.
    pub number: u64,
    /// The fewest that will do.
    pub least: u32,
    /// The most that it can use.
    pub most: u32,
    /// Which.
    pub source: BlockSource,
}

/// What has become of some blocks. A client says one of the first four of each block that it is lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlockFate {
    /// No slot has named them, and no verb of the client's can still reach them.
    Unused,
    /// A slot has named their value, with this expiry.
    Written(Moment),
    /// Likewise, and they hold what a [`Job::Evacuate`] has moved.
    Moved(Moment),
    /// Their write has ended, and only the index can tell how.
    InDoubt,
    /// Their value has been given this expiry.
    Renewed(Moment),
    /// The client has swapped away the slot that named them. It says so before it acknowledges any
    /// later retirement.
    Dead,
}

/// What a job has found out about its blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockVerdict {
    /// Those that no slot names.
    pub unnamed: Vec<Run>,
    /// For each segment, when the first of the others expires.
    pub expiries: Vec<(SegmentId, Moment)>,
    /// How many values it has evicted.
    pub evicted_keys: u32,
    /// How many it has kept because they are in use.
    pub kept_keys: u32,
}

/// Which keys a job leaves in the store, of those that have not expired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keep {
    /// Every one.
    All,
    /// Those that have been read since they were written or last kept.
    Read,
    /// None, because everything is being read and a writer waits.
    Nothing,
    /// Like [`Self::Read`], but a victim that is nearly all read may be [spared](ToNode::Spared).
    ReadInPlace,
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
    /// Move what is to be kept out of these segments.
    Clean(Vec<Extent>, Keep),
    /// Look up these large values, by their keys' hashes and their versions, and report the fate of each.
    Verify(Vec<(KeyHash, Version)>, Keep),
    /// Count the live bytes that a slice of the index names, since hints were lost.
    Census {
        /// The lowest hash to count.
        from: u64,
        /// The most pages to read.
        pages: u32,
    },
    /// Look up the values in these blocks, and answer with [`ToNode::Verified`].
    VerifyBlocks(Vec<Run>, Keep),
    /// The same, and move what is in use to blocks of other segments.
    Evacuate(Vec<Run>),
}

/// What a client tells its node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum ToNode {
    /// Answers a ping.
    Pong,
    /// No pinned section or cache holds an address in any segment retired up to this epoch.
    Acknowledge(Epoch),
    /// Asks for a segment.
    Request(SegmentRequest),
    /// Asks for the whole segments of a large value. It gets one [`ToClient::WholeAnswer`].
    RequestWhole { number: u64, segments: u32, hash: KeyHash },
    /// Says what has become of a large value.
    Large(Version, Fate),
    /// Gives a segment back. Every write in it has a known outcome.
    Return { segment: SegmentId, used: u32, expiries: Expiries },
    /// Hints for choosing what to clean.
    Dead(Vec<DeadBytes>),
    /// Some bytes may have died uncounted.
    HintsLost,
    /// Everything that a recall asked for has been sent.
    Recalled,
    /// Nothing names anything in this victim any more.
    Cleaned { segment: SegmentId, moved_bytes: u32, evicted_keys: u32 },
    /// The live bytes that a slice names, by segment, and the hash at which the next starts.
    Census { live: Vec<(SegmentId, u32)>, next: Option<u64> },
    /// The job is over; `stuck` if the client could not finish it.
    JobEnded { stuck: bool },
    /// The client has sent all its hints, and is about to close the connection.
    Goodbye,
    /// What its calls have come to since it last said.
    Report(Metrics),
    /// Answers [`ToClient::Outdated`]: no verb under the session's map is in flight, or will be.
    LeftMap,
    /// Asks to go on under the map with this number. If the node has a later one, no answer comes.
    EnterMap(u64),
    /// Names the client's process, for logs and metrics.
    Identify { process_id: u32, program: String },
    /// A lane was refused as if the session were suspended. If it is not, the node suspends it, so
    /// that a [`ToClient::Resumed`] comes either way.
    WasRefused,
    /// Answers [`ToClient::Suspended`]: no lane is pinned, holds a segment or works on a job, and none
    /// will until [`ToClient::Resumed`].
    Resume {
        /// Whether suspensions have kept one of its calls from finishing for a long time.
        is_set_back: bool,
    },
    /// Asks for blocks.
    RequestBlocks(BlockRequest),
    /// Says what has become of some blocks.
    Blocks(Vec<Run>, BlockFate),
    /// The result of a job on blocks.
    Verified(BlockVerdict),
    /// This victim stays as it is, and its records count as unread.
    Spared(SegmentId),
    /// Asks for the node's figures. A session numbers these upwards.
    AskFigures(u64),
}

/// What a node tells a client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum ToClient {
    /// The time. To be answered within the lease.
    Ping(Moment),
    /// These segments now have the generation `epoch`; `pages` if any held pages. To be
    /// acknowledged within the lease. Blocks that are retired with them are not listed.
    Retired { epoch: Epoch, segments: Vec<SegmentId>, pages: bool },
    /// A segment for the request with this number, or none.
    Answer { request: u64, grant: Option<Grant> },
    /// Whole segments for the request with this number, or none.
    WholeAnswer { request: u64, grant: Option<WholeGrant> },
    /// Memory is short: return every segment and send every hint, within the lease.
    Recall,
    /// Work to do in the background.
    Job(Job),
    /// The cluster has a newer map. Begin no write, and leave the old map soon or be fenced.
    Outdated,
    /// The state of the node's card. It follows the welcome, and comes again at each change.
    Card(CardState),
    /// Answers [`ToNode::EnterMap`]: every session has left the earlier maps, or is fenced.
    EnteredMap(u64),
    /// The client was late. The node refuses its verbs, has taken back its segments and its job, and
    /// has forgotten its requests. Until it resumes, what it says of those is ignored.
    Suspended,
    /// The node takes the client's verbs again. These segments were retired meanwhile, up to `epoch`.
    Resumed { epoch: Epoch, generations: Vec<(SegmentId, Epoch)> },
    /// Lends blocks for the request with this number. None is a refusal. They stay the client's
    /// through a suspension.
    Blocks { request: u64, runs: Vec<Run> },
    /// The time of a store that evicts.
    Tick(Tick),
    /// Answers [`ToNode::AskFigures`] with this number, and all before it.
    Figures(u64, Box<(NodeStats, Metrics, Profile)>),
}
