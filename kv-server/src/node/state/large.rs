//! The large values that hold whole segments, in the orders in which the node needs them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use layouts::{ClientId, Moment, SegmentId, index::KeyHash, region::Owner};

use super::{
    age::{Age, Claim, Order, WriteClock},
    segments::Segments,
};

#[derive(Debug)]
pub struct Value {
    pub hash: KeyHash,
    /// None until they are granted.
    pub segments: Vec<SegmentId>,
    /// Until its write is known to have ended.
    pub writer: Option<ClientId>,
    pub expiry: Moment,
    pub age: Age,
}

/// Values go by the numbers of their versions.
#[derive(Debug, Default)]
pub struct LargeValues {
    pub values: BTreeMap<u64, Value>,
    /// Those with a writer.
    pub unsettled: BTreeSet<u64>,
    /// The others that are in no job: the fresh, and those that eviction has kept, oldest first.
    pub by_age: [BTreeSet<(u64, u64)>; 2],
    pub by_expiry: BTreeSet<(Moment, u64)>,
    /// To be looked up as soon as any client can.
    pub suspect: BTreeSet<u64>,
    /// How many losses of hints have been made up for by suspecting every value.
    pub losses_counted: u64,
    pub rests_until: Duration,
}

impl LargeValues {
    /// Notes a value that waits for its segments.
    pub fn announce(&mut self, version: u64, hash: KeyHash, writer: ClientId) {
        let (writer, age) = (Some(writer), Age::default());
        self.values.insert(
            version,
            Value { hash, segments: Vec::new(), writer, expiry: Moment::NEVER, age },
        );
        self.unsettled.insert(version);
    }

    /// Gives a value that was announced some free segments.
    pub fn grant(&mut self, version: u64, count: usize, from: &mut Segments) -> Vec<SegmentId> {
        let value = self.values.get_mut(&version).expect("its request is answered only once");
        let owner = Owner { version: version.into(), hash: value.hash, is_settled: false };
        value.segments = (0..count).filter_map(|_| from.take_whole(owner)).collect();
        value.segments.clone()
    }

    /// Takes one segment from the table. If any says that the write has ended, it has.
    pub fn recover(&mut self, id: SegmentId, owner: Owner, sealed_at: u64) {
        let version = owner.version.into();
        if !self.values.contains_key(&version) {
            self.announce(version, owner.hash, ClientId::EARLIER);
        }
        let value = self.values.get_mut(&version).expect("it is announced");
        value.segments.push(id);
        if owner.is_settled && value.writer.take().is_some() {
            self.unsettled.remove(&version);
            self.set_age(version, Some(Age { sealed_at, was_kept: false }));
        }
    }

    /// Has every value looked up whose write has ended.
    pub fn suspect_all(&mut self) {
        self.suspect.extend(self.values.keys().filter(|it| !self.unsettled.contains(it)));
    }

    /// The clients that are writing into whole segments.
    pub fn writers(&self) -> impl Iterator<Item = ClientId> {
        let unsettled = self.unsettled.iter().map(|version| &self.values[version]);
        unsettled.filter(|it| !it.segments.is_empty()).filter_map(|it| it.writer)
    }

    pub fn segments(&self) -> impl Iterator<Item = SegmentId> {
        self.values.values().flat_map(|value| &value.segments).copied()
    }

    pub fn segments_of(&self, versions: &[u64]) -> usize {
        versions.iter().filter_map(|it| self.values.get(it)).map(|it| it.segments.len()).sum()
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspect.is_empty()
    }

    pub fn next_expiry(&self) -> Moment {
        self.by_expiry.first().map_or(Moment::NEVER, |it| it.0)
    }

    pub fn pass_time(&mut self, now: Moment) {
        while let Some(&(_, version)) = self.by_expiry.first().filter(|it| it.0 <= now) {
            self.by_expiry.pop_first();
            self.suspect.insert(version);
        }
    }

    /// Takes a value out of every list, and returns its segments.
    pub fn remove(&mut self, version: u64) -> Vec<SegmentId> {
        let Some(value) = self.values.remove(&version) else { return Vec::new() };
        self.unsettled.remove(&version);
        self.suspect.remove(&version);
        self.by_expiry.remove(&(value.expiry, version));
        self.by_age[usize::from(value.age.was_kept)].remove(&(value.age.sealed_at, version));
        value.segments
    }

    /// The value that is next to be evicted, with its claim to that.
    pub fn oldest(&self, clock: &WriteClock, order: Order) -> Option<(Claim, u64)> {
        let firsts = self.by_age.iter().filter_map(|it| it.first());
        let claims =
            firsts.map(|&(_, version)| (self.values[&version].age.claim(clock, order), version));
        claims.reduce(|a, b| if b.0 > a.0 { b } else { a })
    }

    pub fn set_age(&mut self, version: u64, age: Option<Age>) {
        let Some(value) = self.values.get_mut(&version) else { return };
        self.by_age[usize::from(value.age.was_kept)].remove(&(value.age.sealed_at, version));
        if let Some(age) = age {
            value.age = age;
            self.by_age[usize::from(age.was_kept)].insert((age.sealed_at, version));
        }
    }
}
