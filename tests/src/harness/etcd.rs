//! An etcd of one or more members, each in a process of its own.

use std::{
    io::{Read, Write},
    net::{IpAddr, Ipv4Addr, TcpListener, TcpStream},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::{Process, eventually};

/// Where to get the programs.
const ADVICE: &str = "this needs etcd on PATH; `scripts/etcd` fetches it and prints its folder";

/// A running etcd.
#[derive(Debug)]
pub struct Etcd {
    /// For signals.
    pub members: Vec<Process>,
    /// The `HOST:PORT` of each, with commas between them.
    pub endpoints: String,
    /// What `etcdctl` needs to be let in.
    control_flags: Vec<String>,
    _data: TempDir,
}

impl Etcd {
    /// One member on loopback.
    pub fn start() -> Result<Self> {
        Self::with(Ipv4Addr::LOCALHOST.into(), 1, &[], &[])
    }

    /// With more flags for it and for `etcdctl`. It serves TLS if they give it a certificate.
    pub fn with(
        host: IpAddr,
        members: usize,
        flags: &[&str],
        control_flags: &[&str],
    ) -> Result<Self> {
        // A disk that is slow to sync would make it slow to answer.
        let data = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
        let scheme = if flags.contains(&"--cert-file") { "https" } else { "http" };
        let sockets = (0..2 * members)
            .map(|_| TcpListener::bind((host, 0)))
            .collect::<Result<Vec<_>, _>>()?;
        let addresses =
            sockets.into_iter().map(|it| it.local_addr()).collect::<Result<Vec<_>, _>>()?;
        let (for_clients, for_peers) = addresses.split_at(members);
        let peers = Vec::from_iter(
            for_peers.iter().enumerate().map(|(at, it)| format!("{at}=http://{it}")),
        );
        let start = |at: usize| {
            let (client, peer) =
                (format!("{scheme}://{}", for_clients[at]), format!("http://{}", for_peers[at]));
            let mut command = Command::new("etcd");
            command.args(["--name", &at.to_string(), "--initial-cluster", &peers.join(",")]);
            command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
            command.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
            command.arg("--data-dir").arg(data.path().join(at.to_string())).args(flags);
            Process::start(command.stderr(Stdio::null())).context(ADVICE)
        };
        let endpoints = Vec::from_iter(for_clients.iter().map(ToString::to_string)).join(",");
        let mut control_flags = Vec::from_iter(control_flags.iter().map(|&it| it.to_owned()));
        control_flags.extend(["--endpoints".to_owned(), endpoints.clone()]);
        let members = (0..members).map(start).collect::<Result<_>>()?;
        let this = Self { members, endpoints, control_flags, _data: data };
        eventually("etcd is up", || {
            Ok(this
                .control()
                .args(["endpoint", "health"])
                .output()
                .context(ADVICE)?
                .status
                .success())
        })?;
        Ok(this)
    }

    /// The `HOST:PORT` of one member.
    pub fn endpoint(&self, member: usize) -> &str {
        self.endpoints.split(',').nth(member).expect("it has that member")
    }

    /// How many requests an endpoint has had, by its own metrics: of one gRPC method, or of all.
    pub fn requests(endpoint: &str, method: Option<&str>) -> Result<u64> {
        let (mut stream, mut page) = (TcpStream::connect(endpoint)?, String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut page)?;
        let label = method.map(|it| format!("grpc_method=\"{it}\"")).unwrap_or_default();
        let name = format!("grpc_server_started_total{{{label}");
        let lines = page.lines().filter(|it| it.starts_with(&name));
        let counts = lines.filter_map(|it| it.rsplit(' ').next()?.parse::<f64>().ok());
        counts.map(|it| it as u64).reduce(|a, b| a + b).context("etcd has no such metric")
    }

    /// `etcdctl`, still without its subcommand.
    pub fn control(&self) -> Command {
        let mut command = Command::new("etcdctl");
        command.args(&self.control_flags);
        command
    }
}
