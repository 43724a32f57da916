//! The registrations of the caller's [`Areas`]: one for each card, made outside any call.

use std::sync::{Arc, Mutex, Weak};

use super::{Error, device::Device, verbs::Registration};
use crate::{Areas, areas::Area, fork::Process, tickets::lock};

type Registrations = Mutex<Vec<Arc<Registration>>>;

/// Those of one area.
pub struct Pins {
    made: Arc<Registrations>,
    /// Held while one is being made, which can take seconds, so that calls need not wait for `made`.
    making: Mutex<()>,
    process: Process,
}

impl Default for Pins {
    fn default() -> Self {
        Self { made: Arc::default(), making: Mutex::default(), process: Process::current() }
    }
}

impl Pins {
    /// The registration by which a card reaches the area, if there is one.
    pub(super) fn on(&self, device: &Device) -> Option<Arc<Registration>> {
        lock(&self.made).iter().find(|it| it.is_in(&device.domain)).cloned()
    }

    /// Unpins the area.
    pub fn clear(&mut self) {
        match self.process.is_current() {
            true => lock(&self.made).clear(),
            // The child of a fork has neither the card's file nor its queues.
            false => std::mem::forget(self.made.clone()),
        }
    }
}

/// The areas that are pinned on one device. It keeps none of them alive.
#[derive(Debug, Default)]
pub struct PinnedAreas(Mutex<Vec<Weak<Registrations>>>);

impl PinnedAreas {
    fn add(&self, made: &Arc<Registrations>) {
        let mut all = lock(&self.0);
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(made));
    }

    pub fn unpin_all(&self, device: &Device) {
        for made in lock(&self.0).drain(..).filter_map(|it| it.upgrade()) {
            lock(&made).retain(|it| !it.is_in(&device.domain));
        }
    }
}

fn pin(area: &Area, device: &Device) -> Result<(), Error> {
    let _making = lock(&area.pins.making);
    if area.pins.on(device).is_some() || area.bytes.is_empty() {
        return Ok(());
    }
    device.pin_scratch()?;
    let registration = Registration::local(&device.domain, area.bytes)?;
    lock(&area.pins.made).push(registration.into());
    device.pinned.add(&area.pins.made);
    // The device may have been removed, and its areas unpinned, while this one was being pinned.
    if device.context().is_gone() {
        device.pinned.unpin_all(device);
    }
    Ok(())
}

impl Areas {
    /// Pins for a card the area that holds `only`, or else every area. One that fails stops no other.
    pub(super) fn pin(&self, device: &Device, only: Option<&[u8]>) -> Result<(), Error> {
        let areas = only.map_or_else(|| self.all(), |it| Vec::from_iter(self.holding(it)));
        Vec::from_iter(areas.iter().map(|area| pin(area, device))).into_iter().collect()
    }
}
