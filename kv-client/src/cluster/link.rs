//! The way to one node under one map. It connects in the background, so that a node which does not
//! answer holds up no call beyond the map that names it.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use crate::{
    Error,
    runtime::{Dialler, Runtime, Taken},
    state::lock,
};

/// How long to leave a node alone that could not be reached.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Link {
    dialler: Dialler,
    runtime: OnceLock<Runtime>,
    is_mending: AtomicBool,
    failure: Mutex<Option<Error>>,
}

impl Link {
    pub fn new(dialler: Dialler) -> Arc<Self> {
        let (runtime, is_mending, failure) = Default::default();
        Arc::new(Self { dialler, runtime, is_mending, failure })
    }

    pub fn runtime(&self) -> Option<&Runtime> {
        self.runtime.get()
    }

    pub fn too_late(&self) -> Error {
        Error::not_applied(format_args!(
            "the node at {} did not answer in time",
            self.dialler.address
        ))
    }

    /// A seat with a lane of a live session, or else why there is none yet.
    pub fn seat(self: &Arc<Self>) -> Result<Taken<'_>, Error> {
        match self.runtime().map(Runtime::take_briefly) {
            Some(None) => return Err(self.too_late()),
            Some(Some(seat)) if seat.as_ref().is_some_and(|it| !it.session().has_ended()) => {
                return Ok(seat);
            }
            _ => self.mend(),
        }
        Err(lock(&self.failure).clone().unwrap_or_else(|| self.too_late()))
    }

    fn mend(self: &Arc<Self>) {
        if self.is_mending.swap(true, Ordering::Acquire) {
            return;
        }
        let this = self.clone();
        let mend = move || {
            let result = match this.runtime() {
                Some(runtime) => runtime.refill(),
                None => Runtime::start(this.dialler.clone()).map(|it| _ = this.runtime.set(it)),
            };
            lock(&this.failure).clone_from(&result.as_ref().err().cloned());
            if result.is_err() {
                thread::sleep(RETRY_PAUSE);
            }
            this.is_mending.store(false, Ordering::Release);
        };
        if crate::runtime::spawn("farkv-dialler", mend).is_err() {
            self.is_mending.store(false, Ordering::Release);
        }
    }
}
