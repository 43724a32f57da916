//! Empties a victim whose bytes cannot be trusted, by going through the whole index.
//!
//! A damaged record is moved as it is, so that its key goes on reading as corrupt.

use layouts::{
    Moment, SegmentId, Version,
    control::Contents,
    index::{KeyHash, Leaf, Slot},
    record::{self, Header, Record},
};

use super::{Conduit, Stop, Worker, moves::successor, rebuild::Cause};

impl<C: Conduit> Worker<C> {
    /// Returns how many bytes it moved.
    pub(super) async fn sweep(&mut self, victim: SegmentId) -> Result<u32, Stop> {
        let (mut cursor, mut moved_bytes) = (Some(KeyHash(0)), 0);
        while let Some(hash) = cursor {
            self.deadline.renew();
            cursor = self
                .call(async |this| this.sweep_page(hash, victim, &mut moved_bytes).await)
                .await?;
        }
        Ok(moved_bytes)
    }

    /// Returns the hash to go on from: the same, unless the page was seen to be free of the victim.
    async fn sweep_page(
        &mut self,
        hash: KeyHash,
        victim: SegmentId,
        moved_bytes: &mut u32,
    ) -> Result<Option<KeyHash>, Stop> {
        let (page, geometry) = (self.read_page(hash).await?, self.cx.geometry);
        let in_victim = |address| geometry.segment_of(address) == Some(victim);
        let named: Vec<_> =
            page.slots_where(|it| it.names_record() && in_victim(it.address())).collect();
        if in_victim(page.leaf.page) || named.iter().any(|(_, word)| word.is_frozen()) {
            self.rebuild(page.leaf, Cause::Moving).await?;
        } else if named.is_empty() {
            return Ok(page.leaf.node.next_hash());
        } else {
            for (position, word) in named {
                *moved_bytes += self.move_slot(page.leaf, position, word).await?;
            }
        }
        Ok(Some(hash))
    }

    async fn move_slot(&mut self, leaf: Leaf, position: usize, word: Slot) -> Result<u32, Stop> {
        let (geometry, bytes) = (self.cx.geometry, word.class().bytes());
        let mut copy = None;
        self.batch.clear();
        let is_worth_keeping = word.is_live() && self.cx.can_follow(word);
        if let Some(from) = self.cx.stamp(word.address()).filter(|_| is_worth_keeping) {
            let span = self.batch.read(word.address(), bytes);
            self.slow_round().await?;
            let mut record = self.batch.data(span).to_vec();
            // If this client dies, the node keeps its segment up to the last sound record. So a
            // damaged one is followed by a sound one that nothing names.
            let expiry = Record::parse(&record, from).map(|it| it.header.expiry());
            let (is_damaged, expiry) = (expiry.is_none(), expiry.unwrap_or(Moment::NEVER));
            let filler_bytes = if is_damaged { record::MIN_BYTES } else { 0 };
            let total = geometry.segment_bytes().min(bytes + filler_bytes);
            let starved = Stop::Starved(Contents::MovedRecords, total);
            let room =
                self.cx.allocate_until(Contents::MovedRecords, total, expiry).ok_or(starved)?;
            record::restamp(&mut record, from, room.stamp(&geometry));
            if is_damaged {
                let at = total - filler_bytes;
                let stamp = geometry.stamp(room.address + at, room.generation);
                record.resize(total as usize, 0);
                let filler = Header::new(1, 0, Moment::NEVER, None);
                filler.encode(&mut record[at as usize..], b"-", b"", Version::NONE, stamp);
                self.cx.note_dead(room.address + at, total - bytes);
            }
            self.batch.clear();
            self.batch.write(room.address, total).copy_from_slice(&record);
            copy = Some(room.address);
        }
        let slot = geometry.slot_address(leaf.page, position as u32);
        let found = self.batch.cas(slot, word.0, successor(word, copy).0);
        self.round().await?;
        let Some(copy) = copy else {
            if word.is_live() && word.is_large() {
                self.cx.report_lost_hints();
            }
            return Ok(0);
        };
        if self.batch.word(found) == word.0 {
            return Ok(bytes);
        }
        self.cx.note_dead(copy, bytes);
        Ok(0)
    }
}
