//! What can be said on the command line.

use std::{env, ffi::OsString, path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use clap::{Args, Parser, Subcommand};
use fabric::control::{HostPort, NODE_PORT};
use kv_client::{Client, Options, Version};

use crate::escape::unescape;

/// Reads and writes a FarKV store.
///
/// Exits with 0 on success, 1 for a miss, a lost compare or damage, and 2 for an error.
#[derive(Parser)]
#[command(name = "kv", version)]
pub struct Arguments {
    #[command(flatten)]
    pub node: NodeFlags,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
pub struct NodeFlags {
    #[command(flatten)]
    pub store: flags::Store,
}

impl NodeFlags {
    pub fn options(&self) -> Options {
        // No command looks a key up twice, so an address cache would save nothing.
        self.store.options().cache_bytes(0)
    }

    pub fn connect(&self) -> Result<Client> {
        Ok(Client::connect_with(self.store.address(), self.options())?)
    }
}

/// A node as a cluster's map names it: by its id, or by its address with a port.
fn member(text: &str) -> Result<String> {
    let text = text.trim();
    let is_id = text.len() == 16 && text.bytes().all(|it| it.is_ascii_hexdigit());
    Ok(if is_id {
        text.to_ascii_lowercase()
    } else {
        HostPort::parse(text, NODE_PORT)?.to_string()
    })
}

#[derive(Subcommand)]
pub enum Command {
    /// Print exactly the bytes of a key's value, or for several keys a line each
    Get(Get),
    /// Store a value
    Put(Put),
    /// Delete some keys, or all that have a prefix
    Del(Del),
    /// Delete every key, and print how many there were
    Clear,
    /// Add to a decimal value, and print the sum; an absent key counts as 0
    Incr {
        #[command(flatten)]
        key: Key,
        /// What to add, which may be negative
        #[arg(default_value_t = 1, allow_negative_numbers = true)]
        by: i64,
        /// Expire the key after this time, such as 30s; 0 expires it at once, and with none it keeps its expiry
        #[arg(long, value_name = "TIME", value_parser = flags::time)]
        ttl: Option<humantime::Duration>,
        /// Likewise, but only if it has no expiry yet, so that the count starts again each TIME
        #[arg(long, value_name = "TIME", value_parser = flags::time, conflicts_with = "ttl")]
        within: Option<humantime::Duration>,
    },
    /// Print the seconds that a key has left, or "never"
    Ttl(Key),
    /// Give a key a new time to live
    Expire {
        #[command(flatten)]
        key: Key,
        /// Such as 30s, or never; 0 expires it at once
        #[arg(value_name = "TIME", value_parser = flags::time_to_live, required = true)]
        ttl: std::option::Option<Duration>,
    },
    /// Print the length of a key's value, without reading it
    Len(Key),
    /// Print a key's version, for --if-version
    Version(Key),
    /// Print the keys, one a line and in no order, with unprintable bytes escaped
    Scan(Scan),
    /// Write a snapshot while others go on; exit with 1 if it lacks keys that are corrupt
    Dump {
        /// A file, which is replaced only when the new one is whole, or - for standard output
        file: PathBuf,
    },
    /// Check a snapshot whole, and then put its keys
    Restore {
        /// A file, or - for standard input
        file: PathBuf,
        /// Do not check it first, and so load the keys that come before any damage
        #[arg(long)]
        salvage: bool,
    },
    /// Audit the store while it is in use; exit with 1 if it is damaged
    Check,
    /// Print keys, bytes, index load, clients, cleaning, hit rate, policy, uptime and version
    Stats {
        /// As one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print the transport in use, and why
    Transport,
    /// Exit with 0 if the node answers at all, and else with 1; it needs no token
    Alive,
    /// Exit with 0 if the node or cluster is serving, and else say why and exit with 1; it needs no token
    Ready {
        /// Keep trying for this long, such as 30s
        #[arg(long, value_name = "TIME", value_parser = flags::time)]
        wait: Option<humantime::Duration>,
    },
    /// Check this host's RDMA and memory, and with --server each transport; exit with 1 on a fault
    Doctor {
        /// The size of the node that this host is to run [default: 1GiB, or none with --server]
        #[arg(long, value_parser = flags::size)]
        size: Option<bytesize::ByteSize>,
        /// The file that the node is to keep its store in; what it already holds is not needed again
        #[arg(long, value_name = "PATH")]
        region: Option<PathBuf>,
    },
    /// Show what the node's clients are doing, live
    Top {
        /// The time between two screens
        #[arg(long, value_name = "TIME", default_value = "2s", value_parser = flags::deadline)]
        interval: humantime::Duration,
        /// Stop after this many
        #[arg(long)]
        count: Option<u64>,
    },
    /// Manage the cluster that --server names
    #[command(subcommand)]
    Cluster(Cluster),
}

#[derive(Subcommand)]
pub enum Cluster {
    /// Make it in etcd; its nodes may start before or after
    Create {
        /// How many copies to keep of each key
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=3))]
        replicas: u8,
        /// For nodes that evict: go on serving while etcd is down. A client that is cut off together
        /// with a node may then read stale values and lose writes
        #[arg(long)]
        serve_without_etcd: bool,
        /// Keep keys that have the same {tag} on the same nodes. Release 0.1 cannot use such a cluster
        #[arg(long)]
        hash_tags: bool,
    },
    /// Print its nodes and partitions; exit with 1 if some keys lack a copy
    Status {
        /// As one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Move a node's keys to the others, and wait until it can be stopped
    Drain {
        /// Its address or its id, as status prints them
        #[arg(value_parser = member)]
        node: String,
        /// It is gone for good: give up the keys that only it has
        #[arg(long)]
        discard: bool,
        /// Return as soon as it is marked
        #[arg(long)]
        no_wait: bool,
    },
    /// Undo a drain, so that the node takes its share of the keys again
    Undrain {
        /// Its address or its id, as status prints them
        #[arg(value_parser = member)]
        node: String,
    },
}

#[derive(Args)]
pub struct Key {
    /// Any 1 to 4,096 bytes
    #[arg(allow_hyphen_values = true)]
    key: OsString,
    /// KEY is written as scan prints it, with \\, \n, \r, \t and \xHH
    #[arg(long)]
    escaped: bool,
}

impl Key {
    pub fn bytes(&self) -> Result<Vec<u8>> {
        bytes(&self.key, self.escaped)
    }
}

#[derive(Args)]
pub struct Keys {
    /// Any 1 to 4,096 bytes
    #[arg(index = 1, allow_hyphen_values = true, required = true)]
    key: Option<OsString>,
    /// More keys; if any of several starts with a dash, put -- before them all
    // These take no leading dash, or they would swallow the flags that follow the first key.
    #[arg(index = 2, value_name = "KEY")]
    more: Vec<OsString>,
    /// The keys are written as scan prints them, with \\, \n, \r, \t and \xHH
    #[arg(long)]
    escaped: bool,
}

impl Keys {
    pub fn all(&self) -> Result<Vec<Vec<u8>>> {
        // Else `kv del --prefx user:` would delete two keys, and not report the misspelt flag.
        let looks_like_flag = |key: &&OsString| {
            key.as_encoded_bytes().starts_with(b"-")
                && env::args_os().take_while(|it| it != "--").any(|it| it == **key)
        };
        if let Some(flag) = self.key.iter().find(looks_like_flag).filter(|_| !self.more.is_empty())
        {
            bail!("unexpected argument {flag:?}; if it is a key, put -- before the keys");
        }
        self.key.iter().chain(&self.more).map(|key| bytes(key, self.escaped)).collect()
    }
}

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    pub keys: Keys,
    /// Even for one key, print it, a tab and its value, with unprintable bytes escaped
    #[arg(long)]
    pub lines: bool,
}

#[derive(Args)]
#[command(mut_arg("key", |key| key.required(false).required_unless_present("prefix")))]
pub struct Del {
    #[command(flatten)]
    pub keys: Keys,
    /// Only if the key has this version
    #[arg(long, value_name = "VERSION", conflicts_with = "more")]
    pub if_version: Option<Version>,
    /// Delete every key that starts with these bytes, and print how many there were
    #[arg(long, allow_hyphen_values = true, conflicts_with_all = ["key", "if_version"])]
    prefix: Option<OsString>,
}

impl Del {
    pub fn prefix(&self) -> Result<Option<Vec<u8>>> {
        ensure!(
            self.prefix.as_ref().is_none_or(|it| !it.is_empty()),
            "--prefix is empty, so nothing was deleted; to delete every key, use `kv clear`"
        );
        self.prefix.as_ref().map(|prefix| bytes(prefix, self.keys.escaped)).transpose()
    }
}

#[derive(Args)]
pub struct Put {
    #[command(flatten)]
    pub key: Key,
    /// Any bytes, or - for standard input
    #[arg(allow_hyphen_values = true)]
    pub value: OsString,
    /// Only if the key is absent
    #[arg(long, conflicts_with = "if_version")]
    pub if_absent: bool,
    /// Only if the key has this version
    #[arg(long, value_name = "VERSION")]
    pub if_version: Option<Version>,
    /// Expire the key after this time, such as 30s; 0 expires it at once
    #[arg(long, value_name = "TIME", default_value = "never", value_parser = flags::time_to_live)]
    pub ttl: std::option::Option<Duration>,
    /// Print the version of this write
    #[arg(long)]
    pub print_version: bool,
}

#[derive(Args)]
pub struct Scan {
    /// Only keys that start with these bytes
    #[arg(long, allow_hyphen_values = true)]
    prefix: Option<OsString>,
    /// PREFIX is written as scan prints keys
    #[arg(long, requires = "prefix")]
    escaped: bool,
    /// Print each key as it is, and then a NUL byte
    #[arg(short = '0', long)]
    pub null: bool,
}

impl Scan {
    pub fn prefix(&self) -> Result<Vec<u8>> {
        self.prefix.as_ref().map_or(Ok(Vec::new()), |prefix| bytes(prefix, self.escaped))
    }
}

fn bytes(argument: &OsString, escaped: bool) -> Result<Vec<u8>> {
    let bytes = argument.as_encoded_bytes();
    if escaped { unescape(bytes) } else { Ok(bytes.to_vec()) }
}
