//! The region as it is registered with the node's card. It outlasts a port that is down, since
//! pinning a large region takes seconds.

use std::sync::{Arc, Mutex};

use layouts::{control::Access, rdma::RemoteRegion};
use memmap2::MmapRaw;

use super::{
    Error,
    device::{self, Device, PAGE_BYTES},
    verbs::{CompletionQueue, Domain, Registration, Rights},
};
use crate::{Region, tickets::lock};

/// A registration has one page size, so one missing huge page makes all of it small-paged for the
/// card. Pieces of this size bound that harm.
const PIECE_BYTES: u64 = 1 << 30;
/// Each session is sent the key of every piece, so a very large region has larger pieces.
const MOST_PIECES: u64 = 1024;

/// What has gone wrong with a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It must be given up, and started afresh.
    Failed,
    /// Nothing can keep its peers from the region any more.
    Unstoppable,
}

pub type Alarm = Arc<dyn Fn(Fault) + Send + Sync>;

/// How to register a region.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub has_atomics: bool,
    /// Readers need the region registered a second time.
    pub has_readers: bool,
    pub piece_bytes: u64,
}

impl Terms {
    pub fn new(region: &Region, has_atomics: bool, has_readers: bool) -> Self {
        let piece_bytes = PIECE_BYTES.max(region.bytes().next_power_of_two() / MOST_PIECES);
        Self { has_atomics, has_readers, piece_bytes }
    }
}

pub struct Card {
    pub device: Arc<Device>,
    pub has_atomics: bool,
    pub alarm: Alarm,
    /// The node posts nothing, but no queue pair can be made without one.
    pub idle_queue: Arc<CompletionQueue>,
    /// See [`Service::sink`](layouts::rdma::Service::sink).
    pub sink: RemoteRegion,
    writers: View,
    readers: Option<View>,
    /// Empty once the keys are revoked. Declared before the memory, so that it is dropped first.
    registrations: Mutex<Vec<Registration>>,
    _sink_page: MmapRaw,
    pub region: Arc<Region>,
}

/// The region as some clients have it. Keys can be guessed, so each has a domain of its own.
#[derive(Debug)]
pub struct View {
    pub domain: Arc<Domain>,
    pub rights: Rights,
    pub remote: RemoteRegion,
}

/// Registers a range in pieces, and adds them to `registrations`.
///
/// # Safety
/// The range must outlive them, and no Rust reference may point into it.
unsafe fn register(
    domain: &Arc<Domain>,
    (start, bytes): (*mut u8, u64),
    rights: Rights,
    piece_bits: u32,
    registrations: &mut Vec<Registration>,
) -> Result<RemoteRegion, Error> {
    let mut keys = Vec::new();
    for offset in (0..bytes).step_by(1 << piece_bits) {
        let (at, length) =
            (start.wrapping_add(offset as usize), (bytes - offset).min(1 << piece_bits));
        // SAFETY: the caller's promise.
        let piece = unsafe { Registration::remote(domain, at, length as usize, rights) };
        let piece = piece.map_err(|error| match error {
            Error::Memlock { limit, .. } => Error::Memlock { bytes, limit },
            other => other,
        })?;
        keys.push(piece.remote_key());
        registrations.push(piece);
    }
    Ok(RemoteRegion { base: start as u64, bytes, piece_bits: piece_bits as u8, keys })
}

impl Card {
    pub fn new(
        device: Arc<Device>,
        region: Arc<Region>,
        terms: Terms,
        alarm: Alarm,
    ) -> Result<Arc<Self>, Error> {
        let (context, sink_page) = (device.context(), device::page()?);
        let piece_bits = context.attributes.max_mr_size.min(terms.piece_bytes).max(4096).ilog2();
        let mut registrations = Vec::new();
        let mut view = |rights| {
            let (domain, range) =
                (Domain::new(context.clone())?, (region.as_ptr(), region.bytes()));
            // SAFETY: the card keeps the region for longer, and a region expects peers to change it.
            let remote =
                unsafe { register(&domain, range, rights, piece_bits, &mut registrations) }?;
            Ok::<_, Error>(View { domain, rights, remote })
        };
        let writers = view(if terms.has_atomics { Rights::Swap } else { Rights::Write })?;
        let readers = terms.has_readers.then(|| view(Rights::Read)).transpose()?;
        let range = (sink_page.as_mut_ptr(), PAGE_BYTES as u64);
        // SAFETY: the card keeps the page for longer, and never reads it.
        let sink =
            unsafe { register(&writers.domain, range, Rights::Write, 12, &mut registrations) }?;
        Ok(Arc::new(Self {
            idle_queue: CompletionQueue::new(context, 1)?,
            device,
            has_atomics: terms.has_atomics,
            alarm,
            sink,
            writers,
            readers,
            registrations: registrations.into(),
            _sink_page: sink_page,
            region,
        }))
    }

    pub fn view(&self, access: Access) -> Option<&View> {
        if access == Access::Write { Some(&self.writers) } else { self.readers.as_ref() }
    }

    /// Whether its keys still lead to the region.
    pub fn is_usable(&self) -> bool {
        !self.device.context().is_gone() && !lock(&self.registrations).is_empty()
    }

    /// To be called after each of its queue pairs is dropped. One that could not be destroyed would
    /// let a fenced client go on (I5), so every key of the region is then revoked.
    pub fn contain_stray_pairs(&self) {
        let domains = || self.readers.iter().chain([&self.writers]).map(|it| &it.domain);
        if domains().any(|it| it.has_stray_pair()) {
            let mut registrations = lock(&self.registrations);
            if !registrations.is_empty() {
                registrations.clear();
                let is_contained = !domains().any(|it| it.has_stray_key());
                (self.alarm)(if is_contained { Fault::Failed } else { Fault::Unstoppable });
            }
        }
    }
}
