//! `kv-server`: a memory node as a program.

use std::{
    error::Error,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use bytesize::ByteSize;
use clap::Parser;
use kv_server::{Config, Durability, Origin, Server, Transport, WhenFull};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use tracing::level_filters::LevelFilter;

/// A FarKV memory node. It prints one line when it is ready, and stops on SIGTERM or SIGINT.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The memory for index and log together, such as 4GiB [default: 1GiB, or the region's]
    #[arg(long)]
    size: Option<ByteSize>,
    /// Where clients connect; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = Config::DEFAULT_LISTEN)]
    listen: String,
    /// What to serve: some of rdma, shm and tcp. auto is rdma,tcp with a usable device, else shm,tcp
    #[arg(long, value_name = "LIST", default_value = "auto", value_parser = transports)]
    transport: std::vec::Vec<Transport>,
    /// What a write does when there is no room [default: refuse, or the region's]
    #[arg(long, value_name = "POLICY")]
    when_full: Option<WhenFull>,
    /// Keep the store in this file or devdax device, and open the one that is there
    #[arg(long, value_name = "PATH")]
    region: Option<PathBuf>,
    /// What a write has outlasted by the time that it is acknowledged
    #[arg(long, value_name = "MODE", default_value = "none")]
    durability: Durability,
    /// Load this snapshot into an empty store at the start, and rewrite it at a clean stop
    #[arg(long, value_name = "FILE")]
    snapshot: Option<PathBuf>,
    /// Rewrite the snapshot this often as well, such as 5m
    #[arg(long, value_name = "TIME", requires = "snapshot")]
    snapshot_every: Option<humantime::Duration>,
    /// How long a client may fail to answer before it is fenced
    #[arg(long, default_value_t = Config::DEFAULT_LEASE.into())]
    lease: humantime::Duration,
    /// What to log on standard error: off, error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: LevelFilter,
}

impl Arguments {
    fn config(self) -> Config {
        fn given<T>(config: Config, value: Option<T>, set: fn(Config, T) -> Config) -> Config {
            value.into_iter().fold(config, set)
        }
        let config = self.size.map_or_else(Config::default, |size| Config::new(size.0));
        let config = given(config, self.when_full, Config::when_full);
        let config = given(config, self.region, Config::region);
        let config = given(config, self.snapshot, Config::snapshot);
        let config = given(config, self.snapshot_every.map(Into::into), Config::snapshot_every);
        config
            .listen(self.listen)
            .transports(&self.transport)
            .lease(*self.lease)
            .durability(self.durability)
    }
}

fn transports(list: &str) -> Result<Vec<Transport>, fabric::UnknownTransport> {
    match list {
        "auto" => Ok(Vec::new()),
        _ => list.split(',').map(|name| name.trim().parse()).collect(),
    }
}

fn main() -> ExitCode {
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
        _ => "new",
    };
    let transports: Vec<_> = server.transports().iter().map(|it| it.name()).collect();
    writeln!(
        io::stdout(),
        "ready address={} transports={} size={} huge-pages={} store={origin}",
        server.address(),
        transports.join(","),
        server.size(),
        if server.huge_pages() { "yes" } else { "no" },
    )?;

    let wait = || signal.recv_timeout(Duration::from_secs(1));
    while server.is_running() && wait() == Err(RecvTimeoutError::Timeout) {}
    Ok(server.stop()?)
}
