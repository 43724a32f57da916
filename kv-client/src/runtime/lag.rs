//! Whether a call on one node of a cluster is likely to wait, as its lanes have found.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

/// After this many slices of waiting with no answer, a node lags.
const LAG_SLICES: u32 = 4;

/// What all the lanes to one node share.
#[derive(Debug, Default)]
pub struct Lag {
    /// Whether a lane has waited that long, and none has been answered since.
    was_silent: AtomicBool,
    /// Each lane that is still waiting has a clone. A frozen node's card may answer READs meanwhile,
    /// and each write that those answers let through would take up another thread.
    waiting: Arc<()>,
}

impl Lag {
    #[cfg(feature = "cluster")]
    pub fn is_lagging(&self) -> bool {
        self.was_silent.load(Relaxed) || Arc::strong_count(&self.waiting) > 1
    }
}

/// One lane's part.
#[derive(Debug, Default)]
pub struct Silence {
    slices: u32,
    waiting: Option<Arc<()>>,
}

impl Silence {
    /// Notes a slice of time with no answer.
    pub fn extend(&mut self, lag: &Lag) {
        self.slices = self.slices.saturating_add(1);
        if self.slices >= LAG_SLICES {
            lag.was_silent.store(true, Relaxed);
            self.waiting.get_or_insert_with(|| lag.waiting.clone());
        }
    }

    /// Notes that the lane has stopped waiting.
    pub fn end(&mut self, lag: &Lag, is_answered: bool) {
        self.waiting = None;
        if is_answered {
            self.slices = 0;
            if lag.was_silent.load(Relaxed) {
                lag.was_silent.store(false, Relaxed);
            }
        }
    }
}
