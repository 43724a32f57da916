//! Empties a victim: goes through its records or pages, and has each moved that is still named.

use fabric::hooks::reached;
use layouts::{
    Address, Epoch,
    control::{Extent, Keep},
    index::{Leaf, page},
};

use super::{Conduit, Stop, WINDOW, Worker, moves::Moves, rebuild::Cause};

/// How much of a victim is read at a time, or half of a small one. It stays in the CPU's cache while it is worked on.
const CHUNK_BYTES: u32 = 128 << 10;
/// How much is read after a bulk record, since the next is likely to be one too.
const HEAD_BYTES: u32 = 8 << 10;

/// The result of going through a victim from its start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pass {
    pub moved_bytes: u32,
    pub evicted_keys: u32,
    /// Some bytes were no sound record or page. The index may name them all the same.
    pub has_gap: bool,
}

impl<C: Conduit> Worker<C> {
    /// Sees to it that nothing names anything in a victim.
    pub(super) async fn clean(&mut self, victim: Extent, keep: Keep) -> Result<Pass, Stop> {
        let mut pass = match victim.contents.is_pages() {
            true => self.clean_pages(victim).await?,
            false => self.clean_records(victim, keep).await?,
        };
        if pass.has_gap {
            reached("a victim had a gap");
            pass.moved_bytes += self.sweep(victim.segment).await?;
        }
        Ok(pass)
    }

    async fn clean_pages(&mut self, victim: Extent) -> Result<Pass, Stop> {
        let geometry = self.cx.geometry;
        let start = geometry.segment_start(victim.segment);
        let generation = self.cx.session.generation(victim.segment);
        let (mut pass, mut header) = (Pass::default(), Vec::new());
        for number in 0..victim.used / geometry.page_bytes() {
            let page = start + number * geometry.page_bytes();
            self.read_victim(page, page::HEADER_BYTES, &mut header).await?;
            match page::node(&header, geometry.stamp(page, generation), &geometry) {
                Some(node) => pass.moved_bytes += self.move_page(Leaf { node, page }).await?,
                None => pass.has_gap = true,
            }
        }
        Ok(pass)
    }

    /// Rebuilds a page if it is current. Returns how many bytes that moved.
    pub(super) async fn move_page(&mut self, leaf: Leaf) -> Result<u32, Stop> {
        let was_current = self.call(async |this| this.rebuild(leaf, Cause::Moving).await).await?;
        Ok(if was_current { self.cx.geometry.page_bytes() } else { 0 })
    }

    /// A victim does not change until its cleaner says so, so what is read of it outlasts a call.
    async fn read_victim(
        &mut self,
        at: Address,
        bytes: u32,
        out: &mut Vec<u8>,
    ) -> Result<(), Stop> {
        self.deadline.renew();
        out.resize(bytes as usize, 0);
        self.call(async |this| this.read_into(at, &mut [out], || ()).await).await
    }

    /// Reads the signs of a stretch of the log.
    async fn read_signs(
        &mut self,
        start: Address,
        bytes: u32,
        moves: &mut Moves,
    ) -> Result<(), Stop> {
        let sign = |address| self.cx.geometry.sign(address, Epoch(0)).0.0;
        let (first, end) = (sign(start) & !7, (sign(start + bytes) + 1).next_multiple_of(8));
        moves.signs.1 = Address(first);
        self.read_victim(Address(first), (end - first) as u32, &mut moves.signs.0).await
    }

    async fn clean_records(&mut self, victim: Extent, keep: Keep) -> Result<Pass, Stop> {
        let geometry = self.cx.geometry;
        let start = geometry.segment_start(victim.segment);
        let generation = self.cx.session.generation(victim.segment);
        let mut moves = Moves::new(generation, keep);
        let chunk_bytes = CHUNK_BYTES.min(geometry.segment_bytes() / 2);
        let (mut has_gap, mut offset, mut next_bytes) = (false, 0, chunk_bytes);
        while offset < victim.used {
            let (first, bytes) = (offset, next_bytes.min(victim.used - offset));
            moves.start = start + first;
            self.read_victim(moves.start, bytes, &mut moves.chunk).await?;
            if geometry.shape().evicts {
                self.read_signs(moves.start, bytes, &mut moves).await?;
            }
            let (now, mut needed) = (self.cx.session.clock.now(), None);
            while offset < first + bytes && needed.is_none() {
                let mut count = 0;
                while offset < first + bytes && needed.is_none() && count < WINDOW {
                    match moves.add(count, offset - first, victim.used - offset, now, &geometry) {
                        Some(Ok(room)) => (offset, count) = (offset + room, count + 1),
                        Some(Err(bytes)) => needed = Some(bytes.next_multiple_of(Address::ALIGN)),
                        None => (has_gap, offset) = (true, offset + Address::ALIGN),
                    }
                }
                self.deadline.renew();
                self.begin().await?;
                let all = u64::MAX.unbounded_shr((WINDOW - count) as u32);
                let active = self.glance(&mut moves, all).await;
                self.run_window(&mut moves, active).await?;
                if let Some(error) = moves.failure.take() {
                    return Err(error.into());
                }
            }
            let ends_in_bulk = offset > first + bytes + geometry.plain_bytes() / 2;
            next_bytes =
                if ends_in_bulk { HEAD_BYTES } else { chunk_bytes.max(needed.unwrap_or(0)) };
        }
        Ok(Pass { moved_bytes: moves.moved_bytes, evicted_keys: moves.evicted_keys, has_gap })
    }
}
