//! Reads values, or parts of them, and checks each checksum as soon as its bytes have come.

use std::{ops::Range, sync::Arc};

use fabric::{Buffers, Cost};
use layouts::{
    Stamp,
    index::Slot,
    record::{Header, Spread, Stored, Sum, Summing},
};

use super::{
    chain::{scatter, slices},
    step::{Part, Step},
    transfer::Transfer,
};
use crate::{
    Call, Error,
    protocol::{
        engine::{Pinned, SessionLane, Stop},
        op::{Outcome, Sink},
    },
    state::Context,
};

/// Where the value of a held record is, and what its bytes must come to.
#[derive(Debug)]
struct Layout {
    spread: Arc<Spread>,
    expected: Expected,
    remainder: Vec<u8>,
}

#[derive(Debug)]
enum Expected {
    Sums(Vec<u64>),
    /// The record is plain, so its own checksum covers the value. It starts with this sum.
    Record(Stamp, Box<Sum>),
}

#[derive(Debug, Default)]
pub struct Reading {
    /// It holds addresses, so it is made anew each time that the record is read.
    layout: Option<Layout>,
    summing: Option<Summing>,
    /// Whether it has kept bytes from an earlier section. A suspension may have spoilt the last of those.
    was_resumed: bool,
    /// For a call with no buffers: what it has taken of the window's values.
    place: Range<usize>,
    /// Where the first that it took began.
    pub first_place: Option<usize>,
}

impl Reading {
    pub fn forget_layout(&mut self, keeps_bytes: bool) {
        self.layout = None;
        self.summing.take_if(|_| !keeps_bytes);
        self.was_resumed = self.summing.is_some();
    }

    /// Takes the bytes that it must read again off the end of the window's values.
    fn give_up_void_place(&mut self, values: &mut Vec<u8>) {
        if self.summing.is_none() && self.place.end == values.len() {
            values.truncate(std::mem::take(&mut self.place).start);
        }
    }

    /// Makes its place the end of the window's values, with the bytes that it has read so far.
    fn move_place_to_end(&mut self, values: &mut Vec<u8>) {
        // An empty place may lie beyond the end, if another read has given its own up.
        let has_bytes = self.summing.is_some() && !self.place.is_empty();
        let kept = if has_bytes { self.place.clone() } else { 0..0 };
        self.place = values.len()..values.len() + kept.len();
        self.first_place.get_or_insert(self.place.start);
        values.extend_from_within(kept);
    }

    /// After a checksum has failed: says whether that shows damage. The window may go on after an error,
    /// so the read starts over either way.
    fn note_wrong_sum(&mut self) -> bool {
        self.summing = None;
        !std::mem::take(&mut self.was_resumed)
    }
}

/// What a step has done for a read.
#[derive(Debug)]
pub enum Progress {
    Going,
    /// The record's segment has been retired during the section, so the key must be looked up again.
    Stale,
    Ended(Result<Outcome, Error>),
}

/// A call that holds the record of its key, which `word` names.
pub struct Reader<'a> {
    pub index: usize,
    pub call: &'a Call<'a>,
    pub word: Slot,
    pub transfer: &'a mut Transfer,
    pub progress: Progress,
    pub cost: Cost,
}

/// What one step reads for one call.
struct Plan {
    /// The part of the value that the call wants, and that the step reads.
    wanted: Range<usize>,
    read: Range<usize>,
    is_last: bool,
}

impl Plan {
    /// What is read only to be checked, before and after the wanted bytes.
    fn unwanted(&self) -> [usize; 2] {
        let Self { wanted, read, .. } = self;
        let inside = |offset: usize| offset.clamp(read.start, read.end);
        [inside(wanted.start) - read.start, read.end - inside(wanted.end)]
    }

    /// Where an offset of the value is among the wanted bytes.
    fn place_of(&self, offset: usize) -> usize {
        offset.clamp(self.wanted.start, self.wanted.end) - self.wanted.start
    }
}

impl Reader<'_> {
    fn header(&self) -> Header {
        self.transfer.record.as_ref().expect("the record was read").0
    }

    fn layout(&self, cx: &Context) -> Result<Layout, Progress> {
        let (header, body) = self.transfer.record.as_ref().expect("the record was read");
        let (address, damaged) = (self.word.address(), || self.damaged());
        (header.class() == Some(self.word.class())).then_some(()).ok_or_else(damaged)?;
        if header.size().is_some() {
            let Stored { spread, sums, remainder } =
                Stored::parse(header, body, address, &cx.geometry).ok_or_else(damaged)?;
            let (expected, remainder) = (Expected::Sums(sums), remainder.to_vec());
            return Ok(Layout { spread: spread.into(), expected, remainder });
        }
        let (stamp, mut sum) = (cx.view.stamp(address).ok_or(Progress::Stale)?, Sum::default());
        sum.add(&header.front(self.call.key, &[], header.version()).1[8..]);
        let value = (address + header.key_end() as u32, header.value_bytes() as u32);
        let (spread, expected) = (Spread::whole([value]), Expected::Record(stamp, sum.into()));
        Ok(Layout { spread: spread.into(), expected, remainder: Vec::new() })
    }

    fn damaged(&self) -> Progress {
        Progress::Ended(Err(Error::bad_record(self.word.address())))
    }

    /// Adds its next bytes to a step, and makes room for them.
    fn plan(
        &mut self,
        step: &mut Step,
        sink: &mut Sink<'_, '_>,
        cx: &Context,
    ) -> Result<Plan, Progress> {
        if self.transfer.reading.layout.is_none() {
            self.transfer.reading.layout = Some(self.layout(cx)?);
        }
        let failed = |error| Progress::Ended(Err(error));
        let wanted = sink.wanted(self.call.kind, self.header().value_bytes()).map_err(failed)?;
        let (reading, values) = (&mut self.transfer.reading, &mut *sink.values);
        let has_buffers = self.call.kind.buffers().is_some();
        // A value grows at the end of the vector, so that each part is zeroed just before it is read.
        if !has_buffers && (reading.summing.is_none() || reading.place.end != values.len()) {
            values.try_reserve(wanted.len()).map_err(|it| failed(Error::not_applied(it)))?;
            reading.move_place_to_end(values);
        }
        let Reading { layout, summing, place, .. } = reading;
        let Layout { spread, expected, .. } = layout.as_ref().expect("it was made above");
        let checked = spread.covering(wanted.clone());
        let partial =
            if let Expected::Record(_, sum) = expected { Some((**sum).clone()) } else { None };
        let summing = summing.get_or_insert(Summing { at: checked.start, partial });
        let read = step.add((self.index, Part::Resumable), spread, summing, checked.end);
        let plan = Plan { is_last: read.end == checked.end, wanted, read };
        if !has_buffers {
            place.end =
                place.start + plan.place_of(if plan.is_last { usize::MAX } else { plan.read.end });
            values.resize(place.end, 0);
            step.is_cached = true;
        }
        Ok(plan)
    }

    /// Takes what a step has read for it. Says whether that has passed its checksums.
    fn check(&mut self, summing: Summing, sums: &[u64]) -> bool {
        let (header, reading) = (self.header(), &mut self.transfer.reading);
        let start = reading.summing.replace(summing).map_or(0, |it| it.at);
        let Layout { spread, expected, .. } = reading.layout.as_ref().expect("it was planned");
        match expected {
            Expected::Sums(all) => all[spread.check_at(start)..].starts_with(sums),
            Expected::Record(stamp, _) => sums.iter().all(|&it| header.has_sum(it, *stamp)),
        }
    }

    /// Gives the call the remainder, which was checked with its record.
    fn finish(&mut self, plan: &Plan, sink: &mut Sink<'_, '_>) -> Outcome {
        let (header, Reading { layout, place, .. }) = (self.header(), &self.transfer.reading);
        let Layout { spread, remainder, .. } = layout.as_ref().expect("it was planned");
        let [start, end] =
            [plan.wanted.start, plan.wanted.end].map(|it| it.saturating_sub(spread.bytes()));
        let (bytes, at) = (&remainder[start..end], plan.place_of(spread.bytes()));
        match self.call.kind.buffers() {
            Some(own) => {
                scatter(bytes, sink.own_buffers(own), at);
                Outcome::Filled(plan.wanted.len(), header.version())
            }
            None => {
                scatter(bytes, &mut [&mut sink.values[place.clone()]], at);
                Outcome::Value(place.clone(), header.version(), header.expiry())
            }
        }
    }
}

/// Takes one step for as many of the readers as it has room for.
pub async fn read_step(
    section: &mut Pinned<impl SessionLane>,
    mut step: Step,
    readers: &mut [Reader<'_>],
    sink: &mut Sink<'_, '_>,
) -> Result<(), Stop> {
    readers.sort_by_key(|it| it.call.kind.buffers().map(|it| it.range().start));
    readers.iter_mut().for_each(|it| it.transfer.reading.give_up_void_place(sink.values));
    let mut planned = Vec::new();
    for reader in readers {
        match (!step.is_full()).then(|| reader.plan(&mut step, sink, &section.cx)) {
            Some(Ok(plan)) => planned.push((reader, plan)),
            Some(Err(progress)) => reader.progress = progress,
            None => break,
        }
    }
    let mut scratch = vec![0; planned.iter().flat_map(|it| it.1.unwanted()).sum()];
    let mut buffers = destinations(&planned, sink, &mut scratch);
    let mut shares = step.run(section, Buffers::Read(&mut buffers)).await?.into_iter().peekable();
    for (reader, plan) in planned {
        let share = shares.next_if(|it| it.call == reader.index);
        reader.cost = share.as_ref().map(|it| it.cost).unwrap_or_default();
        if !share.is_none_or(|it| reader.check(it.summing, &it.sums)) {
            if reader.transfer.reading.note_wrong_sum() {
                confirm_access(section, reader.word).await?;
                reader.progress = reader.damaged();
            }
        } else if plan.is_last {
            reader.progress = Progress::Ended(Ok(reader.finish(&plan, sink)));
        }
    }
    Ok(())
}

/// Where the bytes of a step go. The readers are in the order of their buffers, and of their places.
fn destinations<'a>(
    planned: &[(&mut Reader<'_>, Plan)],
    sink: &'a mut Sink<'_, '_>,
    mut scratch: &'a mut [u8],
) -> Vec<&'a mut [u8]> {
    let (mut values, mut buffers) = (Rest(&mut sink.values[..], 0), Rest(&mut *sink.buffers, 0));
    let mut all = Vec::new();
    for (reader, plan) in planned.iter().filter(|it| !it.1.read.is_empty()) {
        let [before, after] = plan.unwanted().map(|bytes| scratch.split_off_mut(..bytes));
        let own = plan.place_of(plan.read.start)..plan.place_of(plan.read.end);
        all.extend(before);
        match reader.call.kind.buffers() {
            Some(it) => {
                all.extend(slices(buffers.take(it.range()).iter_mut().map(|it| &mut **it), own))
            }
            None => all.push(&mut values.take(reader.transfer.reading.place.clone())[own]),
        }
        all.extend(after);
    }
    all.retain(|it| !it.is_empty());
    all
}

/// The end of a slice, and the index at which that starts.
struct Rest<'a, T>(&'a mut [T], usize);

impl<'a, T> Rest<'a, T> {
    fn take(&mut self, range: Range<usize>) -> &'a mut [T] {
        let passed = self.0.split_off_mut(..range.end - self.1).expect("the range was checked");
        let start = range.start - std::mem::replace(&mut self.1, range.end);
        &mut passed[start..]
    }
}

/// A card may finish a long READ after a suspension, from memory that has been reused. It refuses the
/// next, so a value counts as damaged only if one more READ is answered.
async fn confirm_access(section: &mut Pinned<impl SessionLane>, word: Slot) -> Result<(), Stop> {
    section.batch.clear();
    section.batch.read(word.address(), 8);
    section.final_round_trip().await
}

#[cfg(test)]
mod tests {
    use layouts::Moment;

    use super::*;

    fn under_way(place: Range<usize>) -> Reading {
        Reading { summing: Some(Summing::default()), place, ..Reading::default() }
    }

    #[test]
    fn a_read_keeps_its_bytes_and_may_have_an_empty_place_beyond_the_end() {
        for (place, after, all) in [(1..3, 4..6, &b"abcdbc"[..]), (9..9, 4..4, b"abcd")] {
            let (mut reading, mut values) = (under_way(place), b"abcd".to_vec());
            reading.move_place_to_end(&mut values);
            assert_eq!((reading.place, &values[..]), (after, all));
        }
    }

    #[test]
    fn bytes_that_fail_their_checksum_are_read_again_and_show_damage_unless_they_were_kept() {
        let mut reading = under_way(0..4);
        reading.forget_layout(true);
        assert!(!reading.note_wrong_sum() && reading.summing.is_none());
        reading.summing = Some(Summing::default());
        assert!(reading.note_wrong_sum() && reading.summing.is_none());
    }

    #[test]
    fn a_plain_record_that_gets_a_new_expiry_is_summed_anew() {
        let mut transfer = Transfer::default();
        transfer.hold(Header::new(3, 5000, Moment(1), None), &[]);
        transfer.reading = under_way(0..4);
        transfer.hold(Header::new(3, 5000, Moment(2), None), &[]);
        assert!(transfer.reading.summing.is_none());
    }
}
