//! Checks a request of a `tcp` lane, and lays out its reply.

use std::{collections::VecDeque, ops::Range};

use layouts::{
    Address,
    tcp::{HEADER_BYTES, MAX_VERB_BYTES, Request, WireVerb, padded},
};

use crate::{Batch, Span, Verb};

const MAX_LIST_BYTES: usize = Batch::MAX_VERBS * MAX_VERB_BYTES;
/// The most data of a request and its reply together, with their padding.
const MAX_DATA_BYTES: usize = Batch::MAX_BYTES + Batch::MAX_VERBS * 8;

/// What a request asks for. Its spans lie in one buffer that holds it and, after it, the results.
#[derive(Debug, Default)]
pub struct Plan {
    /// Their addresses are not yet checked.
    pub verbs: Vec<Verb>,
    /// Likewise.
    pub touches: Vec<(Address, u8)>,
}

impl Plan {
    /// Whether a request with this header is within the limits.
    pub fn admits(request: Request) -> bool {
        request.list_bytes as usize <= MAX_LIST_BYTES
            && request.data_bytes as usize <= MAX_DATA_BYTES
    }

    /// Takes the list of such a request, unless it is malformed. Returns where its results go.
    pub fn read(&mut self, request: Request, mut list: &[u8]) -> Option<Range<usize>> {
        let data = request.data();
        let first_result = (data.end + HEADER_BYTES).next_multiple_of(64);
        let (mut written, mut results) = (data.start..data.start, first_result..first_result);
        self.verbs.clear();
        self.touches.clear();
        while !list.is_empty() {
            let take = |part: &mut Range<usize>, bytes| {
                let span = Span { offset: part.end as u32, bytes };
                part.end += padded(bytes);
                span
            };
            self.verbs.push(match WireVerb::take(&mut list)? {
                WireVerb::Read { address, bytes } => {
                    Verb::Read { address, span: take(&mut results, bytes) }
                }
                WireVerb::Write { address, bytes } => {
                    Verb::Write { address, span: take(&mut written, bytes) }
                }
                WireVerb::Cas { address, expected, new } => {
                    Verb::Cas { address, span: take(&mut results, 8), expected, new }
                }
                WireVerb::Mark { address, byte } => Verb::Mark { address, byte },
                WireVerb::Touch { address, byte } => {
                    self.touches.push((address, byte));
                    continue;
                }
            });
            if self.verbs.len() > Batch::MAX_VERBS || written.len() + results.len() > MAX_DATA_BYTES
            {
                return None;
            }
        }
        (written == data).then_some(results)
    }

    pub(super) fn only_reads(&self) -> bool {
        self.touches.is_empty() && self.verbs.iter().all(|it| matches!(it, Verb::Read { .. }))
    }
}

/// What a stream asks for.
#[derive(Debug, Default)]
pub(super) struct StreamPlan {
    pub writes: bool,
    /// Their addresses are not yet checked.
    pub extents: VecDeque<(Address, u32)>,
}

impl StreamPlan {
    pub fn admits(request: Request) -> bool {
        request.is_stream() && request.list_bytes as usize <= MAX_LIST_BYTES
    }

    /// Takes its list, unless that is malformed.
    pub fn read(mut list: &[u8]) -> Option<Self> {
        let mut this = Self::default();
        while !list.is_empty() {
            let (writes, extent) = match WireVerb::take(&mut list)? {
                WireVerb::Read { address, bytes: bytes @ 1.. } => (false, (address, bytes)),
                WireVerb::Write { address, bytes: bytes @ 1.. } => (true, (address, bytes)),
                _ => return None,
            };
            (this.extents.is_empty() || writes == this.writes).then_some(())?;
            this.writes = writes;
            this.extents.push_back(extent);
        }
        (this.bytes() <= Request::MAX_STREAM_BYTES).then_some(this)
    }

    /// How much is still to be moved.
    pub fn bytes(&self) -> u64 {
        self.extents.iter().map(|it| u64::from(it.1)).sum()
    }

    /// Takes so many bytes off its front, and tells `each` of their extents.
    pub fn advance(&mut self, mut bytes: usize, mut each: impl FnMut(Address, u32)) {
        while let Some((address, left)) = self.extents.front_mut().filter(|_| bytes > 0) {
            let step = bytes.min(*left as usize) as u32;
            each(*address, step);
            (*address, *left, bytes) = (*address + step, *left - step, bytes - step as usize);
            self.extents.pop_front_if(|it| it.1 == 0);
        }
    }
}
