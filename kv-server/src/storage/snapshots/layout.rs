//! Lays a snapshot out in a region that no client uses.
//!
//! With the saved [`Packing`], the records take no more segments than they did, and the index no
//! more pages. So whatever a store held fits one of its size.

use std::io::Read;

use fabric::Region;
use kv_client::snapshot::{self, Entries};
use layouts::{
    Address, Epoch, Geometry, Moment, Run, SegmentId, Shape,
    control::Contents,
    index::{KeyHash, Slot},
    record::{Division, Head, Header, Manifest, Size, Spread, Sum, Summing},
    region::{self, Owner, Use},
    snapshot::{EntryHead, Packing},
};

use super::{
    bins::{Counts, Plan},
    blocks::{BlockCursor, body_bytes},
    index::Index,
    space::{Full, Space},
};
use crate::node::{SEGMENTS_PER_CLEANER, table};

pub enum Failure {
    Full,
    Snapshot(snapshot::Error),
}

impl From<Full> for Failure {
    fn from(_: Full) -> Self {
        Self::Full
    }
}

impl From<snapshot::Error> for Failure {
    fn from(error: snapshot::Error) -> Self {
        Self::Snapshot(error)
    }
}

/// What the keys of a snapshot ask of a store.
#[derive(Debug, Default)]
pub struct Demand {
    records: Counts,
    /// Whether some key or value is longer than the store takes.
    has_oversized: bool,
    packing: Option<Packing>,
    /// Keys that have expired by this time are left out.
    now: Moment,
}

impl Demand {
    /// Reads and checks all of a snapshot.
    pub fn of(input: impl Read, geometry: &Geometry, now: Moment) -> Result<Self, snapshot::Error> {
        let (mut entries, mut this) = (Entries::new(input)?, Self { now, ..Self::default() });
        let mut blocks = BlockCursor::default();
        while let Some(head) = entries.next_head()? {
            let mut header = || place(head, geometry, &mut blocks, || Ok(SegmentId(0))).ok();
            match (head.expiry > now).then(&mut header).flatten().and_then(|it| it.0.class()) {
                _ if head.expiry <= now => {}
                Some(class) => *this.records.entry(class.bytes()).or_default() += 1,
                None => this.has_oversized = true,
            }
        }
        Ok(Self { packing: entries.packing(), ..this })
    }
}

/// The header that a client would write and the value's runs, if the store takes such an entry.
fn place(
    head: EntryHead,
    geometry: &Geometry,
    blocks: &mut BlockCursor,
    segment: impl FnMut() -> Result<SegmentId, Full>,
) -> Result<(Header, Vec<Run>), Full> {
    let EntryHead { key_bytes, value_bytes, expiry } = head;
    let most = Size::limit(key_bytes, geometry).max(geometry.segment_bytes() as usize);
    (key_bytes <= geometry.max_key_bytes() && value_bytes <= most).then_some(()).ok_or(Full)?;
    let size = Size::of(key_bytes, value_bytes, geometry);
    let (body_bytes, runs) = match size {
        None => (value_bytes, Vec::new()),
        Some(size) if size.is_in_blocks() => {
            let runs = blocks.take(head, geometry, segment)?;
            (body_bytes(head, runs.clone(), geometry), runs)
        }
        Some(size) => (size.body_bytes(key_bytes, geometry), Vec::new()),
    };
    Ok((Header::new(key_bytes, body_bytes, expiry, size), runs))
}

/// What was laid out.
pub struct Loaded {
    pub keys: u64,
    /// No record has a version from this up.
    pub next_version: u64,
}

struct Layout<'a> {
    space: Space<'a>,
    index: Index,
    plan: Plan,
    blocks: BlockCursor,
    /// The segment of each of the plan's bins that has a record.
    bins: Vec<Option<SegmentId>>,
    now: Moment,
    loaded: Loaded,
    record: Vec<u8>,
    body: Vec<u8>,
}

/// Makes a region an empty store, whatever it holds.
pub fn clear(region: &Region, geometry: Geometry) {
    let mut space = fresh_space(region, geometry, geometry.segments() as usize);
    Index::new(&mut space).expect("a store has a segment for its first page");
    space.write_table();
}

fn fresh_space(region: &Region, geometry: Geometry, most_segments: usize) -> Space<'_> {
    let latest = table::entries(region, geometry).flatten().map(|it| it.generation.0).max();
    let space = Space::new(region, geometry, Epoch(latest.unwrap_or(0) + 1), most_segments);
    // The new generation is stored before any record has it, in case the node dies.
    space.write_table();
    space
}

/// Replaces the store in a region, and its seed, with the snapshot that `demand` was read from.
/// After a failure, only [`clear`] makes the region a store again.
pub fn lay_out(
    region: &Region,
    mut geometry: Geometry,
    input: impl Read,
    demand: Demand,
    first_version: u64,
) -> Result<Loaded, Failure> {
    (!demand.has_oversized).then_some(()).ok_or(Full)?;
    let Demand { records, packing, now, .. } = demand;
    let shape = *geometry.shape();
    // A store of this size may have stopped with less than a cleaner's room, and must start again.
    let was_this_size = packing.as_ref().is_some_and(|it| it.region_bytes == shape.region_bytes);
    let kept_free = if was_this_size { 0 } else { SEGMENTS_PER_CLEANER };
    if let Some(&Packing { seed, .. }) = packing.as_ref() {
        geometry = Geometry::new(Shape { seed, ..shape }).expect("every seed is possible");
    }
    let plan = Plan::new(&records, geometry.segment_bytes(), packing.map(|it| it.bins));
    let mut space = fresh_space(region, geometry, geometry.segments() as usize - kept_free);
    for (address, bytes) in region::format(&geometry) {
        if address.0 < region::HEADER_BYTES {
            space.write(address, &bytes);
        }
    }
    let mut this = Layout {
        index: Index::new(&mut space)?,
        space,
        bins: vec![None; plan.bins()],
        plan,
        blocks: BlockCursor::default(),
        now,
        loaded: Loaded { keys: 0, next_version: first_version },
        record: Vec::new(),
        body: Vec::new(),
    };
    let mut entries = Entries::new(input)?;
    while let Some(head) = entries.next_head()? {
        if head.expiry > now {
            this.add(head, &mut entries)?;
        }
    }
    this.space.write_table();
    Ok(this.loaded)
}

impl Layout<'_> {
    fn add(&mut self, head: EntryHead, entries: &mut Entries<impl Read>) -> Result<(), Failure> {
        let geometry = self.space.geometry;
        let (header, runs) =
            place(head, &geometry, &mut self.blocks, || self.space.take_for_blocks())?;
        let class = header.class().ok_or(Full)?;
        let (hash, version) = (KeyHash::of(entries.key(), &geometry), self.loaded.next_version);
        let address = self.allocate(class.bytes(), header.expiry())?;
        self.body.clear();
        match header.size() {
            None => {
                entries.take_value(header.value_bytes(), |it| self.body.extend_from_slice(it))?
            }
            Some(size) if size.is_in_blocks() => {
                self.body = self.write_blocks(head, runs, hash, entries)?
            }
            Some(size) => {
                let owner = Owner { version: version.into(), hash, is_settled: true };
                let front = address + header.covered_end() as u32;
                self.body =
                    self.write_bulk(size, owner, front, entries)?.encode(entries.key().len());
            }
        }
        let (key, stamp) = (entries.key(), self.space.stamp(address));
        self.record.resize(header.covered_end().next_multiple_of(8), 0);
        header.encode(&mut self.record, key, &self.body, version.into(), stamp);
        self.space.write(address, &self.record);

        let word = Slot::new(address, class, hash.fingerprint(&geometry)).large(header.is_large());
        match self.index.insert(&mut self.space, key, hash, word)? {
            None => self.loaded.keys += 1,
            // The node frees any blocks or whole segments of the earlier value when it looks that up.
            Some(earlier) => {
                let segment = geometry.segment_of(earlier.address()).expect("it was allocated");
                self.space.entry(segment).dead += earlier.class().bytes();
            }
        }
        self.loaded.next_version += 1;
        Ok(())
    }

    fn allocate(&mut self, bytes: u32, expiry: Moment) -> Result<Address, Full> {
        let bin = &mut self.bins[self.plan.take(bytes).ok_or(Full)?];
        let segment = match *bin {
            Some(segment) => segment,
            None => *bin.insert(self.space.take(Contents::Records)?),
        };
        if expiry != Moment::NEVER {
            self.space.entry(segment).expiries.add(expiry, bytes, self.now);
        }
        self.space.append(segment, bytes).ok_or(Full)
    }

    /// Writes a bulk value's front at `front`, and its rest in whole segments.
    fn write_bulk(
        &mut self,
        size: Size,
        owner: Owner,
        front: Address,
        entries: &mut Entries<impl Read>,
    ) -> Result<Manifest, Failure> {
        let (geometry, mut segments) = (self.space.geometry, Vec::new());
        for _ in 0..size.segments {
            let segment = self.space.take(Contents::Records)?;
            let entry = self.space.entry(segment);
            (entry.usage, entry.used) = (Use::Whole(owner), geometry.segment_bytes());
            segments.push(segment);
        }
        let mut sum_of = |spread| {
            Ok::<_, Failure>(
                self.write_spread(&spread, entries)?
                    .pop()
                    .unwrap_or_else(|| Sum::default().finish()),
            )
        };
        let front_sum = sum_of(Spread::whole([(front, size.front_bytes(&geometry))]))?;
        let rest_sum = sum_of(Spread::whole(size.shares(&segments, geometry)))?;
        Ok(Manifest { front_sum, rest_sum, segments })
    }

    /// Writes a value in its blocks, and returns the body of its head.
    fn write_blocks(
        &mut self,
        head: EntryHead,
        runs: Vec<Run>,
        hash: KeyHash,
        entries: &mut Entries<impl Read>,
    ) -> Result<Vec<u8>, Failure> {
        let geometry = self.space.geometry;
        let division = Division::of(head.key_bytes, head.value_bytes, &geometry);
        let (sums, mut remainder) =
            (self.write_spread(&division.spread(&runs, &geometry), entries)?, Vec::new());
        entries.take_value(head.value_bytes - division.stored_bytes, |it| {
            remainder.extend_from_slice(it)
        })?;
        for &run in &runs {
            self.space
                .write(geometry.owners_of(run).0, &hash.0.to_le_bytes().repeat(run.count as usize));
        }
        Ok(Head { runs, sums, remainder: &remainder }.encode(&geometry))
    }

    /// Writes the next bytes of an entry's value, and returns their checksums.
    fn write_spread(
        &self,
        spread: &Spread,
        entries: &mut Entries<impl Read>,
    ) -> Result<Vec<u64>, Failure> {
        let (mut summing, mut sums) = (Summing::default(), Vec::new());
        for (mut address, bytes) in spread.extents(0..spread.bytes()) {
            entries.take_value(bytes as usize, |part| {
                summing.add(part, spread, &mut sums);
                self.space.write(address, part);
                address = address + part.len() as u32;
            })?;
        }
        Ok(sums)
    }
}
