//! One lane's view of the session: the call that it is in, and what it holds between calls.

use std::sync::{Arc, atomic::Ordering};

use fabric::hooks::{Mistake, planted, reached};
use layouts::{
    Address, Epoch, Geometry, Moment, Stamp, Version,
    control::{Contents, DeadBytes, Fate, Grant, ToNode},
    index::{KeyHash, Leaf, Node, Slot},
    record,
};

use super::{
    KeyId, Room, Session,
    addresses::Entry,
    directory::Table,
    hints::Hints,
    logs::Logs,
    session::{IDLE, Ledger, Standing},
    signs::Signed,
};

#[derive(Debug)]
pub struct Context {
    pub session: Arc<Session>,
    pub geometry: Geometry,
    /// The epoch at which the current call began.
    epoch: Epoch,
    table: Arc<Table>,
    /// The time of the current call, or [`Moment::NEVER`] until it is needed.
    now: Moment,
    /// Whether the current call has moved some of a bulk value.
    has_carried: bool,
    /// How much to read of a head beyond its header and key. On a mapping, where that costs a cache
    /// line and a second look costs little, it is nothing until a record has needed more.
    pub head_slack: usize,
    pub signed: Signed,
    pub may_write: bool,
    /// Whether its calls find the places of absent keys too, and are given their versions.
    pub is_replica: bool,
    /// Whether its reads are signed.
    pub signs: bool,
    /// What the node is to hear once the call has ended.
    reports: Vec<ToNode>,
    /// Victims that are empty. Each report of some has the node retire them and every client answer,
    /// so they wait for the end of their job, or until memory is short.
    pub cleaned: Vec<ToNode>,
    /// The keys of the writes in a batch that has timed out.
    unsettled_keys: Vec<KeyHash>,
    standing: Arc<Standing>,
    recalls_obeyed: u64,
    logs: Logs,
    hints: Hints,
    /// There is something to hand over when the call ends.
    is_untidy: bool,
    /// The outbox has something that should not wait.
    is_urgent: bool,
}

impl Context {
    pub fn new(session: Arc<Session>, is_mapped: bool) -> Self {
        let (geometry, standing) = (session.geometry, session.enrol());
        Self {
            geometry,
            epoch: session.epoch(),
            now: Moment::NEVER,
            has_carried: false,
            head_slack: if is_mapped { 0 } else { record::OPTIONAL_BYTES },
            signed: Signed::default(),
            may_write: session.may_write,
            is_replica: session.is_replica,
            signs: session.may_write && geometry.shape().evicts,
            reports: Vec::new(),
            cleaned: Vec::new(),
            unsettled_keys: Vec::new(),
            table: session.directory.table(),
            recalls_obeyed: standing.recalls.load(Ordering::Relaxed),
            standing,
            logs: Logs::new(&geometry),
            hints: Hints::new(&geometry),
            is_untidy: false,
            is_urgent: false,
            session,
        }
    }

    /// Begins a call: no segment retired from now on is reused until [`Self::unpin`].
    #[inline]
    pub fn pin(&mut self) {
        (self.now, self.has_carried) = (Moment::NEVER, false);
        loop {
            // The session stores the epoch and then reads the pins, so one of us sees the other.
            self.standing.pin.store(self.epoch.0, Ordering::SeqCst);
            let epoch = self.session.epoch();
            if epoch == self.epoch {
                return;
            }
            (self.epoch, self.table) = (epoch, self.session.directory.table());
        }
    }

    #[inline]
    pub fn unpin(&mut self) {
        self.standing.pin.store(IDLE, Ordering::Release);
    }

    pub fn is_pinned(&self) -> bool {
        self.standing.pin.load(Ordering::Relaxed) != IDLE
    }

    /// The node's time at some moment of this call.
    pub fn now(&mut self) -> Moment {
        if self.now == Moment::NEVER {
            self.now = self.session.clock.now();
        }
        self.now
    }

    #[inline(always)]
    pub fn has_passed(&mut self, expiry: Moment) -> bool {
        expiry != Moment::NEVER && expiry <= self.now()
    }

    /// Before each stretch of a bulk value: whether the node has waited for this call so long that
    /// it should end and begin again. It is never so before the call's first.
    pub fn should_pause(&mut self) -> bool {
        let due = self.now().after(self.session.lease_micros / 8);
        std::mem::replace(&mut self.has_carried, true)
            && (self.session.epoch() != self.epoch || self.is_recalled())
            && self.session.clock.now() >= due
    }

    /// In a store that evicts: the sign of a slot's record, and what says that it was read.
    #[inline]
    pub fn sign(&self, record: Address) -> (Address, u8) {
        self.geometry.sign(record, self.session.generation_at(record).unwrap_or_default())
    }

    /// Whether a read of a slot's record should be signed. The sign of a large value gets cleared.
    #[inline]
    pub fn needs_signing(&mut self, word: Slot) -> bool {
        self.signs && word.is_live() && {
            let generation = self.session.generation_at(word.address()).unwrap_or_default();
            self.signed.insert(word.address(), generation) || word.is_large()
        }
    }

    /// Has the node told of a large value, once all that this call has posted has completed.
    pub fn report(&mut self, version: Version, fate: Fate) {
        self.reports.push(ToNode::Large(version, fate));
        (self.is_untidy, self.is_urgent) = (true, true);
    }

    /// Has the node told that something has died uncounted, once this call has ended.
    pub fn report_lost_hints(&mut self) {
        self.reports.push(ToNode::HintsLost);
        self.is_untidy = true;
    }

    /// Holds back the session's calls on a key until [`Self::settle_writes`].
    pub fn note_unsettled_write(&mut self, key: KeyHash) {
        self.session.unsettled.add(key);
        self.unsettled_keys.push(key);
    }

    /// Says that the batch which timed out has completed.
    pub fn settle_writes(&mut self) {
        self.unsettled_keys.drain(..).for_each(|key| self.session.unsettled.remove(key));
    }

    /// The stamp of what the index named at an address during this call. None if the segment has
    /// been retired since the call began: then the index names it no longer.
    #[inline(always)]
    pub fn stamp(&self, address: Address) -> Option<Stamp> {
        let generation = self.session.generation_at(address).filter(|&it| it <= self.epoch)?;
        Some(self.geometry.stamp(address, generation))
    }

    /// Whether a slot's word names a range that a record could take.
    #[inline]
    pub fn can_follow(&self, word: Slot) -> bool {
        self.geometry.segment_holding(word.address(), word.class().bytes()).is_some()
    }

    /// The cached leaf for a hash, or else the depth of the deepest node known on its path.
    #[inline(always)]
    pub fn leaf(&mut self, hash: KeyHash) -> Result<Leaf, u8> {
        self.table.find(hash).or_else(|_| self.leaf_from_current_table(hash))
    }

    #[cold]
    fn leaf_from_current_table(&mut self, hash: KeyHash) -> Result<Leaf, u8> {
        self.table = self.session.directory.table();
        self.table.find(hash)
    }

    pub fn learn(&mut self, nodes: &[(Node, Option<Address>)]) {
        self.session.directory.learn(nodes, |page| self.stamp(page).is_none());
        self.table = self.session.directory.table();
    }

    /// What the address cache, if there is one, knows a key by. Its entry starts to load.
    #[inline]
    pub fn identify(&self, key: &[u8]) -> Option<KeyId> {
        let cache = self.session.addresses.as_ref()?;
        Some(cache.identify(key)).inspect(|&id| cache.prefetch(id))
    }

    /// A key's cached slot, the word last seen in it, and the epoch of the call that saw that.
    #[inline]
    pub fn cached(&self, id: Option<KeyId>) -> Option<(Address, Slot, Epoch)> {
        let Entry { slot, word, tag } = self.session.addresses.as_ref()?.get(id?)?;
        if self.stands(slot, word, tag) {
            return Some((slot, word, tag));
        }
        reached("a retirement voided a cache entry");
        None
    }

    /// Whether a slot and its word mean what they did to a call that began at `tag`.
    #[inline(always)]
    pub fn stands(&self, slot: Address, word: Slot, tag: Epoch) -> bool {
        let stands = |address| self.session.generation_at(address).is_some_and(|it| it <= tag);
        stands(slot) && (word == Slot::EMPTY || stands(word.address()))
    }

    #[inline(always)]
    pub fn cache(&self, id: Option<KeyId>, slot: Address, word: Slot) {
        if let Some(id) = id {
            self.update_cache(id, slot, word);
        }
    }

    fn update_cache(&self, id: KeyId, slot: Address, word: Slot) {
        let Some(cache) = &self.session.addresses else { return };
        let tag = if planted(Mistake::TagAtCallEnd) { self.session.epoch() } else { self.epoch };
        if word.names_record() && !word.is_frozen() && self.can_follow(word) {
            cache.insert(id, Entry { slot, word, tag });
        } else {
            cache.remove(id);
        }
    }

    /// Counts bytes that nothing will name again.
    #[inline]
    pub fn note_dead(&mut self, address: Address, bytes: u32) {
        let Some(segment) = self.geometry.segment_of(address) else { return };
        let generation = self.session.generation(segment);
        if generation <= self.epoch {
            self.hints.add(DeadBytes { segment, generation, bytes });
            self.is_untidy |= self.hints.are_due();
        }
    }

    /// Sets memory aside, if the session has any in hand. It never waits.
    #[inline]
    pub fn allocate(&mut self, contents: Contents, bytes: u32) -> Option<Room> {
        self.logs.allocate(contents, bytes).or_else(|| {
            self.make_room(contents, bytes).then(|| self.logs.allocate(contents, bytes))?
        })
    }

    /// Like [`Self::allocate`], for a record with this expiry.
    #[inline(always)]
    pub fn allocate_until(
        &mut self,
        contents: Contents,
        bytes: u32,
        expiry: Moment,
    ) -> Option<Room> {
        let room = self.allocate(contents, bytes)?;
        if expiry != Moment::NEVER {
            let now = self.now();
            self.logs.note_expiry(contents, expiry, bytes, now);
        }
        Some(room)
    }

    /// Makes sure that [`Self::allocate`] will succeed, if it can without waiting.
    pub fn make_room(&mut self, contents: Contents, bytes: u32) -> bool {
        if self.logs.room(contents) < bytes {
            self.logs.close(contents);
            self.is_untidy = true;
            let spare = self.session.ledger().supply.take_spare(contents, bytes);
            let Some(grant) = spare else { return false };
            self.open_log(grant);
        }
        // Pages go slowly, so the next segment for them is asked for late.
        let is_low = || self.logs.room(contents) < self.geometry.segment_bytes() / 4;
        if !contents.is_pages() || is_low() {
            self.restock(contents);
        }
        true
    }

    pub fn open_log(&mut self, grant: Grant) {
        let segment = grant.extent.segment;
        let start = self.geometry.segment_start(segment);
        self.logs.open(grant, start, self.session.generation(segment));
        self.is_untidy = true;
    }

    /// Asks for a segment that a call waits for, and for those that it is likely to need next.
    pub fn ask(&mut self, contents: Contents, bytes: u32) -> u64 {
        let number = {
            let Ledger { supply, outbox, .. } = &mut *self.session.ledger();
            outbox.extend(self.hints.take().map(ToNode::Dead));
            outbox.append(&mut self.cleaned);
            supply.ask(contents, bytes, true, outbox)
        };
        if contents == Contents::Records {
            self.restock(Contents::Records);
            if self.logs.room(Contents::Pages) == 0 {
                self.restock(Contents::Pages);
            }
        }
        (self.is_untidy, self.is_urgent) = (true, true);
        number
    }

    /// Asks for the whole segments of a large value.
    pub fn ask_whole(&mut self, hash: KeyHash, segments: u32) -> u64 {
        (self.is_untidy, self.is_urgent) = (true, true);
        let Ledger { supply, outbox, .. } = &mut *self.session.ledger();
        outbox.extend(self.hints.take().map(ToNode::Dead));
        supply.ask_whole(hash, segments, outbox)
    }

    fn restock(&mut self, contents: Contents) {
        let Ledger { supply, outbox, .. } = &mut *self.session.ledger();
        if supply.restock(contents, outbox) {
            self.is_untidy = true;
            self.is_urgent |= !contents.is_moved();
        }
    }

    #[inline]
    pub fn is_recalled(&self) -> bool {
        self.session.recalls() != self.recalls_obeyed
    }

    #[inline]
    pub fn needs_tidying(&self) -> bool {
        self.is_untidy || self.is_recalled()
    }

    /// Between calls: hands over the closed segments, and as much more as is due or recalled.
    /// Says whether the outbox should be sent now.
    pub fn tidy(&mut self, all_hints: bool) -> bool {
        let recalls = self.session.recalls();
        let is_recalled = recalls != self.recalls_obeyed;
        if is_recalled {
            self.close_logs();
        }
        let outbox = &mut self.session.ledger().outbox;
        outbox.append(&mut self.reports);
        outbox.extend(self.logs.returns());
        if all_hints || is_recalled || self.hints.are_due() {
            outbox.extend(self.hints.take().map(ToNode::Dead));
        }
        self.recalls_obeyed = recalls;
        self.standing.recalls.store(recalls, Ordering::Release);
        self.is_untidy = false;
        std::mem::take(&mut self.is_urgent) || is_recalled
    }

    pub fn close_logs(&mut self) {
        Contents::ALL.into_iter().for_each(|contents| self.logs.close(contents));
    }
}
