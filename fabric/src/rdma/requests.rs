//! Turns a batch into work requests, in memory that is used again for the next.

use std::{mem, ops::Range, ptr};

use layouts::{Address, rdma::RemoteRegion, region::PROBE_ADDRESS};
use rdma_sys::{atomic_t, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode as opcode, rdma_t};

use crate::{Span, Touch, Verb};

struct Request {
    work: ibv_send_wr,
    data: ibv_sge,
}

/// Some registered memory.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub start: u64,
    pub key: u32,
}

/// The work requests of one batch.
pub struct Requests {
    /// Only the first `count` belong to this batch. The rest spare the next one their zeroing.
    list: Vec<Request>,
    count: usize,
    region: RemoteRegion,
    message_bytes: u32,
    inline_bytes: u32,
}

// SAFETY: the pointers lead only into `list`, and are set anew before each use.
unsafe impl Send for Requests {}

impl Requests {
    /// The region must be sound, and `message_bytes` a multiple of 8 other than zero.
    pub fn new(region: RemoteRegion, message_bytes: u32, inline_bytes: u32) -> Self {
        Self { list: Vec::new(), count: 0, region, message_bytes, inline_bytes }
    }

    /// Makes the requests for some verbs and counts them, or returns a verb that is out of bounds.
    /// `every_byte` is [that](crate::Batch::every_byte) of their batch.
    #[inline]
    pub fn prepare(
        &mut self,
        verbs: &[Verb],
        buffer: Buffer,
        every_byte: u32,
    ) -> Result<usize, Verb> {
        self.count = 0;
        for &verb in verbs {
            let (address, span) = verb.target();
            if !self.holds(address, span.bytes) || !address.0.is_multiple_of(8) {
                return Err(verb);
            }
            match verb {
                Verb::Read { .. } => self.transfer(opcode::IBV_WR_RDMA_READ, address, span, buffer),
                Verb::Write { .. } => {
                    self.transfer(opcode::IBV_WR_RDMA_WRITE, address, span, buffer)
                }
                Verb::Mark { byte, .. } => self.set_byte(address + 7, byte, buffer, every_byte),
                Verb::Cas { expected: compare_add, new: swap, .. } => {
                    let rdma_t { remote_addr, rkey } = self.locate(address.0);
                    let work = self.push(opcode::IBV_WR_ATOMIC_CMP_AND_SWP, span, buffer);
                    work.wr.atomic = atomic_t { remote_addr, compare_add, swap, rkey };
                }
            }
        }
        Ok(self.count)
    }

    /// Adds the requests for those touches that are in bounds, and counts all.
    #[inline]
    pub fn add_touches(&mut self, touches: &[Touch], buffer: Buffer, every_byte: u32) -> usize {
        for &Touch { address, byte } in touches {
            if self.holds(address, 1) {
                self.set_byte(address, byte, buffer, every_byte);
            }
        }
        self.count
    }

    #[inline]
    fn set_byte(&mut self, address: Address, byte: u8, buffer: Buffer, every_byte: u32) {
        let span = Span { offset: every_byte + u32::from(byte), bytes: 1 };
        self.transfer(opcode::IBV_WR_RDMA_WRITE, address, span, buffer);
    }

    /// Forgets the prepared requests.
    pub fn clear(&mut self) {
        self.count = 0;
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Adds those that copy one range to or from a buffer, unless it is out of bounds.
    pub fn add_direct(
        &mut self,
        writes: bool,
        address: Address,
        buffer: Buffer,
        bytes: u32,
    ) -> Option<()> {
        let opcode = if writes { opcode::IBV_WR_RDMA_WRITE } else { opcode::IBV_WR_RDMA_READ };
        let span = Span { offset: 0, bytes };
        self.holds(address, bytes).then(|| self.transfer(opcode, address, span, buffer))
    }

    /// Adds a READ, which completes only when the WRITEs before it have landed.
    pub fn add_landing(&mut self, scratch: Buffer) {
        let span = Span { offset: 0, bytes: 8 };
        self.transfer(opcode::IBV_WR_RDMA_READ, PROBE_ADDRESS, span, scratch);
    }

    /// The bytes that the prepared requests move.
    pub fn bytes(&self) -> u64 {
        self.list[..self.count].iter().map(|it| u64::from(it.data.length)).sum()
    }

    /// How many of the prepared requests are compare-and-swaps, from the one with this id on.
    pub fn swaps_from(&self, id: u64) -> usize {
        let rest = self.list[..self.count].iter().skip(id as usize);
        rest.filter(|it| it.work.opcode == opcode::IBV_WR_ATOMIC_CMP_AND_SWP).count()
    }

    /// Has later requests go to another sound region, and returns the one that they went to.
    pub fn retarget(&mut self, region: RemoteRegion) -> RemoteRegion {
        mem::replace(&mut self.region, region)
    }

    #[inline(always)]
    fn holds(&self, address: Address, bytes: u32) -> bool {
        address.0.checked_add(bytes.into()).is_some_and(|end| end <= self.region.bytes)
    }

    /// Links some of the requests into a chain in which only the last is signalled. The chain is
    /// good until the next call.
    #[inline]
    pub fn chain(&mut self, range: Range<usize>) -> *mut ibv_send_wr {
        let mut next = ptr::null_mut::<ibv_send_wr>();
        for request in self.list[range].iter_mut().rev() {
            if next.is_null() {
                request.work.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            }
            (request.work.sg_list, request.work.next) = (&raw mut request.data, next);
            next = &raw mut request.work;
        }
        next
    }

    /// Adds a READ or WRITE, in as many parts as the pieces and the largest message call for.
    #[inline(always)]
    fn transfer(&mut self, opcode: opcode::Type, address: Address, span: Span, buffer: Buffer) {
        let piece_bytes = 1 << self.region.piece_bits;
        let (mut address, mut left) = (address.0, span);
        while left.bytes > 0 {
            let room = (piece_bytes - (address & (piece_bytes - 1))).min(self.message_bytes.into());
            let bytes = left.bytes.min(room as u32);
            let inline = opcode == opcode::IBV_WR_RDMA_WRITE && bytes <= self.inline_bytes;
            let target = self.locate(address);
            let work = self.push(opcode, Span { bytes, ..left }, buffer);
            work.wr.rdma = target;
            if inline {
                work.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
            }
            address += u64::from(bytes);
            left = Span { offset: left.offset + bytes, bytes: left.bytes - bytes };
        }
    }

    #[inline(always)]
    fn locate(&self, address: u64) -> rdma_t {
        let rkey = self.region.keys[(address >> self.region.piece_bits) as usize];
        rdma_t { remote_addr: self.region.base + address, rkey }
    }

    #[inline(always)]
    fn push(&mut self, opcode: opcode::Type, span: Span, buffer: Buffer) -> &mut ibv_send_wr {
        if self.count == self.list.len() {
            self.grow();
        }
        let Request { work, data } = &mut self.list[self.count];
        self.count += 1;
        let addr = buffer.start + u64::from(span.offset);
        *data = ibv_sge { addr, length: span.bytes, lkey: buffer.key };
        (work.opcode, work.num_sge, work.send_flags) = (opcode, 1, 0);
        work
    }

    #[cold]
    fn grow(&mut self) {
        // SAFETY: a request holds only integers and pointers.
        let mut request: Request = unsafe { mem::zeroed() };
        request.work.wr_id = self.list.len() as u64;
        self.list.push(request);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Batch;

    const BUFFER: Buffer = Buffer { start: 0, key: 9 };
    const BASE: u64 = 1 << 40;

    /// Three pieces of 16 KiB, with messages of 8 KiB at most.
    fn requests() -> Requests {
        let region =
            RemoteRegion { base: BASE, bytes: 48 << 10, piece_bits: 14, keys: vec![1, 2, 3] };
        Requests::new(region, 8192, 64)
    }

    fn walk<T>(mut next: *mut ibv_send_wr, look: impl Fn(&ibv_send_wr, &ibv_sge) -> T) -> Vec<T> {
        let mut seen = Vec::new();
        // SAFETY: the chain is still good.
        while let Some(work) = unsafe { next.as_ref() } {
            // SAFETY: as above.
            seen.push(look(work, unsafe { &*work.sg_list }));
            next = work.next;
        }
        seen
    }

    #[test]
    fn a_transfer_is_split_at_pieces_and_at_the_largest_message() {
        let (mut requests, mut batch) = (requests(), Batch::default());
        batch.read(Address(16376), 16400);
        let count = requests.prepare(batch.verbs(), BUFFER, 0).unwrap();
        let parts = walk(requests.chain(0..count), |work, data| {
            // SAFETY: these are READs.
            let target = unsafe { work.wr.rdma };
            (target.remote_addr - BASE, target.rkey, data.addr, data.length)
        });
        let expected =
            [(16376, 1, 0, 8), (16384, 2, 8, 8192), (24576, 2, 8200, 8192), (32768, 3, 16392, 8)];
        assert_eq!(parts, expected);
    }

    #[test]
    fn small_writes_are_inline_and_only_the_end_of_a_chain_is_signalled() {
        let (mut requests, mut batch) = (requests(), Batch::default());
        batch.write(Address(0), 64);
        batch.write(Address(64), 72);
        batch.read(Address(0), 8);
        batch.cas(Address(8), 1, 2);
        let (inline, last) =
            (ibv_send_flags::IBV_SEND_INLINE.0, ibv_send_flags::IBV_SEND_SIGNALED.0);
        let flags = |chain| walk(chain, |work, _| work.send_flags);

        assert_eq!(requests.prepare(batch.verbs(), BUFFER, 0), Ok(4));
        assert_eq!(flags(requests.chain(0..2)), [inline, last]);
        assert_eq!(flags(requests.chain(2..4)), [0, last]);
        assert_eq!(requests.prepare(batch.verbs(), BUFFER, 0), Ok(4));
        assert_eq!(flags(requests.chain(0..4)), [inline, 0, 0, last]);
    }

    #[test]
    fn a_verb_that_is_outside_the_region_or_misaligned_is_refused() {
        for (address, accepted) in
            [((48 << 10) - 16, true), ((48 << 10) - 8, false), (u64::MAX - 7, false), (4, false)]
        {
            let mut batch = Batch::default();
            batch.read(Address(address), 16);
            assert_eq!(requests().prepare(batch.verbs(), BUFFER, 0).is_ok(), accepted, "{address}");
        }
    }
}
