//! Opens sessions and lanes on a thread of the client's own, so that no call waits long for a node.

use std::time::Duration;

use fabric::{Deadline, interrupt};

use super::{NodeClient, POLL_PAUSE};
use crate::{
    Error,
    runtime::{health::GRACE, pool::Checkout, pooled_lane::PooledLane},
};

impl NodeClient {
    /// Gives a lane of a live session to each idle entry that has none.
    pub fn refill(&self) -> Result<(), Error> {
        let vacant = || {
            let is_vacant =
                |it: &Checkout<'_, PooledLane>| it.as_ref().is_none_or(|it| !it.is_live());
            self.pool.idle().find(is_vacant)
        };
        while vacant().map(|mut entry| entry.take()).is_some() {
            let Some(lane) = self.try_reopen(&mut Deadline::after(self.options().timeout))? else {
                std::thread::sleep(POLL_PAUSE);
                continue;
            };
            // Calls take a vacant entry only for as long as it takes to see that it is.
            if let Some(mut entry) = (0..100).find_map(|_| {
                vacant().or_else(|| {
                    std::thread::sleep(POLL_PAUSE / 10);
                    None
                })
            }) {
                *entry = Some(lane);
            }
        }
        Ok(())
    }

    /// Succeeds only if the node answers now. Opening a lane shows that, on every transport.
    pub fn mend(&self) -> Result<(), Error> {
        let is_live = self.pool.idle().all(|it| it.as_ref().is_some_and(PooledLane::is_live));
        if is_live {
            self.try_reopen(&mut Deadline::after(self.options().timeout))?;
        }
        self.refill()
    }

    fn suspect(&self, why: Error) {
        if let Some(own) = &self.mended {
            self.dialler.health.suspect_and_mend(why, GRACE, own.clone(), Self::mend);
        }
    }

    /// The error of a call that the node has left unanswered.
    #[cold]
    pub fn time_out(&self, timeout: Duration) -> Error {
        let error = self.dialler.too_late(timeout);
        if !interrupt::has_happened() {
            self.suspect(error.clone());
        }
        error
    }

    /// For a call that has no lane of a live session: has one opened, and waits for it briefly.
    #[cold]
    pub(super) fn await_mending(
        &self,
        mut deadline: Deadline,
    ) -> Result<(Checkout<'_, PooledLane>, Deadline), Error> {
        let (connection, address) = (self.connection(), &self.dialler.address);
        let why = connection.session.end_reason().unwrap_or("no lane is open");
        let error = Error::NotApplied(format!("at {address}, {why}").into());
        self.suspect(error.clone());
        deadline.remaining().ok_or(error)?;
        self.await_lane(deadline)
    }
}
