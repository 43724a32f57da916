//! The node's lanes to its own card, which carry the atomics of its `tcp` clients.
//!
//! A card's compare-and-swap is atomic only against that card's, so the CPU must do none.

use std::{io, sync::Mutex, thread, time::Duration};

use layouts::{
    Address,
    control::Access,
    rdma::{Network, Request},
};

use super::{
    Error, RdmaLane,
    card::{Alarm, Fault},
    choice::{self, Gid},
    lane::UnconnectedLane,
    proof,
    served_port::{NodeEnd, ServedPort},
    verbs::Path,
};
use crate::{Batch, Deadline, atomics::CardAtomics, fork, tickets::lock};

/// The most atomics in flight at once. Further threads wait their turn.
const MOST_LANES: usize = 8;
/// Only a host that is paused takes this long, since a lane gives a silent path up sooner.
const LIMIT: Duration = Duration::from_secs(60);

/// Does atomics on the region through the card.
pub struct Loopback {
    /// All are opened at the start, so that clients cannot use up what they need. None is replaced:
    /// one that fails ends the card's term.
    lanes: Vec<Mutex<Option<Loop>>>,
    pub path: Path,
    flushes: bool,
    alarm: Alarm,
}

/// Both ends of a lane. Once they are dropped, nothing that was posted can still happen.
struct Loop {
    lane: RdmaLane,
    batch: Batch,
    _remote_end: NodeEnd,
}

fn path(port: &ServedPort, gid: Gid) -> Result<Path, Error> {
    port.port.path(gid, port.port.limits, port.traffic_class, port.class)
}

impl Loopback {
    /// Proves that the card works. One that does no atomics keeps no lane.
    pub fn new(port: &ServedPort) -> Result<Self, Error> {
        let mut best_failure = None;
        for &gid in port.port.gids.iter().take(choice::MAX_ROUTES) {
            match Self::at(port, gid) {
                Ok(loopback) => return Ok(loopback),
                Err(error) => _ = best_failure.get_or_insert(error),
            }
        }
        Err(best_failure.unwrap_or_else(|| Error::NoAddress(port.port.name.clone())))
    }

    fn at(port: &ServedPort, gid: Gid) -> Result<Self, Error> {
        let (card, path, mut lanes) = (&port.card, path(port, gid)?, Vec::new());
        if card.has_atomics {
            let count = thread::available_parallelism().map_or(1, usize::from).min(MOST_LANES);
            lanes.push(Loop::open(port, gid)?);
            lanes.extend((1..count).map_while(|_| Loop::open(port, gid).ok()));
        } else if gid.address.network == Network::Managed {
            // Not every iWARP card can connect to itself.
            UnconnectedLane::new(&card.device.domain, path)?;
        } else {
            Loop::open(port, gid)?;
        }
        let lanes = lanes.into_iter().map(|it| Mutex::new(Some(it))).collect();
        Ok(Self { lanes, path, flushes: card.region.flushes(), alarm: card.alarm.clone() })
    }
}

impl Loop {
    fn open(port: &ServedPort, gid: Gid) -> Result<Self, Error> {
        let path @ Path { limits, traffic_class, .. } = path(port, gid)?;
        let unconnected = UnconnectedLane::new(&port.card.device.domain, path)?;
        let request =
            Request { from: unconnected.endpoint(), to: gid.address, limits, traffic_class };
        let mut end = port.open(&request, Some(port.class), Access::Write)?;
        let (remote, view) =
            (end.remote, port.card.view(Access::Write).expect("there are writers"));
        // The connection manager needs both ends to act at once.
        let accept = move || end.await_request().and_then(|()| end.accept()).map(|()| end);
        let accepting = fork::spawn(thread::Builder::new().name("farkv-rdma".into()), accept)
            .map_err(|cause| Error::Verb { call: "starting a thread", cause })?;
        let deadline = &mut Deadline::after(5 * proof::PATIENCE);
        let joined = unconnected.join(remote, &view.remote, None, proof::PATIENCE, deadline);
        let accepted = accepting.join().expect("accepting does not panic");
        let mut this = Self { lane: joined?, batch: Batch::default(), _remote_end: accepted? };
        proof::reach(&mut this.lane, port.card.has_atomics, deadline).map(|()| this)
    }
}

impl CardAtomics for Loopback {
    fn cas(&self, address: Address, expected: u64, new: u64) -> io::Result<u64> {
        let free = self.lanes.iter().find_map(|lane| lane.try_lock().ok());
        let any = || lock(&self.lanes[(address.0 / 8) as usize % self.lanes.len()]);
        let mut slot = free.unwrap_or_else(any);
        let Loop { lane, batch, .. } =
            slot.as_mut().ok_or_else(|| io::Error::other("the card has failed"))?;
        batch.clear();
        let found = batch.cas(address, expected, new);
        if self.flushes {
            batch.read(address, 8);
        }
        match lane.run(batch, &mut Deadline::after(LIMIT)) {
            Ok(()) => Ok(batch.word(found)),
            Err(error) => {
                tracing::warn!("a swap through the node's own card failed: {error}");
                *slot = None;
                (self.alarm)(Fault::Failed);
                Err(io::Error::other(error))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    };

    use layouts::region::{PROBE_ADDRESS, PROBE_VALUE};

    use super::*;
    use crate::{
        LaneError, Region,
        rdma::{
            card::{Card, Terms},
            devices::Devices,
            ports,
        },
    };

    const PIECE_BYTES: u64 = 64 << 10;

    fn card(probe: u64) -> (Arc<Region>, Arc<ServedPort>) {
        let (region, settings) =
            (Arc::new(Region::create(16 * PIECE_BYTES).unwrap()), Default::default());
        region.write(PROBE_ADDRESS, &probe.to_le_bytes()).unwrap();
        let ports = ports::find(&Devices::of_process().unwrap(), &settings).unwrap();
        let port = choice::node_port(ports).unwrap();
        let terms = Terms { has_atomics: true, has_readers: false, piece_bytes: PIECE_BYTES };
        let card = Card::new(port.device.clone(), region.clone(), terms, Arc::new(drop)).unwrap();
        (region, ServedPort::new(card, port, &settings, 1))
    }

    fn patiently() -> Deadline {
        Deadline::after(Duration::from_secs(60))
    }

    #[test]
    fn a_region_in_pieces_is_written_and_read_across_them() {
        let (region, card) = card(PROBE_VALUE);
        assert_eq!(card.service(Access::Write).unwrap().offer.region.keys.len(), 16);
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
        let refused = Loopback::new(&card(PROBE_VALUE.swap_bytes()).1);
        assert!(matches!(refused, Err(Error::WrongProbe(0x0807_0605_0403_0201))));
    }

    #[test]
    fn a_loop_that_fails_raises_the_alarm() {
        let (port, was_raised) = (card(PROBE_VALUE).1, Arc::new(AtomicBool::new(false)));
        let raised = was_raised.clone();
        let alarm = Arc::new(move |fault| raised.store(fault == Fault::Failed, SeqCst));
        let loopback = Loopback { alarm, ..Loopback::new(&port).unwrap() };
        assert_eq!(loopback.cas(Address(8), 0, 1).unwrap(), 0);
        assert!(!was_raised.load(SeqCst));
        assert!(loopback.cas(Address(4), 0, 1).is_err());
        assert!(was_raised.load(SeqCst));
    }
}
