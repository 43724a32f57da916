//! Which blocks the values of a snapshot get: one after another, through one segment at a time.
//!
//! The size of a head depends on its runs. So the pass that plans the records' places takes the same
//! steps as the pass that writes them, with any segments.

use layouts::{
    Geometry, Run, SegmentId,
    record::{Division, Head},
    snapshot::EntryHead,
};

use super::space::Full;

#[derive(Debug, Default)]
pub struct BlockCursor {
    /// What is left of the latest segment.
    rest: Option<Run>,
}

impl BlockCursor {
    /// The runs of an entry's value. `segment` gives each new one.
    pub fn take(
        &mut self,
        entry: EntryHead,
        geometry: &Geometry,
        mut segment: impl FnMut() -> Result<SegmentId, Full>,
    ) -> Result<Vec<Run>, Full> {
        let division = Division::of(entry.key_bytes, entry.value_bytes, geometry);
        // To begin in a segment that is partly used can take one run more.
        self.rest.take_if(|_| {
            division.most_runs <= division.blocks.div_ceil(geometry.blocks_per_segment())
        });
        let (mut runs, mut left) = (Vec::new(), division.blocks);
        while left > 0 {
            let rest = match &mut self.rest {
                Some(rest) if rest.count > 0 => rest,
                rest => rest.insert(geometry.all_blocks(segment()?)),
            };
            let run = rest.take(left);
            left -= run.count;
            runs.push(run);
        }
        Ok(runs)
    }
}

/// The length of the body of an entry's head.
pub fn body_bytes(entry: EntryHead, runs: Vec<Run>, geometry: &Geometry) -> usize {
    let division = Division::of(entry.key_bytes, entry.value_bytes, geometry);
    let sums = vec![0; division.spread(&runs, geometry).checks()];
    let remainder = &vec![0; entry.value_bytes - division.stored_bytes];
    Head { runs, sums, remainder }.encode(geometry).len()
}
