//! The node as a program, for FarKV's own binary, tests and packaging. It may change.

mod arguments;

use std::{
    error::Error,
    io::{self, Write},
    process::ExitCode,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use clap::{CommandFactory, Parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};

use self::arguments::Arguments;
use crate::{Origin, Server};

/// Its flags.
pub fn command() -> clap::Command {
    Arguments::command()
}

/// Does what the process's arguments say.
pub fn main() -> ExitCode {
    match serve(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kv-server: {error}");
            ExitCode::from(2)
        }
    }
}

fn serve(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_max_level(arguments.log).with_writer(io::stderr).init();
    // Each client takes two descriptors or more, and the usual soft limit is 1,024.
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    let (signalled, signal) = mpsc::channel();
    thread::spawn(move || signalled.send(signals.forever().next()));

    let server = Server::start(arguments.config())?;
    let origin = match server.origin() {
        Origin::Reopened => "reopened",
        Origin::Audited(_) => "audited",
        Origin::Snapshot => "snapshot",
        Origin::New => "new",
    };
    let transports: Vec<_> = server.transports().iter().map(|it| it.name()).collect();
    let metrics = server.metrics_address().map(|it| format!(" metrics={it}")).unwrap_or_default();
    writeln!(
        io::stdout(),
        "ready address={} transports={} size={} huge-pages={} store={origin} advertise={}{metrics}",
        server.address(),
        transports.join(","),
        server.size(),
        if server.huge_pages() { "yes" } else { "no" },
        server.advertised(),
    )?;
    _ = sd_notify::notify(false, &[NotifyState::Ready]);

    let wait = || signal.recv_timeout(Duration::from_secs(1));
    while server.is_running() && wait() == Err(RecvTimeoutError::Timeout) {}
    _ = sd_notify::notify(false, &[NotifyState::Stopping]);
    Ok(server.stop()?)
}
