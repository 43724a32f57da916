//! `kv-server`: a memory node as a program.

use std::{
    error::Error,
    io::{self, Write},
    process::ExitCode,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use bytesize::ByteSize;
use clap::Parser;
use kv_server::{Config, Server, Transport, WhenFull};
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
    /// The memory for index and log together, such as 4GiB
    #[arg(long, default_value = "1GiB")]
    size: ByteSize,
    /// Where clients connect; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = Config::DEFAULT_LISTEN)]
    listen: String,
    /// What to serve: some of rdma, shm and tcp. auto is rdma,tcp with a usable device, else shm,tcp
    #[arg(long, value_name = "LIST", default_value = "auto", value_parser = transports)]
    transport: std::vec::Vec<Transport>,
    /// What a write does when there is no room
    #[arg(long, value_name = "POLICY", default_value = "refuse")]
    when_full: WhenFull,
    /// How long a client may fail to answer before it is fenced
    #[arg(long, default_value_t = Config::DEFAULT_LEASE.into())]
    lease: humantime::Duration,
    /// What to log on standard error: off, error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: LevelFilter,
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

    let config =
        Config::new(arguments.size.0).listen(arguments.listen).when_full(arguments.when_full);
    let server = Server::start(config.transports(&arguments.transport).lease(*arguments.lease))?;
    let transports: Vec<_> = server.transports().iter().map(|it| it.name()).collect();
    writeln!(
        io::stdout(),
        "ready address={} transports={} size={} huge-pages={}",
        server.address(),
        transports.join(","),
        arguments.size.0,
        if server.huge_pages() { "yes" } else { "no" },
    )?;

    let wait = || signal.recv_timeout(Duration::from_secs(1));
    while server.is_running() && wait() == Err(RecvTimeoutError::Timeout) {}
    Ok(server.stop()?)
}
