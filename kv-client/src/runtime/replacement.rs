//! A lane that is opened in the background, to take the place of another. Making a
//! queue pair can take longer than a call's whole deadline.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use fabric::{AnyLane, Deadline};

use super::{connection::Connection, threads::spawn};
use crate::state::lock;

const LIMIT: Duration = Duration::from_secs(5);

/// The thread that opens the lane has a clone, until it is done.
#[derive(Debug)]
pub struct Replacement(Arc<Mutex<Option<AnyLane>>>);

impl Replacement {
    /// The new thread has the caller's CPU affinity, and so finds the caller's nearest card.
    pub fn start(connection: Arc<Connection>) -> Option<Self> {
        let place = Arc::new(Mutex::new(None));
        let theirs = place.clone();
        let open = move || {
            let router = &connection.router;
            match router.open_lane(&mut Deadline::after(LIMIT)) {
                // One that fell back to `tcp` is no better.
                Ok(lane) => {
                    *lock(&theirs) = Some(lane).filter(|it| it.transport() == router.transport())
                }
                Err(error) => router.note_straggler(format!("a lane stays where it is: {error}")),
            }
        };
        spawn("farkv-opener", open).ok().map(|_| Self(place))
    }

    pub fn is_pending(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn take(self) -> Option<AnyLane> {
        lock(&self.0).take()
    }

    pub fn holds_removed_device(&self) -> bool {
        lock(&self.0).as_ref().is_some_and(AnyLane::holds_removed_device)
    }
}
