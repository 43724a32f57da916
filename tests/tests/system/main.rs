//! FarKV as its users have it: real processes, over each transport.

/// Makes each of some functions of a transport into one test for each transport. An attribute in
/// front goes on every test.
macro_rules! over {
    (#[$attribute:meta] $transports:tt: $($test:ident),+ $(,)?) => {
        $(over!(@test $test $transports [#[$attribute]]);)+
    };
    ($transports:tt: $($test:ident),+ $(,)?) => { $(over!(@test $test $transports []);)+ };
    (@test $test:ident [$($transport:ident),+] $with:tt) => {
        mod $test { $(over!(@$transport $test $with);)+ }
    };
    (@shm $test:ident $with:tt) => { #[cfg(target_os = "linux")] over!(@one $test shm Shm $with); };
    (@tcp $test:ident $with:tt) => { over!(@one $test tcp Tcp $with); };
    (@rdma $test:ident $with:tt) => { #[cfg(feature = "rdma")] over!(@one $test rdma Rdma $with); };
    (@one $test:ident $name:ident $transport:ident [$($attribute:tt)*]) => {
        #[test]
        $($attribute)*
        fn $name() -> anyhow::Result<()> {
            super::$test(kv_client::Transport::$transport)
        }
    };
}

mod access;
mod allocations;
mod api;
mod asynchronous;
mod auto_traits;
#[cfg(feature = "rdma")]
mod cards;
mod cli;
#[cfg(feature = "tls")]
mod cluster;
mod connecting;
mod damage;
mod docs;
mod doctor;
mod doubts;
mod eviction;
mod expiry;
mod failing_fast;
mod fencing;
mod figures;
mod formats;
mod gateway;
mod hot_keys;
mod large;
#[cfg(target_os = "linux")]
mod last_release;
mod limits;
mod memory;
mod metrics;
mod outages;
mod races;
#[cfg(feature = "rdma")]
mod rack;
#[cfg(target_os = "linux")]
mod regions;
mod round_trips;
mod scenarios;
mod server;
mod snapshots;
mod stragglers;
#[cfg(feature = "tls")]
mod tls;
mod updates;
mod writers;

use std::process::{Command, Output, Stdio};

use anyhow::Result;
use farkv_tests::harness::{PATIENCE, Target};
use kv_client::{Client, Transport};
use kv_server::{Config, Server, WhenFull};
use layouts::Shape;

const MIB: u64 = 1 << 20;

/// The second size is for `rdma`, whose guest is some twenty times slower.
fn scaled<T>(transport: Transport, usual: T, emulated: T) -> T {
    if transport == Transport::Rdma { emulated } else { usual }
}

/// A node in this process. Its seed is fixed, and with that which fingerprints collide.
fn shaped_node(transport: Transport, shape: Shape) -> Result<(Server, Target)> {
    let config = Config::new(shape.region_bytes).shape(shape).listen("127.0.0.1:0");
    let config = config.when_full(if shape.evicts { WhenFull::Evict } else { WhenFull::Refuse });
    let server = Server::start(config.transports(&[transport]).lease(30 * PATIENCE))?;
    let address = server.address().to_string();
    Ok((server, Target { address, transport }))
}

fn value_of(client: &Client, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
    Ok(client.get(key)?.map(|entry| entry.value))
}

/// How a program ended.
#[derive(Debug)]
struct Ended {
    status: Option<i32>,
    out: Vec<u8>,
    errors: String,
}

impl Ended {
    fn of(command: &mut Command) -> Self {
        command.output().expect("the program starts").into()
    }

    /// The program gets these bytes on standard input.
    fn fed(command: &mut Command, input: &[u8]) -> Result<Self> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, input)?;
        Ok(Self::of(command.stdin(Stdio::from(file.reopen()?))))
    }

    fn text(&self) -> &str {
        str::from_utf8(&self.out).expect("it printed text")
    }

    #[track_caller]
    fn is(&self, status: i32, out: impl AsRef<[u8]>) {
        assert!(self.status == Some(status) && self.out == out.as_ref(), "{self:?}");
    }

    #[track_caller]
    fn failed_with(&self, words: &str) {
        self.is(2, "");
        assert!(self.errors.contains(words), "{:?} lacks {words:?}", self.errors);
    }
}

impl From<Output> for Ended {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        Self { status: status.code(), out: stdout, errors: String::from_utf8_lossy(&stderr).into() }
    }
}
