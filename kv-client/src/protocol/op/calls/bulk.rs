//! Moves the bulk values of a window together, and asks for the memory of all at once.

use std::mem::take;

use fabric::{Buffers, Cost, hooks::reached};
use layouts::{
    Geometry,
    control::BlockSource,
    record::{Division, Size},
};

use super::{CallMachine, Calls};
use crate::{
    Call,
    protocol::{
        engine::{Abort, Overcome, Pinned, SessionLane, Shortage, Stop, Worker, indices},
        large::{Lack, Memory, Progress, Reader, Step, Transfer, read_step},
        op::Outcome,
    },
    state::{BlockList, Context},
    types::Kind,
};

/// The calls that wait for a step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Blocked {
    pub reads: u64,
    pub writes: u64,
    /// The writes that have paused for their blocks or their whole segments.
    unplaced: u64,
}

/// The most that a window asks for beyond its first value. In a cache, that memory costs keys.
fn most_ahead_bytes(geometry: &Geometry) -> u64 {
    (u64::from(geometry.segments() / 8) * u64::from(geometry.segment_bytes())).min(16 << 20)
}

impl<M: CallMachine> Calls<'_, '_, '_, M> {
    /// Has the plain values of registered memory go in steps, which copy nothing.
    #[cold]
    pub(super) fn spare_copies(&mut self, active: u64, section: &Pinned<impl SessionLane>) {
        let least = section.cx.geometry.least_direct_bytes() as usize;
        for index in indices(active) {
            let (call, operation) = (&self.calls[index], self.machines[index].operation());
            if let Kind::GetInto(own) = call.kind {
                let buffers = self.sink.own_buffers(own).iter().map(|it| &**it);
                operation.lookup.leaves_value = section.are_registered(buffers);
            } else if call.value.len() >= least
                && section.are_registered(call.value.parts().iter().copied())
            {
                reached("a plain value was written in a step");
                operation.commit.transfer();
            }
        }
    }

    fn transfer(&mut self, index: usize) -> &mut Transfer {
        self.machines[index].operation().commit.transfer()
    }

    /// A step for those of some calls that are still pending, and those calls. None if the section must end.
    fn begin_step(
        &mut self,
        calls: u64,
        section: &mut Pinned<impl SessionLane>,
    ) -> Result<Option<(Step, u64)>, Stop> {
        section.deadline.remaining().ok_or(Stop::TimedOut)?;
        let pending = indices(calls).filter(|&it| self.results[it].outcome.is_pending());
        let calls = pending.fold(0, |all, it| all | 1 << it);
        let setbacks = indices(calls).map(|it| self.transfer(it).setbacks).max().unwrap_or(0);
        Ok((!section.should_pause()).then(|| (Step::new(section, setbacks), calls)))
    }

    fn note_failure(&mut self, calls: u64, stop: Stop) -> Stop {
        for index in indices(calls).filter(|_| stop == Stop::Suspended) {
            self.transfer(index).setbacks += 1;
        }
        stop
    }

    /// A batch has its whole time again after each bulk value.
    fn note_whole_value(&self, section: &mut Pinned<impl SessionLane>) {
        if self.calls.len() > 1 {
            section.deadline.renew();
        }
    }

    pub(super) async fn read_bulk(
        &mut self,
        section: &mut Pinned<impl SessionLane>,
    ) -> Result<Overcome, Abort> {
        let blocked = take(&mut self.blocked.reads);
        let Some((step, blocked)) = self.begin_step(blocked, section)? else {
            reached("a long read paused");
            return Ok(Overcome::Paused);
        };
        let all = self.calls.iter().zip(&mut *self.machines).enumerate();
        let readers = all.filter(|it| blocked >> it.0 & 1 == 1).map(|(index, (call, machine))| {
            let (operation, progress, cost) =
                (machine.operation(), Progress::Going, Cost::default());
            let (word, transfer) = (operation.lookup.word, operation.commit.transfer());
            Reader { index, call, word, transfer, progress, cost }
        });
        let mut readers = Vec::from_iter(readers);
        let result = read_step(section, step, &mut readers, &mut self.sink).await;
        let mut finished = 0;
        for (index, progress, cost) in
            Vec::from_iter(readers.into_iter().map(|it| (it.index, it.progress, it.cost)))
        {
            self.results[index].cost += cost;
            match progress {
                Progress::Stale => self.machines[index].operation().restart(),
                Progress::Ended(outcome) if result.is_ok() => {
                    self.finish(index, outcome, &mut section.cx);
                    self.note_whole_value(section);
                    finished |= 1 << index;
                }
                _ => {}
            }
        }
        result.map_err(|stop| self.note_failure(blocked, stop))?;
        Ok(Overcome::Finished(finished))
    }

    /// Closes the gaps that reads which were given up have left among the window's values.
    pub(super) fn compact_values(&mut self) {
        let transfers = self.machines.iter_mut().flat_map(|it| &it.operation().commit.transfer);
        let Some(first) = transfers.filter_map(|it| it.first_place()).min() else { return };
        let ranges = self.results.iter_mut().filter_map(|it| match &mut it.outcome {
            Outcome::Value(range, ..) if range.start >= first => Some(range),
            _ => None,
        });
        let (mut ranges, mut end) = (Vec::from_iter(ranges), first);
        ranges.sort_unstable_by_key(|it| (it.start, it.end));
        // Reads of one key may share their range.
        for same in ranges.chunk_by_mut(|a, b| a == b) {
            let (old, new) = (same[0].clone(), end..end + same[0].len());
            if old != new && !old.is_empty() {
                self.sink.values.copy_within(old, end);
            }
            end = new.end;
            same.iter_mut().for_each(|it| **it = new.clone());
        }
        self.sink.values.truncate(end);
    }

    pub(super) async fn write_bulk(
        &mut self,
        section: &mut Pinned<impl SessionLane>,
    ) -> Result<Overcome, Abort> {
        let blocked = take(&mut self.blocked.writes);
        let Some((mut step, blocked)) = self.begin_step(blocked, section)? else {
            reached("a long write paused");
            return Ok(Overcome::Paused);
        };
        let (mut buffers, mut first_lack, mut unplaced) = (Vec::new(), None, 0);
        for index in indices(blocked) {
            let (call, operation) = (&self.calls[index], self.machines[index].operation());
            let (hash, commit) = (operation.lookup.hash(), &mut operation.commit);
            let writing = &mut commit.transfer().writing;
            if step.is_full() {
                break;
            } else if writing.has_filled_memory() && writing.lacks_owners() {
                writing.write_owners(hash, section).await?;
                continue;
            }
            let added =
                commit.add_to_step((index, call, hash), (&mut step, &mut buffers), &mut section.cx);
            first_lack = first_lack.or(added.err().map(|lack| (index, lack)));
            unplaced |= u64::from(matches!(added, Err(Lack::Memory))) << index;
        }
        // The window knows only its first blocked call, and that is the one which a refusal ends.
        match first_lack.filter(|it| step.is_empty() && indices(blocked).next() == Some(it.0)) {
            Some((_, Lack::Record(shortage))) => {
                return Err(self.lack_records(blocked, shortage, &mut section.cx));
            }
            Some((_, Lack::Memory)) => {
                section.cx.segments.request_unless_open();
                self.blocked.unplaced = unplaced;
                return Ok(Overcome::Paused);
            }
            None => {}
        }
        let shares = step.run(section, Buffers::Write(&buffers)).await;
        for share in shares.map_err(|stop| self.note_failure(blocked, stop))? {
            self.results[share.call].cost += share.cost;
            let writing = &mut self.transfer(share.call).writing;
            writing.absorb(share);
            if writing.has_filled_memory() || writing.staged.is_some() {
                self.note_whole_value(section);
            }
        }
        Ok(Overcome::Finished(0))
    }

    /// Asks for the segments that the later records of these calls will fill, beside the one that is awaited.
    fn lack_records(&mut self, calls: u64, shortage: Shortage, cx: &mut Context) -> Abort {
        let segment_bytes = cx.geometry.segment_bytes();
        let (mut more, mut room) = (0, segment_bytes);
        for index in indices(calls) {
            let (call, commit) = (&self.calls[index], &self.machines[index].operation().commit);
            if Size::of(call.key.len(), call.value.len(), &cx.geometry)
                .is_some_and(Size::is_in_blocks)
            {
                continue;
            }
            let bytes = commit.staged_header(call, cx).class().map_or(0, |it| it.bytes());
            (more, room) =
                room.checked_sub(bytes).map_or((more + 1, segment_bytes - bytes), |it| (more, it));
        }
        let most = most_ahead_bytes(&cx.geometry) / u64::from(segment_bytes);
        cx.segments.request_ahead(more.min(most as usize), shortage.bytes);
        shortage.into()
    }

    /// Gets the memory of the first write that has paused for it, and of the next few. An error is the first's.
    pub(super) async fn await_large_memory(
        &mut self,
        worker: &mut Worker<impl SessionLane>,
    ) -> Result<(), Stop> {
        let (geometry, mut bytes) = (worker.session().geometry, 0);
        let near =
            indices(take(&mut self.blocked.unplaced)).enumerate().take_while(|&(place, index)| {
                bytes += self.calls[index].value.len() as u64;
                place == 0 || bytes <= most_ahead_bytes(&geometry)
            });
        match Vec::from_iter(near.map(|it| it.1)) {
            calls if calls.is_empty() => Ok(()),
            calls if geometry.has_blocks() => self.await_blocks(&calls, worker).await,
            calls => self.await_segments(&calls, worker).await,
        }
    }

    async fn await_blocks(
        &mut self,
        calls: &[usize],
        worker: &mut Worker<impl SessionLane>,
    ) -> Result<(), Stop> {
        let geometry = worker.session().geometry;
        let divide = |call: &Call<'_>| Division::of(call.key.len(), call.value.len(), &geometry);
        let all = Vec::from_iter(calls.iter().map(|&it| (it, divide(&self.calls[it]))));
        let (least, sum) = (all[0].1.blocks, all.iter().map(|it| it.1.blocks).sum());
        let runs = match all[0].1.fits_anywhere() {
            true => worker.await_blocks((least, sum), BlockSource::Any).await?,
            false => worker.await_blocks((least, least), BlockSource::EmptySegments).await?,
        };
        let mut lent = BlockList::from(runs);
        for (index, division) in all {
            if let Some(runs) = lent.take(division) {
                self.transfer(index).writing.memory = Memory::Blocks(runs);
            }
        }
        worker.keep_blocks(lent);
        Ok(())
    }

    async fn await_segments(
        &mut self,
        calls: &[usize],
        worker: &mut Worker<impl SessionLane>,
    ) -> Result<(), Stop> {
        let geometry = worker.session().geometry;
        let values = Vec::from_iter(calls.iter().map(|&index| {
            let (call, hash) = (&self.calls[index], self.machines[index].operation().lookup.hash());
            (
                hash,
                Size::of(call.key.len(), call.value.len(), &geometry).map_or(0, |it| it.segments),
            )
        }));
        let mut first_error = None;
        for (&index, result) in calls.iter().zip(worker.await_whole_segments(&values).await) {
            match result {
                Ok(grant) => {
                    self.transfer(index).writing.memory =
                        grant.map_or(Memory::None, Memory::Segments)
                }
                Err(stop) => first_error = first_error.or((index == calls[0]).then_some(stop)),
            }
        }
        first_error.map_or(Ok(()), Err)
    }
}
