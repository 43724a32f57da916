//! The part of a commit whose value is written in steps, and what it tells the node of a large value's memory.

use std::mem::take;

use fabric::{
    Batch,
    hooks::{Mistake, planted},
};
use layouts::{
    Geometry, Moment, Stamp,
    control::{BlockFate, Fate},
    index::KeyHash,
    record::{Division, Header, Record, Size},
};

use super::{Commit, Unwritten};
use crate::{
    Call, Error,
    protocol::{
        engine::Shortage,
        large::{Lack, Memory, Staged, Step, Transfer},
        op::{Outcome, rules::Change},
    },
    state::{Context, Reports},
};

fn size_of(call: &Call<'_>, geometry: &Geometry) -> Option<Size> {
    Size::of(call.key.len(), call.value.len(), geometry)
}

/// Whether a step must write bytes in the value's record.
fn needs_staging(size: Option<Size>, geometry: &Geometry) -> bool {
    size.is_none_or(|it| !it.is_in_blocks() && it.front_bytes(geometry) > 0)
}

impl Commit {
    /// Has its value go in steps, even if that is plain.
    pub fn transfer(&mut self) -> &mut Transfer {
        self.transfer.get_or_insert_default()
    }

    /// Adds the next bytes of its value to a step that is not full.
    pub fn add_to_step<'a>(
        &mut self,
        (index, call, hash): (usize, &'a Call<'a>, KeyHash),
        (step, buffers): (&mut Step, &mut Vec<&'a [u8]>),
        cx: &mut Context,
    ) -> Result<(), Lack> {
        let (size, writing) = (size_of(call, &cx.geometry), &mut self.transfer().writing);
        if let Some(size) = size.filter(|it| it.is_large()) {
            if matches!(writing.memory, Memory::None) {
                size.is_in_blocks().then_some(()).ok_or(Lack::Memory)?;
                let division = Division::of(call.key.len(), call.value.len(), &cx.geometry);
                writing.memory = Memory::Blocks(cx.take_blocks(division).ok_or(Lack::Memory)?);
            }
            if !writing.add_memory((index, call), size, (step, buffers), &cx.geometry) {
                return Ok(());
            }
        }
        if needs_staging(size, &cx.geometry) {
            if writing.staged.is_none() {
                let staged = self.stage(call, hash, cx).map_err(Lack::Record)?;
                self.transfer().writing.staged = Some(staged);
            }
            self.transfer().writing.add_record((index, call), (step, buffers));
        }
        Ok(())
    }

    /// The header of its record, unless that is a head.
    pub fn staged_header(&self, call: &Call<'_>, cx: &mut Context) -> Header {
        let (key_bytes, size) = (call.key.len(), size_of(call, &cx.geometry));
        let body_bytes = size.map_or(call.value.len(), |it| it.body_bytes(key_bytes, &cx.geometry));
        let expiry = self.change.ttl(call).expiry(|| cx.clock.now());
        Header::new(key_bytes, body_bytes, expiry, size)
    }

    fn stage(
        &mut self,
        call: &Call<'_>,
        hash: KeyHash,
        cx: &mut Context,
    ) -> Result<Staged, Shortage> {
        let (granted, header) =
            (self.transfer().writing.granted_version(), self.staged_header(call, cx));
        // The node knows the segments by the version of its grant. A record with another version
        // must say which that was, or nobody could ever report the segments dead.
        let header = self.given_version.and(granted).map_or(header, |it| header.owned_by(it));
        let record = self.allocate(header, hash, granted, cx)?;
        Ok(Staged {
            record,
            word: take(&mut self.written),
            header,
            version: self.version,
            sum: None,
        })
    }

    #[cold]
    pub(super) fn discard_staged(&mut self, cx: &mut Context) {
        if let Some(Staged { word, .. }) = self.transfer().writing.staged.take() {
            cx.note_garbage(word.address(), word.class().bytes());
        }
    }

    /// Posts what is left of the record, once the steps have written the value.
    #[cold]
    pub(super) fn post_bulk_record(
        &mut self,
        call: &Call<'_>,
        hash: KeyHash,
        batch: &mut Batch,
        cx: &mut Context,
    ) -> Result<(), Unwritten> {
        let (size, writing) = (size_of(call, &cx.geometry), &mut self.transfer().writing);
        let is_staged = writing.staged.as_ref().is_some_and(|it| it.sum.is_some());
        if size.is_some_and(Size::is_large) && !writing.has_filled_memory()
            || needs_staging(size, &cx.geometry) && !is_staged
            || writing.lacks_owners()
        {
            return Err(Unwritten::Bulk);
        } else if size.is_some_and(Size::is_in_blocks) {
            let body = writing.head(call, &cx.geometry);
            self.post_body(call, hash, (&body, size, None), batch, cx)?;
            if !planted(Mistake::LeaveBlocksUnowned) {
                self.transfer().writing.post_owners(hash, batch, &cx.geometry);
            }
            return Ok(());
        }
        let staged = writing.staged.take();
        let staged =
            staged.map_or_else(|| self.stage(call, hash, cx), Ok).map_err(Unwritten::Starved)?;
        self.transfer().writing.post_start(&staged, call, staged.record.stamp(&cx.geometry), batch);
        self.written = staged.word;
        Ok(())
    }

    /// After its CAS has named a large value.
    #[cold]
    pub(super) fn report_named(&mut self, cx: &mut Context) {
        let (version, expiry) = (self.version, self.expiry);
        match take(&mut self.transfer().writing.memory) {
            Memory::Blocks(runs) => cx.reports.add_blocks(&runs, BlockFate::Written(expiry)),
            Memory::Segments(grant) => cx.reports.add_fate(grant.version, Fate::Live(expiry)),
            Memory::None if cx.geometry.has_blocks() => {}
            Memory::None => cx.reports.add_fate(version, Fate::Live(expiry)),
        }
    }

    /// After its CAS has replaced the record of a large value, which starts with these bytes.
    ///
    /// If that record's segment has been retired since, it is intact but has no stamp to be checked with.
    /// Freeing memory on the word of an unchecked record could free another value's.
    #[cold]
    pub(super) fn report_replaced(&self, bytes: &[u8], stamp: Option<Stamp>, cx: &mut Context) {
        let lives_on = self.change == Change::Renew && !planted(Mistake::FreeLargeOnNewExpiry);
        if !lives_on {
            cx.report_dead_value(bytes, stamp);
            // The reports of a writer go with its next request for memory.
            if !self.change.writes_record() {
                cx.reports.hurry();
            }
        } else if cx.geometry.has_blocks() && self.expiry != Moment::NEVER {
            let record = stamp.and_then(|it| Record::parse(bytes, it));
            match record.and_then(|it| it.header.head(it.body, &cx.geometry)) {
                Some(head) => cx.reports.add_blocks(&head.runs, BlockFate::Renewed(self.expiry)),
                None => cx.reports.add_uncounted_garbage(),
            }
            cx.reports.hurry();
        }
    }

    /// Once the call has ended: reports memory that it was given and did not see named. If its CAS may
    /// yet land, freeing that would leave a slot naming free memory.
    pub fn end_transfer(&mut self, outcome: &Outcome, reports: &mut Reports) {
        let is_in_doubt = matches!(outcome, Outcome::Failed(Error::MaybeApplied(_)))
            && !planted(Mistake::FreeLargeInDoubt);
        match self.transfer.take().map(|it| it.writing.memory).unwrap_or_default() {
            Memory::None => {}
            Memory::Segments(grant) if is_in_doubt => {
                reports.add_fate(grant.version, Fate::Unknown)
            }
            Memory::Segments(grant) => reports.add_fate(grant.version, Fate::Dead),
            Memory::Blocks(runs) if is_in_doubt => reports.add_blocks(&runs, BlockFate::InDoubt),
            Memory::Blocks(runs) => reports.add_blocks(&runs, BlockFate::Unused),
        }
    }
}
