//! What of the region would outlast a power cut.

use std::cell::RefCell;

use fabric::Region;
use fastrand::Rng;
use layouts::Address;

/// Each word as it was when it was last flushed. It is empty unless the run flushes.
pub struct Durable(RefCell<Vec<u8>>);

impl Durable {
    pub fn new(region: &Region) -> Self {
        let this = Self(vec![0; if region.flushes() { region.bytes() as usize } else { 0 }].into());
        this.flush(region, Address(0), region.bytes() as usize);
        this
    }

    pub fn flush(&self, region: &Region, address: Address, bytes: usize) {
        if let Some(range) =
            self.0.borrow_mut().get_mut(address.0 as usize..address.0 as usize + bytes)
        {
            region.read(address, range).expect("it is as long as the region");
        }
    }

    /// Any word that was not flushed may have been saved all the same, whatever its neighbours.
    pub fn cut(&self, region: &Region, rng: &mut Rng) {
        let (mut kept, saved_in_four) = (self.0.borrow_mut(), rng.u32(..3));
        let mut latest = kept.clone();
        region.read(Address(0), &mut latest).expect("it is as long as the region");
        for (kept, latest) in kept.chunks_mut(8).zip(latest.chunks(8)) {
            if kept != latest && rng.u32(..4) < saved_in_four {
                kept.copy_from_slice(latest);
            }
        }
        region.write(Address(0), &kept).expect("it is as long as the region");
    }
}
