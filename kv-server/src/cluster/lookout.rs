//! Decides when the agent reads etcd: when its watch shows a change, or a client waits for a lease.

use std::{
    mem,
    sync::mpsc::{Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use membership::{Registry, Watch};

use super::{Wake, followers::Followers};

/// A burst of changes is read no more often than this.
const LEAST_READ_PAUSE: Duration = Duration::from_millis(25);
/// Watches are started no more often than this.
const LEAST_WATCH_PAUSE: Duration = Duration::from_secs(1);

pub struct Lookout {
    pub followers: Followers,
    sender: Sender<Wake>,
    wakes: Receiver<Wake>,
    /// The latest watch, and when it was started.
    watch: Option<(Watch, Instant)>,
    /// Whether etcd refused the watch before that one.
    was_refused: bool,
    /// Whether to read the records again, whatever the watch says.
    is_stale: bool,
    /// When it last called for that.
    last_read: Instant,
}

impl Lookout {
    pub fn new(followers: Followers, sender: Sender<Wake>, wakes: Receiver<Wake>) -> Self {
        let last_read = Instant::now();
        Self {
            followers,
            sender,
            wakes,
            watch: None,
            was_refused: false,
            is_stale: true,
            last_read,
        }
    }

    /// Has the records read again, because the agent has written one or failed to read one.
    pub fn invalidate(&mut self) {
        self.is_stale = true;
    }

    /// Whether the records may have changed since this was last asked.
    pub fn take_change(&mut self, registry: &Registry) -> bool {
        let is_watch_due = self.watch.as_ref().is_none_or(|(watch, began)| {
            (watch.has_ended() || !registry.trusts(watch)) && began.elapsed() >= LEAST_WATCH_PAUSE
        });
        if is_watch_due {
            self.start_watch(registry);
        }
        let is_quiet =
            self.watch.as_ref().is_some_and(|(it, _)| !it.take_change() && registry.trusts(it));
        let has_changed = mem::take(&mut self.is_stale) || !is_quiet;
        if has_changed {
            self.last_read = Instant::now();
        }
        has_changed
    }

    fn start_watch(&mut self, registry: &Registry) {
        // While other requests fail too, the agent's own warning says why.
        let refusal = self.watch.as_ref().and_then(|it| it.0.refusal()).filter(|_| !self.is_stale);
        if !mem::replace(&mut self.was_refused, refusal.is_some()) {
            refusal.inspect(|why| tracing::warn!("polling etcd, since a watch fails: {why}"));
        }
        let sender = self.sender.clone();
        self.watch = Some((registry.watch(move || _ = sender.send(Wake::Look)), Instant::now()));
    }

    /// Sleeps for a time, whatever happens in etcd. Says whether the node still runs.
    pub fn rest(&self, pause: Duration) -> bool {
        let until = Instant::now() + pause;
        loop {
            match self.wakes.recv_timeout(until.saturating_duration_since(Instant::now())) {
                Ok(Wake::Look) => {}
                other => return other.is_err(),
            }
        }
    }

    /// Sleeps until there is a reason to read etcd, or for a time. Says whether the node still runs.
    pub fn wait(&self, longest: Duration) -> bool {
        let pause = self.followers.until_reading().map_or(longest, |it| it.min(longest));
        let first = self.wakes.recv_timeout(pause).ok();
        thread::sleep(LEAST_READ_PAUSE.saturating_sub(self.last_read.elapsed()));
        first.into_iter().chain(self.wakes.try_iter()).all(|it| matches!(it, Wake::Look))
    }
}
