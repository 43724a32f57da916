//! The registrations of the caller's [`Areas`]: one for each card, made outside any call.

use std::sync::{Arc, Mutex};

use super::{Error, device::Device, verbs::Registration};
use crate::{Areas, fork::Process, tickets::lock};

/// Those of one area.
pub struct Pins {
    made: Mutex<Vec<Arc<Registration>>>,
    /// Held while one is being made, which can take seconds, so that calls need not wait for `made`.
    making: Mutex<()>,
    process: Process,
}

impl Default for Pins {
    fn default() -> Self {
        Self { made: Mutex::default(), making: Mutex::default(), process: Process::current() }
    }
}

impl Pins {
    fn on(&self, device: &Device) -> Option<Arc<Registration>> {
        lock(&self.made).iter().find(|it| it.is_in(&device.domain)).cloned()
    }

    /// Unpins the area.
    pub fn clear(&mut self) {
        let made = std::mem::take(&mut self.made);
        if !self.process.is_current() {
            // The child of a fork has neither the card's file nor its queues.
            std::mem::forget(made);
        }
    }
}

impl Areas {
    /// Pins for a card the area that holds `only`, or else every area.
    pub(super) fn pin(&self, device: &Device, only: Option<&[u8]>) -> Result<(), Error> {
        for area in only.map_or_else(|| self.all(), |it| Vec::from_iter(self.holding(it))) {
            let _making = lock(&area.pins.making);
            if area.pins.on(device).is_none() && !area.bytes.is_empty() {
                device.pin_scratch()?;
                let registration = Registration::local(&device.domain, area.bytes)?;
                lock(&area.pins.made).push(registration.into());
            }
        }
        Ok(())
    }

    /// The registration by which a card reaches some bytes, if there is one.
    pub(super) fn registration(&self, device: &Device, bytes: &[u8]) -> Option<Arc<Registration>> {
        self.holding(bytes)?.pins.on(device)
    }

    /// Lets go of the devices that have been removed.
    pub(crate) fn unpin_obsolete(&self) {
        self.all().iter().for_each(|area| lock(&area.pins.made).retain(|it| !it.is_obsolete()));
    }
}
