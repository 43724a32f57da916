//! The `kv` command line. This library is for FarKV's own tests and packaging, and may change.

mod arguments;
mod cluster;
mod doctor;
mod escape;
mod keys;
mod probes;
mod several;
mod snapshots;
mod store;
mod top;

use std::{
    io::{self, BufWriter, ErrorKind, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::arguments::{Arguments, Command};

/// The exit status, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Done = 0,
    /// A miss, a lost compare, or damage.
    No = 1,
    Failed = 2,
}

/// Its flags and subcommands.
pub fn command() -> clap::Command {
    Arguments::command()
}

/// Does what the process's arguments say.
///
/// Every path returns here with its client dropped, which is when it does its share of cleaning.
pub fn main() -> ExitCode {
    let status = run(&Arguments::parse()).unwrap_or_else(|error| {
        if error.downcast_ref().is_some_and(is_closed_pipe) {
            return Status::Done;
        }
        complain(format_args!("{error:#}"));
        Status::Failed
    });
    ExitCode::from(status as u8)
}

fn run(Arguments { node, command }: &Arguments) -> Result<Status> {
    let out = &mut BufWriter::new(io::stdout().lock());
    let status = match command {
        Command::Get(get) => match &get.keys.all()?[..] {
            [key] if !get.lines => keys::get(node, key, out),
            keys => several::get(node, keys, out),
        },
        Command::Version(key) => keys::describe(node, key, |it| it.version().to_string(), out),
        Command::Len(key) => keys::describe(node, key, |it| it.value_len().to_string(), out),
        Command::Ttl(key) => keys::describe(node, key, keys::seconds_left, out),
        Command::Expire { key, ttl } => keys::expire(node, key, *ttl),
        Command::Put(put) => keys::put(node, put, out),
        Command::Del(del) => match (del.prefix()?, &del.keys.all()?[..]) {
            (Some(prefix), _) => several::clear(node, Some(&prefix), out),
            (None, [key]) => keys::delete(node, key, del.if_version),
            (None, keys) => several::delete(node, keys),
        },
        Command::Clear => several::clear(node, None, out),
        Command::Incr { key, by, ttl, within } => {
            keys::increment(node, key, *by, ttl.map(Into::into), within.map(Into::into), out)
        }
        Command::Scan(scan) => store::scan(node, scan, out),
        Command::Dump { file } => snapshots::dump(node, file, out),
        Command::Restore { file, salvage } => snapshots::restore(node, file, *salvage),
        Command::Check => store::check(node, out),
        Command::Stats { json } => store::stats(node, *json, out),
        Command::Transport => store::transport(node, out),
        Command::Cluster(command) => cluster::run(node, command, out),
        Command::Alive => probes::alive(node),
        Command::Ready { wait } => probes::ready(node, wait.map(Into::into)),
        Command::Doctor { size, region } => doctor::examine(node, *size, region.as_deref(), out),
        Command::Top { interval, count } => top::show(node, **interval, *count, out),
    }?;
    unless_closed(out.flush())?;
    Ok(status)
}

fn is_closed_pipe(error: &io::Error) -> bool {
    error.kind() == ErrorKind::BrokenPipe
}

/// A reader that has seen enough must not change an exit status that is already known.
fn unless_closed(written: io::Result<()>) -> io::Result<()> {
    written.or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
}

/// Unlike `eprintln!`, this does not panic if standard error is closed.
fn complain(message: impl std::fmt::Display) {
    _ = writeln!(io::stderr(), "kv: {message}");
}
