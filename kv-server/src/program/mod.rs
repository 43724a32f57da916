//! The node as a program, for FarKV's own binary, tests and packaging. It may change.

mod arguments;
mod service;

use std::{error::Error, process::ExitCode};

use clap::{CommandFactory, Parser};

use self::arguments::Arguments;
pub use self::service::Service;
pub use crate::runtime::{bind_socket, http};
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
    let service = Service::begin(arguments.log)?;
    let server = Server::start(arguments.config())?;
    let origin = match server.origin() {
        Origin::Reopened => "reopened",
        Origin::Audited(_) => "audited",
        Origin::Snapshot => "snapshot",
        Origin::New => "new",
    };
    let transports: Vec<_> = server.transports().iter().map(|it| it.name()).collect();
    let metrics = server.metrics_address().map(|it| format!(" metrics={it}")).unwrap_or_default();
    let ready = format!(
        "address={} transports={} size={} huge-pages={} store={origin} advertise={}{metrics}",
        server.address(),
        transports.join(","),
        server.size(),
        if server.huge_pages() { "yes" } else { "no" },
        server.advertised(),
    );
    service.run(&ready, || server.is_running())?;
    Ok(server.stop()?)
}
