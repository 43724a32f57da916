//! Spreads one copy to or from registered memory over several cards.

use std::sync::Arc;

use layouts::Address;

use super::{RdmaLane, dialler::Way, lane::DirectCopy, requests::Buffer, verbs::Registration};
use crate::{Areas, Deadline, Direct, LaneError};

/// A card is given no smaller part of a copy, since each part costs a doorbell and a completion.
pub const LEAST_STRIPE_BYTES: usize = 64 << 10;

/// A lane, and the card that it is on.
#[derive(Debug)]
pub struct CardLane {
    pub lane: RdmaLane,
    pub way: Way,
}

/// One card's part of a copy.
struct Stripe<'a> {
    lane: &'a mut RdmaLane,
    copy: DirectCopy,
    _registrations: Vec<Arc<Registration>>,
}

/// See [`Lane::run_direct`](crate::Lane::run_direct). It uses as many of the lanes as are worth it.
///
/// A WRITE can complete before it is in the node's memory, and only its own queue pair's later verbs
/// wait for it. So a WRITE on any lane but the first is followed by a READ, as is one on the first if
/// `must_land`.
pub fn copy<'a>(
    lanes: impl Iterator<Item = &'a mut CardLane>,
    (address, direct): (Address, Direct<'_, '_>),
    areas: &Areas,
    must_land: bool,
    meanwhile: &mut dyn FnMut(),
    deadline: &mut Deadline,
) -> Option<Result<(), LaneError>> {
    let total: usize = direct.buffers().map(<[u8]>::len).sum();
    let registered = |it: &'a mut CardLane| {
        let each = direct.buffers().map(|bytes| areas.registration(it.way.device(), bytes));
        let registrations = each.collect::<Option<Vec<_>>>()?;
        Some((it, registrations))
    };
    let mut lanes = lanes.map(registered);
    let mut cards = vec![lanes.next()??];
    cards.extend(lanes.flatten().take((total / LEAST_STRIPE_BYTES).saturating_sub(1)));

    let (writes, places): (_, Vec<_>) = match direct {
        Direct::Read(all) => {
            (false, all.iter_mut().map(|it| (it.as_mut_ptr().cast_const(), it.len())).collect())
        }
        Direct::Write(all) => (true, all.iter().map(|it| (it.as_ptr(), it.len())).collect()),
    };
    let (share, mut stripes) = (total.div_ceil(cards.len()).next_multiple_of(4096), Vec::new());
    for (number, (CardLane { lane, way }, registrations)) in cards.into_iter().enumerate() {
        let (mut buffers, mut offset) = (Vec::new(), 0);
        let (first, end) = (total.min(number * share), total.min((number + 1) * share));
        for (&(start, bytes), registration) in places.iter().zip(&registrations) {
            let (from, to) = (first.max(offset), end.min(offset + bytes));
            if from < to {
                let start = (start.expose_provenance() + from - offset) as u64;
                buffers.push((Buffer { start, key: registration.local_key() }, (to - from) as u32));
            }
            offset += bytes;
        }
        let needs_read = writes && (must_land || number > 0);
        let scratch = if needs_read { Some(way.device().scratch()?) } else { None };
        let copy = lane.prepare_direct(writes, address + first as u32, &buffers, scratch)?;
        stripes.push(Stripe { lane, copy, _registrations: registrations });
    }
    // SAFETY: `direct` borrows the buffers until this returns, and the stripes keep them registered.
    Some(unsafe { run(&mut stripes, meanwhile, deadline) })
}

/// Posts each stripe while the one before it is in flight.
///
/// # Safety
/// As for [`RdmaLane::run_direct`], for each.
unsafe fn run(
    stripes: &mut [Stripe<'_>],
    meanwhile: &mut dyn FnMut(),
    deadline: &mut Deadline,
) -> Result<(), LaneError> {
    let Some((first, rest)) = stripes.split_first_mut() else {
        meanwhile();
        return Ok(());
    };
    deadline.start();
    let (mut others, mut their_deadline) = (Ok(()), *deadline);
    // SAFETY: the caller's promise.
    let run_rest = || others = unsafe { run(rest, meanwhile, &mut their_deadline) };
    // SAFETY: likewise.
    match unsafe { first.lane.run_direct(first.copy, run_rest, deadline) } {
        // A lane that broke may have a WRITE in flight, which outweighs a suspension.
        Err(LaneError::Suspended) => others.and(Err(LaneError::Suspended)),
        own => own.and(others),
    }
}
