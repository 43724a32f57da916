//! Checks a request of a `tcp` lane, and lays out its reply.

use std::ops::Range;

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
