//! What each of FarKV's daemons does as a process: its log, its limit on files, signals and systemd.

use std::{
    io::{self, Write},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use tracing::level_filters::LevelFilter;

/// This process, as a daemon.
#[derive(Debug)]
pub struct Service(Receiver<Option<i32>>);

impl Service {
    /// From now on, SIGTERM and SIGINT only end [`Self::run`].
    pub fn begin(log: LevelFilter) -> io::Result<Self> {
        tracing_subscriber::fmt().with_max_level(log).with_writer(io::stderr).init();
        // Each client takes a descriptor or more, and the usual soft limit is 1,024.
        let maximum = getrlimit(Resource::Nofile).maximum;
        _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

        let mut signals = Signals::new([SIGTERM, SIGINT])?;
        let (signalled, signal) = mpsc::channel();
        thread::spawn(move || signalled.send(signals.forever().next()));
        Ok(Self(signal))
    }

    /// Prints its ready line, and waits for a signal or for its work to end by itself.
    pub fn run(self, ready: &str, is_running: impl Fn() -> bool) -> io::Result<()> {
        writeln!(io::stdout(), "ready {ready}")?;
        _ = sd_notify::notify(false, &[NotifyState::Ready]);
        let wait = || self.0.recv_timeout(Duration::from_secs(1));
        while is_running() && wait() == Err(RecvTimeoutError::Timeout) {}
        _ = sd_notify::notify(false, &[NotifyState::Stopping]);
        Ok(())
    }
}
