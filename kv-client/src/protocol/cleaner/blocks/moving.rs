//! Copies the blocks that a value has in an evacuated segment, and makes a head that lists the copies.
//!
//! The value keeps its version, its checksums and its other blocks.

use fabric::{Batch, Buffers, Direct};
use layouts::{
    Moment, Run,
    control::{BlockFate, Contents},
    index::{KeyHash, Slot},
    record::{Division, Head, Header},
};

use super::{Survey, inquiry::Target};
use crate::{
    protocol::{
        engine::{Abort, Pinned, SessionLane, Shortage, Stop},
        large::{copy, write_owners},
    },
    state::{BlockList, Context},
};

pub(super) struct Move {
    /// For the new head, and its bytes.
    pub word: Slot,
    record: Vec<u8>,
    expiry: Moment,
    /// The blocks that were copied, and the copies.
    old: Vec<Run>,
    new: Vec<Run>,
}

impl Move {
    /// Writes all but the head. None if the survey has too little room, or the head cannot list it.
    pub async fn copy(
        target: &Target,
        hash: KeyHash,
        survey: &mut Survey,
        section: &mut Pinned<impl SessionLane>,
    ) -> Result<Option<Self>, Abort> {
        let old = Vec::from_iter(target.runs.iter().copied().filter(|&it| survey.has(it)));
        let Some(new) = survey.room.as_mut().and_then(|it| it.take(any(Run::total(&old)))) else {
            return Ok(None);
        };
        let mut copies = BlockList::from(new.clone());
        let replace = |&run: &Run| match survey.has(run) {
            true => copies.take(any(run.count)).expect("there are as many"),
            false => vec![run],
        };
        let runs = target.runs.iter().flat_map(replace).collect();
        let mut this =
            Self { word: Slot::EMPTY, record: Vec::new(), expiry: Moment::NEVER, old, new };
        match this.write(target, runs, hash, section).await {
            Ok(true) => Ok(Some(this)),
            result => {
                this.discard(survey, &mut section.cx);
                result.map(|_| None)
            }
        }
    }

    async fn write(
        &mut self,
        target: &Target,
        runs: Vec<Run>,
        hash: KeyHash,
        section: &mut Pinned<impl SessionLane>,
    ) -> Result<bool, Abort> {
        let (geometry, (old, key, body)) =
            (section.cx.geometry, target.record.as_ref().expect("it is sound"));
        if runs.len() > Division::of(key.len(), old.value_bytes(), &geometry).most_runs as usize {
            return Ok(false);
        }
        let body =
            Head { runs, ..old.head(body, &geometry).expect("it is sound") }.encode(&geometry);
        let header = Header::new(key.len(), body.len(), old.expiry(), old.size());
        let class = header.class().expect("it fits a segment");
        let shortage = Shortage { contents: Contents::MovedRecords, bytes: class.bytes() };
        section
            .cx
            .segments
            .reserve(shortage.contents, shortage.bytes)
            .then_some(())
            .ok_or(shortage)?;
        self.copy_blocks(section).await?;
        write_owners(&self.new, hash, section).await?;
        let record = section
            .cx
            .allocate_record(shortage.contents, shortage.bytes, old.expiry())
            .ok_or(shortage)?;
        self.record.resize(header.end().next_multiple_of(8), 0);
        header.encode(&mut self.record, key, &body, old.version(), record.stamp(&geometry));
        (self.word, self.expiry) =
            (Slot::new(record.address, class, target.word.fingerprint()).large(true), old.expiry());
        Ok(true)
    }

    async fn copy_blocks(&self, section: &mut Pinned<impl SessionLane>) -> Result<(), Stop> {
        let geometry = section.cx.geometry;
        let [from, to] = [&self.old, &self.new]
            .map(|it| Vec::from_iter(it.iter().map(|&it| geometry.extent_of(it))));
        let mut bytes = vec![0; (Run::total(&self.old) * geometry.block_bytes()) as usize];
        let read =
            Direct { extents: &from, buffers: Buffers::Read(&mut [&mut bytes]), is_cached: true };
        copy(section, read, 1 << 20, &mut |_| {}).await?;
        let write = Direct { extents: &to, buffers: Buffers::Write(&[&bytes]), is_cached: true };
        copy(section, write, 1 << 20, &mut |_| {}).await.map(drop)
    }

    /// Posts the head, and returns its word.
    pub fn post(&self, target: &Target, batch: &mut Batch, cx: &Context) -> Slot {
        batch.write(self.word.address(), self.record.len() as u32).copy_from_slice(&self.record);
        target.uses.carry_to(cx.references.of(self.word.address()), batch);
        self.word
    }

    /// After its CAS has won.
    pub fn report(self, cx: &mut Context) {
        cx.reports.add_blocks(&self.new, BlockFate::Moved(self.expiry));
        cx.report_dead_blocks(&self.old);
    }

    /// After a CAS whose outcome is unknown.
    pub fn doubt(self, cx: &mut Context) {
        cx.reports.add_blocks(&self.new, BlockFate::InDoubt);
    }

    /// Once no slot can come to name it.
    pub fn discard(self, survey: &mut Survey, cx: &mut Context) {
        if self.word != Slot::EMPTY {
            cx.note_garbage(self.word.address(), self.word.class().bytes());
        }
        survey.room.get_or_insert_default().append(self.new.into());
    }
}

/// So many blocks, in any number of runs.
fn any(blocks: u32) -> Division {
    Division { blocks, most_runs: blocks, stored_bytes: 0 }
}
