//! Warnings for the flags and variables that the chosen store does not use.

use clap::ValueEnum;
use fabric::control::variable;
use kv_client::Transport;

use super::{Db, Options};

/// What a client of a node that is named would read.
const VARIABLES: [&str; 4] = ["FARKV_SERVER", "FARKV_TOKEN", "FARKV_TOKEN_FILE", "FARKV_TLS_CA"];

impl Options {
    /// The store's flags that were given.
    pub(crate) fn given(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            ("--server", self.server.is_some()),
            ("--transport", self.transport.is_some()),
            ("--token-file", self.token_file.is_some()),
            ("--tls-ca", self.tls_ca.is_some()),
            ("--size", self.size.is_some()),
            ("--cache", self.cache.is_some()),
            ("--as-card", self.as_card),
            ("--timeout", self.timeout.is_some()),
            ("--etcd-ca", self.etcd.ca.is_some()),
            ("--etcd-cert", self.etcd.certificate.is_some()),
            ("--etcd-key", self.etcd.private_key.is_some()),
            ("--etcd-user", self.etcd.user.is_some()),
            ("--etcd-password-file", self.etcd.password_file.is_some()),
        ];
        flags
            .into_iter()
            .chain(self.rdma.given())
            .filter_map(|(flag, is_given)| is_given.then_some(flag))
    }

    /// Those that can be told before the store is opened.
    pub(crate) fn unused_by(&self, db: Db) -> Vec<String> {
        let used: &[&str] = match db {
            Db::Farkv => return self.unused_by_farkv(),
            Db::Null => &[],
            #[cfg(feature = "peers")]
            Db::Dashmap | Db::Papaya | Db::Lmdb => &[],
            #[cfg(feature = "peers")]
            Db::Floor => &["--size"],
            #[cfg(feature = "peers")]
            Db::Valkey | Db::Memcached => &["--server", "--timeout"],
        };
        let db = db.to_possible_value().expect("every store has a name");
        let unused = self.given().filter(|flag| !used.contains(flag));
        unused.map(|flag| format!("{flag} has no effect with --db {}", db.get_name())).collect()
    }

    fn unused_by_farkv(&self) -> Vec<String> {
        let is_cluster = self.server.as_deref().and_then(membership::Location::parse).is_some();
        let flags = self.given().filter(|flag| flag.starts_with("--etcd") && !is_cluster);
        let variables =
            VARIABLES.iter().filter(|it| self.server.is_none() && variable(it).is_some());
        let own_node = "without --server, ycsb starts a node of its own";
        (flags.map(|flag| format!("{flag} has no effect: --server names no cluster")))
            .chain(variables.map(|name| format!("{name} has no effect: {own_node}")))
            .collect()
    }

    /// Those that depend on the transport that FarKV's client chose.
    pub(crate) fn unused_over(&self, transport: Transport) -> Vec<String> {
        let is_unused = |flag: &&str| match *flag {
            flag if flag.starts_with("--rdma-") => transport != Transport::Rdma,
            "--as-card" => transport != Transport::Shm,
            "--cache" => transport == Transport::Shm && !self.as_card,
            _ => false,
        };
        self.given()
            .filter(is_unused)
            .map(|flag| format!("{flag} has no effect over {transport}"))
            .collect()
    }
}
