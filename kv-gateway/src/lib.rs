//! The Redis gateway as a program, for FarKV's own binary, tests and packaging. It may change.
//!
//! | Module | Job |
//! |---|---|
//! | `resp` | Requests from bytes, and replies to bytes |
//! | `commands` | What each command means, and a connection's `Session` |
//! | `script` | Lua |
//! | `server` | Sockets and threads, and the rounds in which connections share their batches |

mod arguments;
mod commands;
mod gateway;
mod metrics;
mod passwords;
mod peers;
pub mod resp;
mod script;
mod server;

use std::{process::ExitCode, sync::Arc};

use anyhow::Result;
use clap::{CommandFactory, Parser};
use kv_server::{Server, program::Service};

use self::{
    arguments::Arguments,
    gateway::Gateway,
    passwords::Passwords,
    server::{Listeners, Threads},
};

/// Its flags.
pub fn command() -> clap::Command {
    Arguments::command()
}

/// Does what the process's arguments say.
pub fn main() -> ExitCode {
    match serve(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kv-gateway: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn serve(arguments: &Arguments) -> Result<()> {
    let service = Service::begin(arguments.log)?;
    let passwords = Passwords::read(arguments)?;
    let listeners = Listeners::bind(arguments, passwords.are_needed())?;
    let (node, store, options) = arguments.open_store(passwords.are_needed())?;
    let gateway =
        Arc::new(Gateway::connect(arguments, passwords, store, options, listeners.address)?);

    let metrics = listeners.metrics_address.map(|it| format!(" metrics={it}")).unwrap_or_default();
    let (store, transport) = (&gateway.store, gateway.client.transport());
    let ready =
        format!("address={} server={store} transport={transport}{metrics}", listeners.address);
    let threads = Threads::start(&gateway, listeners)?;
    service
        .run(&ready, || threads.are_running() && node.as_ref().is_none_or(Server::is_running))?;
    let stopped = threads.stop();
    drop(gateway);
    node.map_or(Ok(()), Server::stop)?;
    stopped
}
