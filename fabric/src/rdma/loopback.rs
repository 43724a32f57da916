//! The node's lanes to its own card, which carry the atomics of its `tcp` clients.
//!
//! A card's compare-and-swap is atomic only against that card's, so the CPU must do none.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use layouts::{Address, control::Access, rdma::Request};

use super::{
    Error, RdmaLane,
    card::Card,
    choice::{self, Gid},
    lane::{Remote, UnconnectedLane},
    verbs::{Path, QueuePair},
};
use crate::{Batch, Deadline, tcp::Atomics, tickets::lock};

/// The most atomics in flight at once. Further threads wait their turn.
const LANES: usize = 8;
/// Only a broken card takes this long.
const PATIENCE: Duration = Duration::from_secs(5);

/// Does atomics on the region through the card.
pub struct Loopback {
    /// Each is opened when first needed, and again after it has failed.
    lanes: [Mutex<Option<Loop>>; LANES],
    gid: Gid,
    card: Arc<Card>,
}

/// Both ends of a lane. Once they are dropped, nothing that was posted can still happen.
struct Loop {
    lane: RdmaLane,
    batch: Batch,
    _remote_end: QueuePair,
}

impl Loopback {
    /// Opens the first lane, which proves that the card works.
    pub fn new(card: Arc<Card>) -> Result<Self, Error> {
        let mut best_failure = None;
        for &gid in card.port.gids.iter().take(choice::MAX_ROUTES) {
            match Loop::open(&card, gid) {
                Ok(first) => {
                    let mut lanes: [Mutex<_>; LANES] = Default::default();
                    lanes[0] = Mutex::new(Some(first));
                    return Ok(Self { lanes, gid, card });
                }
                Err(error) => _ = best_failure.get_or_insert(error),
            }
        }
        Err(best_failure.unwrap_or_else(|| Error::NoAddress(card.port.name.clone())))
    }
}

impl Loop {
    fn open(card: &Card, gid: Gid) -> Result<Self, Error> {
        let (port, traffic_class) = (&card.port, card.offer.traffic_class);
        let limits = port.limits.shared_with(port.limits).ok_or(Error::Malformed("limit"))?;
        let unconnected = UnconnectedLane::new(
            &port.device,
            Path { port: port.number, from: gid, limits, traffic_class },
        )?;
        let request =
            Request { from: unconnected.endpoint(), to: gid.address, limits, traffic_class };
        let remote_end = card.accept(&request, Access::Write)?;
        let deadline = &mut Deadline::after(PATIENCE);
        let lane = unconnected.join(
            Remote::End(remote_end.endpoint()),
            &card.offer.region,
            true,
            None,
            deadline,
        )?;
        Ok(Self { lane, batch: Batch::default(), _remote_end: remote_end })
    }
}

impl Atomics for Loopback {
    fn cas(&self, address: Address, expected: u64, new: u64) -> io::Result<u64> {
        let free = self.lanes.iter().find_map(|lane| lane.try_lock().ok());
        let mut slot = free.unwrap_or_else(|| lock(&self.lanes[(address.0 / 8) as usize % LANES]));
        let open = match &mut *slot {
            Some(open) => open,
            None => slot.insert(Loop::open(&self.card, self.gid).map_err(io::Error::other)?),
        };
        open.batch.clear();
        let found = open.batch.cas(address, expected, new);
        if self.card.region.flushes() {
            open.batch.read(address, 8);
        }
        match open.lane.run(&mut open.batch, &mut Deadline::after(PATIENCE)) {
            Ok(()) => Ok(open.batch.word(found)),
            Err(error) => {
                *slot = None;
                Err(io::Error::other(error))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use layouts::region::{PROBE_ADDRESS, PROBE_VALUE};

    use super::*;
    use crate::{LaneError, Region};

    const PIECE_BYTES: u64 = 64 << 10;

    fn card(probe: u64) -> (Arc<Region>, Arc<Card>) {
        let region = Arc::new(Region::create(16 * PIECE_BYTES).unwrap());
        region.write(PROBE_ADDRESS, &probe.to_le_bytes()).unwrap();
        (
            region.clone(),
            Arc::new(Card::new(region, &Default::default(), false, PIECE_BYTES).unwrap()),
        )
    }

    fn patiently() -> Deadline {
        Deadline::after(Duration::from_secs(60))
    }

    #[test]
    fn a_region_in_pieces_is_written_and_read_across_them() {
        let (region, card) = card(PROBE_VALUE);
        assert_eq!(card.offer.region.keys.len(), 16);
        let Loop { mut lane, mut batch, _remote_end } =
            Loop::open(&card, card.port.gids[0]).unwrap();
        let (start, mut data) = (Address(PIECE_BYTES - 8), vec![0; 3 * PIECE_BYTES as usize]);
        fastrand::Rng::with_seed(1).fill(&mut data);
        batch.write(start, data.len() as u32).copy_from_slice(&data);
        let read = batch.read(start, data.len() as u32);
        batch.cas(Address(16 * PIECE_BYTES - 8), 0, 5);
        lane.run(&mut batch, &mut patiently()).unwrap();

        let mut stored = vec![0; data.len()];
        region.read(start, &mut stored).unwrap();
        assert!(stored == data && batch.data(read) == data);
        assert_eq!(region.cas(Address(16 * PIECE_BYTES - 8), 0, 0), Ok(5));
    }

    #[test]
    fn the_cards_retries_alone_end_a_lane_whose_peer_is_destroyed() {
        let (region, card) = card(PROBE_VALUE);
        let orphan = || Loop::open(&card, card.port.gids[0]).unwrap().lane;
        let mut batch = Batch::default();
        batch.read(Address(8), 8);
        assert!(matches!(orphan().run(&mut batch, &mut patiently()), Err(LaneError::Refused(_))));

        batch.cas(Address(8), 0, 1);
        let mut lane = orphan();
        let hastily = &mut Deadline::after(Duration::ZERO);
        let ended = match lane.run(&mut batch, hastily) {
            Err(LaneError::TimedOut) => lane.settle(&mut patiently()),
            stalled_meanwhile => stalled_meanwhile,
        };
        assert!(matches!(ended, Err(LaneError::Broken(_))), "{ended:?}");
        assert_eq!(region.cas(Address(8), 0, 0), Ok(0));
    }

    #[test]
    fn atomics_in_the_wrong_byte_order_are_found_out_at_the_start() {
        let refused = Loopback::new(card(PROBE_VALUE.swap_bytes()).1);
        assert!(matches!(refused, Err(Error::WrongProbe(0x0807_0605_0403_0201))));
    }

    #[test]
    fn a_loop_that_failed_is_replaced() {
        let loopback = Loopback::new(card(PROBE_VALUE).1).unwrap();
        assert!(loopback.cas(Address(4), 0, 1).is_err());
        assert_eq!(loopback.cas(Address(8), 0, 1).unwrap(), 0);
        assert_eq!(loopback.cas(Address(8), 0, 2).unwrap(), 1);
    }
}
