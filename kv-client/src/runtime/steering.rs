//! Keeps a session on the best lanes that work, as ports come and go at either end.
//!
//! The control thread only decides that something is due. Proving a path, pinning memory and
//! destroying queue pairs can each take longer than a lease allows, so another thread does those.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use fabric::{Deadline, Transport};

use super::{
    backoff::Backoff,
    connection::Connection,
    pooled_lane::LanePool,
    router::{Retry, Router},
    threads::spawn,
};
use crate::state::lock;

/// How often a session that is not on `rdma` tries it again, and for how long.
const RETRY_PAUSES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(5));
const PROOF_LIMIT: Duration = Duration::from_secs(5);
/// The pauses are this many times longer while `rdma` works over another card, or after a limit was met.
const SELDOM: u32 = 12;
/// How often lanes are asked to check their cards, where there is a choice.
const REVIEW_PAUSE: Duration = Duration::from_secs(5);
/// A surplus lane that no call has used from one sweep to the next is closed.
const SWEEP_PAUSE: Duration = Duration::from_secs(15);

pub struct Steering {
    /// The thread that is at work has a clone.
    plan: Arc<Mutex<Plan>>,
    next_review: Instant,
    /// How many of this host's ports were proven at the last tick.
    proven: usize,
    next_sweep: Instant,
}

struct Plan {
    /// The [`Router::changes`] that the connector reflects. The first word of the node is no change.
    seen: (u64, u64),
    pauses: Backoff,
    next_try: Option<Instant>,
}

impl Steering {
    pub fn new() -> Self {
        let plan = Plan { seen: (1, 0), pauses: RETRY_PAUSES, next_try: None };
        let now = Instant::now();
        Self {
            plan: Arc::new(plan.into()),
            next_review: now + REVIEW_PAUSE,
            proven: 0,
            next_sweep: now + SWEEP_PAUSE,
        }
    }

    /// Starts whatever is due. It does not wait.
    pub fn tick(&mut self, connection: &Arc<Connection>, pool: &Arc<LanePool>) {
        let (router, now) = (&connection.router, Instant::now());
        if Arc::strong_count(&self.plan) > 1
            || !router.has_chosen()
            || router.transport() == Transport::Shm
        {
            return;
        }
        let survey = router.connector().map(|it| it.survey()).unwrap_or_default();
        // The first lanes all took the card that was proven first.
        let has_new_card = std::mem::replace(&mut self.proven, survey.proven) < survey.proven;
        if (now >= self.next_review || has_new_card)
            && (router.take_straggler() || survey.proven > 1)
        {
            self.next_review = now + REVIEW_PAUSE;
            router.revise();
        }
        let sweeps = now >= self.next_sweep && pool.has_surplus();
        let slowness = match router.retry() {
            _ if survey.proven > 0 => (survey.proven < survey.candidates).then_some(SELDOM),
            _ if survey.candidates > 0 => Some(1),
            Retry::Never => None,
            Retry::Soon => Some(1),
            Retry::Seldom => Some(SELDOM * 10),
        };
        let steers =
            router.only != Some(Transport::Tcp) && lock(&self.plan).is_due(router, slowness, now);
        if !(steers || sweeps || survey.needs_pinning) {
            return;
        }
        if sweeps {
            self.next_sweep = now + SWEEP_PAUSE;
        }
        let (plan, connection, pool) = (self.plan.clone(), connection.clone(), pool.clone());
        // If no thread can be started, the next tick tries again.
        _ = spawn("farkv-steering", move || {
            if steers {
                lock(&plan).steer(&connection.router);
                release_removed_devices(&connection, &pool);
            }
            if let Ok(Err(why)) = connection.router.connector().map(|it| it.pin_areas(None)) {
                tracing::warn!("registered memory is copied on some card: {why}");
            }
            if sweeps {
                pool.close_surplus(|lane| lane.worker.lane().was_used.take());
            }
        });
    }
}

impl Plan {
    fn has_news(&self, (node, own): (u64, u64)) -> bool {
        node > self.seen.0 || own != self.seen.1
    }

    /// `slowness` is none if there is nothing to try again.
    fn is_due(&mut self, router: &Router, slowness: Option<u32>, now: Instant) -> bool {
        let has_news = self.has_news(router.changes());
        if has_news || slowness.is_none() {
            (self.pauses, self.next_try) = (RETRY_PAUSES, None);
        }
        let mut next_try =
            |slowness| *self.next_try.get_or_insert_with(|| now + self.pauses.next() * slowness);
        has_news || slowness.is_some_and(|it| next_try(it) <= now)
    }

    fn steer(&mut self, router: &Router) {
        let deadline = &mut Deadline::after(PROOF_LIMIT);
        (self.seen, self.next_try) = (router.changes(), None);
        self.seen.0 = self.seen.0.max(1);
        let reason = match (router.only, router.transport()) {
            (Some(_), _) => "it was asked for",
            (None, Transport::Rdma) => "it is the best, and it works",
            (None, _) => "it works again",
        };
        let proven =
            router.connect(Transport::Rdma, deadline).map(Arc::new).and_then(|connector| {
                // Cards that still work take the lanes of one that is down at once, before any new proof.
                if connector.survey().proven > 0 {
                    router.set_route(connector.clone(), reason.to_owned(), Retry::Never);
                }
                connector.prove_cards(deadline).map(|()| connector)
            });
        match proven {
            // The node's card went down meanwhile, and the next tick sees to that.
            Ok(_) if router.changes().0 > self.seen.0 => {}
            Ok(connector) => router.set_route(connector, reason.to_owned(), Retry::Never),
            Err(why) => router.leave_rdma(&why, Retry::after(&why)),
        }
    }
}

/// A driver may wait for every user to close a device before it removes that.
fn release_removed_devices(connection: &Connection, pool: &LanePool) {
    // The cleaner's lane is in no pool, and changes over when it is woken.
    connection.notify();
    pool.dismiss(|lane| lane.worker.lane().holds_removed_device());
}
