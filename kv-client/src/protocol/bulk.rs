//! Moves the bytes of a bulk value, which no batch need hold.
//!
//! That can take longer than a lease, so it pauses between segments if the node is waiting. The
//! operation then looks its key up again, and a read goes on only if the version is the same.

use fabric::hooks::{Mistake, planted, reached};
use layouts::{
    Address, Moment,
    control::{Contents, Fate, WholeGrant},
    record::{Header, Manifest, Size, Sum},
};

use super::{
    Conduit, Outcome, Sink, Stop, Worker, operation::Operation, stream::Chain, window::Carried,
};
use crate::{Call, Error, state::Context, types::Kind};

/// A value that has no buffer of its own gets its memory this much at a time, so that zeroing it
/// brings it into the CPU's cache and costs no more.
const GROWTH_BYTES: u32 = 256 << 10;

/// What an operation keeps of a bulk value, or of a record that it copies.
#[derive(Debug, Default)]
pub struct Bulk {
    /// The record that it has read, with as much of its body as was needed.
    pub held: Option<(Header, Vec<u8>)>,
    /// The segments that it writes, until a slot has named them.
    pub grant: Option<WholeGrant>,
    /// Of the record that it has written.
    pub expiry: Moment,
    /// How many segments have been moved. For a read, the front counts as the first.
    done: usize,
    rest_sum: Sum,
    /// While a read is paused, what it has so far, unless it has buffers of its own.
    so_far: Vec<u8>,
}

impl Bulk {
    /// Says what has become of segments that a finished call did not see named.
    pub fn give_up(self, outcome: &Outcome, cx: &mut Context) {
        let is_unknown = matches!(outcome, Outcome::Failed(Error::MaybeApplied(_)))
            && !planted(Mistake::FreeLargeInDoubt);
        if let Some(grant) = self.grant {
            cx.report(grant.version, if is_unknown { Fate::Unknown } else { Fate::Dead });
        }
    }
}

impl Operation {
    /// Keeps a record that it has read. What it has done for another version is void.
    #[cold]
    pub(super) fn hold(&mut self, header: Header, body: &[u8], cx: &mut Context) {
        self.discard_record(cx);
        let bulk = self.bulk.get_or_insert_default();
        if bulk.held.as_ref().is_some_and(|(old, _)| old.version() != header.version()) {
            reached("a held record was replaced");
            **bulk = Bulk::default();
        }
        bulk.held = Some((header, body.to_vec()));
    }
}

impl<C: Conduit> Worker<C> {
    /// In a call: reads the value of the record that an operation holds. None if it has paused.
    pub(super) async fn fetch(
        &mut self,
        call: &Call<'_>,
        operation: &mut Operation,
        sink: &mut Sink<'_, '_>,
    ) -> Result<Option<Outcome>, Stop> {
        let (geometry, record) = (self.cx.geometry, operation.lookup.word);
        let bulk = operation.bulk.as_deref_mut().expect("the record was read");
        let (header, body) = bulk.held.as_ref().expect("the record was read");
        let (header, damaged) = (*header, || Error::bad_record(record.address()));
        let size =
            header.size().filter(|_| header.class() == Some(record.class())).ok_or_else(damaged)?;
        let manifest =
            Manifest::parse(body, call.key.len(), size, &geometry).ok_or_else(damaged)?;
        let front = (record.address() + header.covered_end() as u32, size.front_bytes(&geometry));
        let pieces: Vec<_> =
            [front].into_iter().chain(size.shares(&manifest.segments, geometry)).collect();

        let (start, value_bytes) = (sink.values.len(), size.value_bytes as usize);
        let mut target = match call.kind {
            Kind::GetInto(own) => {
                let done = pieces[..bulk.done].iter().map(|it| it.1 as usize).sum();
                let buffers = sink.room(own, value_bytes)?.iter_mut().map(|it| &mut **it);
                Target::Buffers(Chain::new(buffers, done))
            }
            _ => {
                sink.values.try_reserve(value_bytes).map_err(Error::not_applied)?;
                sink.values.append(&mut bulk.so_far);
                Target::Values(sink.values)
            }
        };
        let result = self.fetch_pieces(&pieces, &manifest, bulk, &mut target).await;
        let result = result.and_then(|it| {
            it.map(|is_sound| is_sound.then_some(()).ok_or_else(|| damaged().into())).transpose()
        });
        match result {
            Ok(Some(())) => self.deadline.renew(),
            Ok(None) => bulk.so_far = sink.values.split_off(start),
            Err(_) => sink.values.truncate(start),
        }
        Ok(result?.map(|()| match call.kind {
            Kind::GetInto(_) => Outcome::Filled(value_bytes, header.version()),
            _ => Outcome::Value(start..start + value_bytes, header.version(), header.expiry()),
        }))
    }

    /// Says whether the bytes pass their checks, unless it has paused.
    async fn fetch_pieces(
        &mut self,
        pieces: &[(Address, u32)],
        manifest: &Manifest,
        bulk: &mut Bulk,
        target: &mut Target<'_>,
    ) -> Result<Option<bool>, Stop> {
        for &(address, bytes) in &pieces[bulk.done..] {
            if self.cx.should_pause() {
                reached("a long read paused");
                return Ok(None);
            }
            let mut front_sum = Sum::default();
            let sum = if bulk.done == 0 { &mut front_sum } else { &mut bulk.rest_sum };
            match target {
                Target::Buffers(chain) => self.pull(address, bytes, chain, sum).await?,
                Target::Values(values) => {
                    for at in (0..bytes).step_by(GROWTH_BYTES as usize) {
                        let (end, step) = (values.len(), GROWTH_BYTES.min(bytes - at));
                        values.resize(end + step as usize, 0);
                        let chain = &mut Chain::new([&mut values[end..]], 0);
                        self.pull(address + at, step, chain, sum).await?;
                    }
                }
            }
            if bulk.done == 0 && front_sum.finish() != manifest.front_sum {
                return Ok(Some(false));
            }
            bulk.done += 1;
        }
        Ok(Some(bulk.rest_sum.finish() == manifest.rest_sum))
    }

    /// Between calls: gets the segments that a write lacks.
    pub(super) async fn provide_for(
        &mut self,
        call: &Call<'_>,
        operation: &mut Operation,
    ) -> Result<(), Stop> {
        let size = Size::of(call.key.len(), call.value.len(), &self.cx.geometry);
        let (hash, bulk) = (operation.hash(), operation.bulk.get_or_insert_default());
        if let Some(size) = size.filter(|it| it.segments > 0 && bulk.grant.is_none()) {
            bulk.grant = self.await_whole(hash, size.segments).await?;
        }
        Ok(())
    }

    /// In a call: writes a bulk value, and then its record.
    pub(super) async fn store(
        &mut self,
        call: &Call<'_>,
        operation: &mut Operation,
    ) -> Result<Carried, Stop> {
        let (geometry, key_bytes) = (self.cx.geometry, call.key.len());
        let size = Size::of(key_bytes, call.value.len(), &geometry).expect("the value is bulk");
        let Bulk { grant, done, rest_sum, .. } = &mut **operation.bulk.get_or_insert_default();
        let segments = grant.as_ref().map(|it| it.segments.clone()).unwrap_or_default();
        if segments.len() < size.segments as usize {
            return Ok(Carried::Paused);
        }
        // With no time left, it must not set room aside that would stay a gap.
        self.deadline.remaining().ok_or(Stop::TimedOut)?;
        let (first, front_bytes) = (*done, size.front_bytes(&geometry));
        let written = front_bytes as usize + first * geometry.segment_bytes() as usize;
        let rest = &mut Chain::new(call.value.parts().iter().copied(), written);
        for (address, bytes) in size.shares(&segments, geometry).skip(first) {
            if self.cx.should_pause() {
                reached("a long write paused");
                return Ok(Carried::Paused);
            }
            self.push(address, bytes, rest, rest_sum).await?;
            *done += 1;
        }

        if self.cx.should_pause() {
            return Ok(Carried::Paused);
        }
        let (version, rest_sum) = (grant.as_ref().map(|it| it.version), rest_sum.finish());
        let expiry = operation.expiry(call, &mut self.cx);
        let header =
            Header::new(key_bytes, size.body_bytes(key_bytes, &geometry), expiry, Some(size));
        let header =
            version.filter(|_| self.cx.is_replica).map_or(header, |it| header.owned_by(it));
        let room = operation.allocate(header, version, &mut self.cx);
        let room = room.map_err(|bytes| Stop::Starved(Contents::Records, bytes))?;
        let (covered, mut front_sum) = (header.covered_end() as u32, Sum::default());
        let front = &mut Chain::new(call.value.parts().iter().copied(), 0);
        self.push(room.address + covered, front_bytes, front, &mut front_sum).await?;
        let manifest =
            Manifest { front_sum: front_sum.finish(), rest_sum, segments }.encode(key_bytes);
        self.batch.clear();
        let out = self.batch.write(room.address, covered);
        header.encode(out, call.key, &manifest, operation.version, room.stamp(&geometry));
        self.last_slow_round().await?;
        self.deadline.renew();
        Ok(Carried::Across)
    }
}

enum Target<'a> {
    Buffers(Chain<&'a mut [u8]>),
    Values(&'a mut Vec<u8>),
}
