//! The flags that lead a client to its store.

use std::path::PathBuf;

use fabric::control::{NODE_PORT, text_variable};
use kv_client::{Options, Transport};

/// For clap's `flatten`.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Store {
    /// A node's address, the path of its socket, or etcd://HOST:PORT/NAME [default: $FARKV_SERVER, or 127.0.0.1:7420]
    #[arg(help_heading = "Connection")]
    #[arg(long, global = true, value_name = "HOST:PORT")]
    pub server: Option<String>,
    /// The token to prove [default: $FARKV_TOKEN, or the file that $FARKV_TOKEN_FILE names]
    #[arg(help_heading = "Connection")]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Insist on TLS, and trust the authorities of this PEM file [default: $FARKV_TLS_CA]
    #[arg(help_heading = "Connection")]
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// auto, rdma, shm or tcp. auto takes the best that works; a named one never falls back
    #[arg(help_heading = "Connection")]
    #[arg(long, global = true, value_name = "NAME", value_parser = crate::transport)]
    #[arg(default_value = "auto")]
    pub transport: std::option::Option<Transport>,
    /// The deadline of connecting and of each call, such as 500ms
    #[arg(help_heading = "Connection")]
    #[arg(long, global = true, value_name = "TIME", value_parser = crate::deadline)]
    #[arg(default_value_t = Options::DEFAULT_TIMEOUT.into())]
    pub timeout: humantime::Duration,
    #[command(flatten)]
    #[allow(missing_docs)]
    pub rdma: crate::Rdma,
    #[command(flatten)]
    #[allow(missing_docs)]
    pub etcd: membership::Credentials,
}

impl Store {
    /// The address that the flag or its variable gives.
    pub fn named_address(&self) -> Option<String> {
        self.server.clone().or_else(|| text_variable("FARKV_SERVER"))
    }

    /// That, or else the default.
    pub fn address(&self) -> String {
        self.named_address().unwrap_or_else(|| format!("127.0.0.1:{NODE_PORT}"))
    }

    /// What the other flags say.
    pub fn options(&self) -> Options {
        let options = Options::default()
            .timeout(*self.timeout)
            .transport(self.transport)
            .rdma(self.rdma.settings())
            .etcd(self.etcd.clone());
        let options = self.token_file.iter().fold(options, Options::token_file);
        self.tls_ca.iter().fold(options, Options::tls_ca)
    }
}
