//! What a client that fails fast knows of a node, or of a store that it has yet to reach.
//!
//! ```text
//! up ── a call times out, or the session ends ──> suspect ── the grace ends, or mending fails ──> down
//!  ^                                                 │                                             │
//!  └──────────────────────────────────── mending succeeds ─────────────────────────────────────────┘
//! ```
//!
//! Calls wait while it is suspect, so a session that is replaced at once costs no call. They fail at
//! once while it is down. Only a background thread ever waits for the node itself.

use std::{
    sync::{
        Arc, Condvar, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use fabric::{Deadline, interrupt};

use super::{backoff::Backoff, threads::spawn};
use crate::{Error, state::lock};

/// How long a node that has been working is suspect before it counts as down.
pub const GRACE: Duration = Duration::from_millis(100);
const MENDING_PAUSES: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));
/// Checking a password takes etcd a tenth of a second, which the nodes need for their leases.
const DENIAL_PAUSES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
/// How long a node is suspect that turns sessions away. A change of map takes less.
const BUSY_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Health {
    /// Whether there is any `trouble`, so that the usual call takes no lock.
    is_troubled: AtomicBool,
    trouble: Mutex<Option<Trouble>>,
    changed: Condvar,
}

#[derive(Debug)]
struct Trouble {
    why: Error,
    grace: Duration,
    since: Instant,
    has_warned: bool,
    /// Whether the node has itself refused the attempt at mending that is under way.
    is_busy: bool,
}

impl Trouble {
    fn grace_left(&self) -> Duration {
        self.grace.saturating_sub(self.since.elapsed())
    }
}

impl Health {
    /// Whether it is suspect or down.
    #[inline(always)]
    pub fn is_troubled(&self) -> bool {
        self.is_troubled.load(Relaxed)
    }

    /// Makes it suspect, if it was up. Says whether it was.
    pub fn suspect(&self, why: Error, grace: Duration) -> bool {
        let mut trouble = lock(&self.trouble);
        let since = Instant::now();
        trouble.get_or_insert(Trouble { why, grace, since, has_warned: false, is_busy: false });
        !self.is_troubled.swap(true, Relaxed)
    }

    /// Likewise, and has a thread repeat `mend` until that succeeds or `owner` is dropped.
    pub fn suspect_and_mend<T: Send + Sync + 'static>(
        self: &Arc<Self>,
        why: Error,
        grace: Duration,
        owner: Weak<T>,
        mend: fn(&T) -> Result<(), Error>,
    ) {
        if !self.suspect(why, grace) {
            return;
        }
        let this = self.clone();
        let keep_trying = move || {
            let (mut pauses, mut denial_pauses) = (MENDING_PAUSES, DENIAL_PAUSES);
            while let Some(result) = owner.upgrade().map(|it| mend(&it)) {
                let Err(why) = result else { return this.recover() };
                let is_denied = matches!(why, Error::Denied(_));
                this.condemn(why);
                thread::sleep(if is_denied { denial_pauses.next() } else { pauses.next() });
            }
        };
        if spawn("farkv-mender", keep_trying).is_err() {
            // The next call that meets the trouble tries again.
            self.recover();
        }
    }

    /// Notes that a node of a cluster has turned a session away, as it does while the map changes.
    pub fn note_busy(&self) {
        if let Some(trouble) = lock(&self.trouble).as_mut().filter(|it| !it.grace.is_zero()) {
            (trouble.is_busy, trouble.grace) = (true, trouble.grace.max(BUSY_GRACE));
        }
    }

    fn condemn(&self, why: Error) {
        if let Some(trouble) = &mut *lock(&self.trouble) {
            trouble.why = why;
            if !std::mem::take(&mut trouble.is_busy) {
                trouble.grace = Duration::ZERO;
            }
        }
        self.changed.notify_all();
    }

    pub fn recover(&self) {
        let mut trouble = lock(&self.trouble);
        let ended = trouble.take();
        self.is_troubled.store(false, Relaxed);
        drop(trouble);
        self.changed.notify_all();
        if let Some(Trouble { why, since, has_warned: true, .. }) = ended {
            tracing::info!("calls go on after {:.1?}; the last failure was {why}", since.elapsed());
        }
    }

    /// The error of every call, if it is down.
    pub fn outage(&self) -> Option<Error> {
        self.is_troubled().then_some(())?;
        let mut guard = lock(&self.trouble);
        let trouble = guard.as_mut().filter(|it| it.grace_left().is_zero())?;
        let has_warned = std::mem::replace(&mut trouble.has_warned, true);
        let error = match trouble.why.clone() {
            Error::NotApplied(why) => Error::Unavailable(why),
            other => other,
        };
        drop(guard);
        if !has_warned {
            tracing::warn!("calls fail at once for now: {error}");
        }
        Some(error)
    }

    /// Waits while it is suspect. Fails unless it is then up.
    #[cold]
    pub fn await_verdict(&self, deadline: &mut Deadline) -> Result<(), Error> {
        loop {
            // Not under the lock: the check for an interruption may block.
            let (left, trouble) = (deadline.remaining(), lock(&self.trouble));
            let Some(it) = &*trouble else { return Ok(()) };
            match (it.grace_left(), left) {
                (Duration::ZERO, _) => {
                    drop(trouble);
                    self.outage().map_or(Ok(()), Err)?;
                }
                (_, None) if interrupt::has_happened() => return Err(Error::interrupted()),
                (_, None) => return Err(it.why.clone()),
                (grace, Some(left)) => {
                    drop(self.changed.wait_timeout(trouble, interrupt::slice(left.min(grace))))
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_turns_a_session_away_is_not_yet_down_and_one_that_cannot_be_reached_is() {
        let (health, why) = (Health::default(), Error::not_applied("no session"));
        health.suspect(why.clone(), Duration::MAX);
        health.note_busy();
        health.condemn(why.clone());
        assert_eq!(health.outage(), None);
        health.condemn(why);
        health.note_busy();
        assert_eq!(health.outage(), Some(Error::Unavailable("no session".into())));
    }
}
